"""Which aliases the controller looks after, and the CoreDNS rules that lead them to the ramp."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.facts import Facts
from egress_proxy.model.names import LABEL, AliasId, parse_long_name

STEER = "egress-proxy/steer"  # the namespace label
MAX_PATTERN = 9000  # CoreDNS 1.14 refuses a regular expression of more than 10,000 characters
MAX_SNIPPET = 800_000  # a ConfigMap holds 1 MiB, and others may share this one
NDOTS = 5  # the kubelet's setting: a name with fewer dots is tried in the search list first
_HEADER = "# Written by the egress-proxy controller.\n"


def points_at(facts: Facts, alias: Alias) -> str | None:
    """The ramp in its externalName, which must be the full name: a CNAME gets no search domains."""
    service = parse_long_name(alias.external_name, facts.table.domains)
    return None if alias.external_name.endswith(".svc") else facts.ramps.with_service(service)


def points_at_its_ramp(facts: Facts, alias: Alias) -> bool:
    return points_at(facts, alias) == facts.ramp_of(alias)


def names_a_service(facts: Facts, alias: Alias) -> bool:
    """Whether the alias is another name for an ordinary Service or Pod, and so is left to DNS."""
    table = facts.table
    imported = table.imported(alias)
    inside = alias.target.endswith(tuple(f".{domain}" for domain in ("svc", *table.domains)))
    return inside and not facts.ramps.with_service(imported) and not (imported and table.get(imported))


def rules_for(facts: Facts, opted_in: Iterable[Alias]) -> dict[AliasId, list[AliasId]]:
    """The aliases that need a rule, by the Service that it leads to.

    CoreDNS follows a CNAME past the rules, so whatever points at a steered alias needs one too.
    """
    found: dict[str, list[AliasId]] = {}
    seen, pending = set(), [alias for alias in opted_in if not names_a_service(facts, alias)]
    while pending:
        alias = pending.pop()
        ramp = facts.way_in(facts.steered_to(facts.table.followed(alias).id.namespace))
        if alias.id not in seen and points_at(facts, alias) != ramp:
            seen.add(alias.id)
            found.setdefault(ramp, []).append(alias.id)
            pending += facts.table.importing(alias.id)
    return {facts.ramps.service_of(ramp): aliases for ramp, aliases in found.items()}


def first_question(name: str, namespace: str, domains: Sequence[str]) -> str:
    """What a Pod's resolver asks first. CoreDNS's `autopath` answers it, with no rule seeing `name`."""
    return f"{name}.{namespace}.svc.{domains[0]}"


def autopath_probe(ramp: AliasId, namespace: str, domains: Sequence[str]) -> str:
    """A name that leads a Pod of `namespace` to the ramp only if `autopath` is on."""
    return first_question(ramp.long_names(domains)[0], namespace, domains)


def snippet(by_ramp: Mapping[AliasId, Collection[AliasId]], domains: Sequence[str]) -> str:
    """A few regular expressions cost CoreDNS far less than a rule for each name.

    Only letters, digits and hyphens from a Service reach the text, so none can break it.
    """
    text = _HEADER
    for ramp in sorted(by_ramp):
        for pattern in _patterns(sorted(each for each in by_ramp[ramp] if all(map(LABEL.fullmatch, each)))):
            rules = "".join(_rule(pattern, ramp, domain, domains[0]) for domain in domains)
            if len(text) + len(rules) > MAX_SNIPPET:
                return text + "# Full: the remaining aliases are not steered.\n"
            text += rules
    return text


def _patterns(aliases: Iterable[AliasId]) -> Iterator[str]:
    batch: list[AliasId] = []
    size = 0
    for alias in aliases:
        if size > MAX_PATTERN:
            yield _any_of(batch)
            batch, size = [], 0
        new_group = not batch or batch[-1].namespace != alias.namespace
        size += len(alias.name) + 1 + new_group * (len(alias.namespace) + 7)
        batch.append(alias)
    if batch:
        yield _any_of(batch)


def _any_of(aliases: Iterable[AliasId]) -> str:
    groups = groupby(aliases, key=lambda alias: alias.namespace)
    return "|".join(f"(?:{'|'.join(a.name for a in group)})[.]{namespace}" for namespace, group in groups)


def _rule(pattern: str, ramp: AliasId, domain: str, search_domain: str) -> str:
    """A CoreDNS rewrite for the long names, and for a resolver's first search for each.

    Not that for NAME.NAMESPACE, which is also the name of a Pod behind another tenant's headless Service.
    """
    zone, search = (f"[.]{each.replace('.', '[.]')}" for each in (domain, search_domain))
    question = f"^(?:{pattern})[.]svc(?:{zone}|(?:{zone})?[.][a-z0-9-]+[.]svc{search})[.]$"
    return (
        f"rewrite stop {{\n    name regex {question} {ramp.long_names([domain])[-1]}.\n    answer auto\n}}\n"
    )
