"""All the aliases, indexed for each way that a client can name one."""

from collections.abc import Collection, Iterator, Sequence

from egress_proxy.model.aliases.alias import Alias, Mode
from egress_proxy.model.aliases.annotations import NEED_REENCRYPT
from egress_proxy.model.aliases.imports import as_imported, disagreement, refused_annotation
from egress_proxy.model.names import AliasId, parse_long_name
from egress_proxy.model.parsers import PREFIX
from egress_proxy.model.results import Refusal, Result

_Key = tuple[object, ...] | str  # a Service's name stands alone


class Table:
    """Changes one alias at a time, so an edit costs the same however many there are."""

    def __init__(self, domains: Sequence[str]) -> None:
        self.domains = tuple(domains)
        self._aliases: dict[AliasId, Alias] = {}
        self._index: dict[_Key, set[AliasId] | tuple[AliasId]] = {}  # most have one, and a set is large

    def __iter__(self) -> Iterator[Alias]:
        return iter(self._aliases.values())

    def __len__(self) -> int:
        return len(self._aliases)

    def __contains__(self, alias_id: AliasId) -> bool:
        return alias_id in self._aliases

    def get(self, alias_id: AliasId) -> Alias | None:
        return self._aliases.get(alias_id)

    def put(self, alias_id: AliasId, alias: Alias | None) -> None:
        """Adds or replaces an alias; None removes it."""
        if old := self._aliases.pop(alias_id, None):
            for key in set(self._keys(old)):
                if isinstance(found := self._index[key], set) and len(found) > 1:
                    found.remove(alias_id)
                else:
                    del self._index[key]
        if alias:
            self._aliases[alias_id] = alias
            for key in self._keys(alias):
                if isinstance(others := self._index.get(key), set):
                    others.add(alias_id)
                else:
                    self._index[key] = {*others, alias_id} if others else (alias_id,)

    def _keys(self, alias: Alias) -> Iterator[_Key]:
        yield alias.id.name
        namespace = alias.id.namespace
        yield "namespace", namespace
        if alias.claim_ports:
            yield "claims", namespace
        if imported := self.imported(alias):
            yield from [("import", imported), ("import", imported, namespace), ("imports", namespace)]
            if alias.claim_ports:
                yield "claiming imports", namespace
            if alias.intercept:
                yield from [("intercepting imports",), ("intercepting imports", namespace)]
            return
        yield from (("secret", secret_id) for secret_id in alias.secrets)
        yield from (("bounds", host) for host in alias.remote_names if alias.inspects_requests)
        if alias.intercept:
            yield from [("interceptors",), ("interceptors", namespace), ("intercepts", alias.real_name)]
        for where in None, namespace:
            yield from (("host", pattern, where) for pattern in alias.real_names)
            yield from (("port", port.number, where) for port in alias.ports)
            if alias.claim_ports:
                yield from (("claim", port.number, where) for port in alias.ports)

    def _find(self, key: _Key) -> list[Alias]:
        return [self._aliases[alias_id] for alias_id in sorted(self._index.get(key, ()))]

    def named(self, name: str) -> Collection[Alias]:
        return self._find(name)

    def passing(self, pattern: str, namespace: str | None = None) -> list[Alias]:
        """The aliases that pass `pattern` through: one namespace's, with its imports, or everyone's."""
        found = self._find(("host", pattern, namespace))
        if namespace:
            keys = (
                ("import", effective, namespace) for effective in self._index.get(("host", pattern, None), ())
            )
            found += [
                alias for key in sorted(filter(self._index.__contains__, keys)) for alias in self._find(key)
            ]
        return found

    def any_passing(self, pattern: str) -> Alias | None:
        found = self._index.get(("host", pattern, None))
        return self._aliases[next(iter(found))] if found else None

    def interceptors(self) -> list[Alias]:
        """The aliases that say `intercept`, less imports."""
        return self._find(("interceptors",))

    def intercepting(self, host: str) -> list[Alias]:
        """Likewise, of one host."""
        return self._find(("intercepts", host))

    def intercepting_namespaces(self) -> set[str]:
        keys = ("interceptors",), ("intercepting imports",)
        return {alias_id.namespace for key in keys for alias_id in self._index.get(key, ())}

    def asking_to_intercept(self, namespace: str) -> list[tuple[str, Alias]]:
        """Each host that the namespace asks to have intercepted, with its alias or import."""
        asking = self._find(("interceptors", namespace)) + self._find(("intercepting imports", namespace))
        return [(self.followed(alias).real_name, alias) for alias in asking if self.followed(alias).intercept]

    def claiming(self, port: int, namespace: str | None = None) -> list[Alias]:
        return self._find(("claim", port, namespace)) + self._imports_of(port, "claiming imports", namespace)

    def listing(self, port: int, namespace: str | None) -> list[Alias]:
        """The aliases that list this port, themselves or through what they import."""
        return self._find(("port", port, namespace)) + self._imports_of(port, "imports", namespace)

    def _imports_of(self, port: int, *key: object) -> list[Alias]:
        pairs = ((alias, self.followed(alias)) for alias in self._find(key))
        return [
            alias
            for alias, effective in pairs
            if effective is not alias and effective.ports and effective.port(port)
        ]

    def in_namespace(self, namespace: str) -> Collection[AliasId]:
        return self._index.get(("namespace", namespace), ())

    def has_claims(self, namespace: str) -> bool:
        return ("claims", namespace) in self._index

    def importing(self, alias_id: AliasId) -> Collection[Alias]:
        return self._find(("import", alias_id))

    def inspecting(self, host: str) -> Collection[Alias]:
        return self._find(("bounds", host))

    def naming(self, secret_id: AliasId) -> Collection[Alias]:
        return self._find(("secret", secret_id))

    def imported(self, alias: Alias) -> AliasId | None:
        """The Service that `alias` points at, if its target is a name inside the cluster."""
        return parse_long_name(alias.target, self.domains)

    def followed(self, alias: Alias) -> Alias:
        """The alias that it imports, if there is one, or else itself. Either may be bad."""
        return self.get(self.imported(alias) or alias.id) or alias

    def reencrypts(self, alias_id: AliasId) -> bool:
        """Whether a leaf for this name is in order."""
        alias = self.get(alias_id)
        try:
            return alias is not None and self.effective_alias(alias).mode is Mode.REENCRYPT
        except Refusal:
            return False

    def effective_alias(self, alias: Alias) -> Alias:
        """The alias that supplies mode, ports and remote: itself, or the one that it imports."""

        def bad(cause: str) -> Refusal:
            return Refusal(Result.BAD_ALIAS, cause, alias=str(alias.id))

        if alias.problem:
            raise bad(alias.problem)
        if inside := next((host for host in alias.other_hosts if parse_long_name(host, self.domains)), None):
            key = "fallbacks" if inside in alias.fallbacks else "split"
            raise bad(f"{PREFIX}{key}: {inside} is inside the cluster; name the remote itself")
        if not (imported := self.imported(alias)):
            for row in NEED_REENCRYPT:
                if alias.mode is not Mode.REENCRYPT and row.is_set(alias):
                    raise bad(f"{PREFIX}{row.name} needs the ramp's own TLS; set {PREFIX}mode to reencrypt")
            if alias.fail_over_on and not alias.other_hosts:
                raise bad(f"{PREFIX}fail-over-on needs another host; set {PREFIX}fallbacks")
            return alias
        if cause := refused_annotation(alias, imported):
            raise bad(cause)
        if not (effective := self.get(imported)):
            raise bad(f"it leads to the Service {imported}, which is no alias; set egress-proxy/target")
        if self.imported(effective):
            raise bad(f"it imports {imported}, which is an import itself; name the first alias directly")
        try:
            self.effective_alias(effective)
        except Refusal as refusal:
            raise bad(f"it imports {imported}, which is bad: {refusal.detail}") from None
        if cause := disagreement(alias, effective):
            raise bad(cause)
        return as_imported(alias, effective)
