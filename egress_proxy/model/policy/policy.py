"""The administrator's policy file."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    FailFast,
    Field,
    PlainValidator,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel

from egress_proxy.model.mistakes import describe, keyword, suggest
from egress_proxy.model.names import covers, parse_pattern, quote
from egress_proxy.model.parsers import parse_namespace
from egress_proxy.model.policy.guard import Address, Range, parse_range
from egress_proxy.model.ramps import DEFAULT_RAMP, OTHERS, parse_ramp_name
from egress_proxy.model.results import Reason


def _text(parse: Callable[[str], object]) -> PlainValidator:
    def validate(value: object) -> object:
        if not isinstance(value, str):
            raise ValueError(f"expected text, not {quote(value)}")
        return parse(value)

    return PlainValidator(validate)


_Pattern = Annotated[str, _text(lambda text: "*" if text.strip() == "*" else parse_pattern(text))]
_Range = Annotated[Range, _text(parse_range)]
_Namespace = Annotated[str, _text(parse_namespace)]
_Consumer = Annotated[str, _text(lambda text: "*" if text.strip() == "*" else parse_namespace(text))]
_OtherHosts = Annotated[str, _text(lambda text: keyword(text, ("refuse", "report")))]
_Patterns = Annotated[tuple[_Pattern, ...], FailFast()]
_Ranges = Annotated[tuple[_Range, ...], FailFast()]

# With no value, these would be at their most open. Each has what to write instead.
_NEEDS_A_VALUE = {
    "allowHosts": '[] for no host, or ["*"] for any',
    "crossNamespace": "granted, approved or never",
    "requireLinks": "true or false",
    "maxConnections": "a number, or leave the key out",
    "ramp": f"a ramp's name, or {DEFAULT_RAMP}",
}


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, alias_generator=to_camel)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        """A misspelt restriction must not pass for none at all."""
        if not isinstance(given, dict):
            return {} if given is None else given
        keys = {to_camel(name): field for name, field in cls.model_fields.items()}
        for key, value in given.items():
            if key not in keys:
                raise ValueError(f"unknown key {quote(key)}; {suggest(str(key), keys)}")
            if value is None and key in _NEEDS_A_VALUE:
                raise ValueError(f"{key} has no value; write {_NEEDS_A_VALUE[key]}")
        # Such a key still counts as set, so that an empty allowRanges inherits none.
        return {
            key: keys[key].get_default(call_default_factory=True) if value is None else value
            for key, value in given.items()
        }


class NamespacePolicy(_Section):
    allow_hosts: _Patterns = ("*",)
    allow_ranges: _Ranges = ()
    exports_to: Annotated[tuple[_Consumer, ...], FailFast()] = ()
    require_links: bool = False
    log_requests: bool = False
    other_hosts: _OtherHosts | None = None  # as at the top
    max_connections: Annotated[int, Field(ge=0)] | None = None
    ramp: Annotated[str, _text(parse_ramp_name)] = DEFAULT_RAMP


_NO_RULES = NamespacePolicy()


class Policy(_Section):
    enforcement: Annotated[str, _text(lambda text: keyword(text, ("enforce", "report")))] = "enforce"
    cross_namespace: Annotated[str, _text(lambda text: keyword(text, ("granted", "approved", "never")))] = (
        "granted"
    )
    allow_hosts: _Patterns = ("*",)
    allow_ranges: _Ranges = ()
    deny_ranges: _Ranges = ()
    log_requests: bool = False
    other_hosts: _OtherHosts = "refuse"
    callers: dict[_Range, _Namespace] = Field(default_factory=dict)
    namespaces: dict[_Consumer, NamespacePolicy] = Field(default_factory=dict)

    @field_validator("callers", "namespaces", mode="wrap")
    @classmethod
    def _no_key_twice(cls, given: Any, parse: Callable[[Any], dict[Any, Any]]) -> dict[Any, Any]:
        """`Shop` and `shop` are one namespace, and the second would drop the first one's restrictions."""
        if len(parsed := parse(given)) < len(given):
            raise ValueError("two keys are spellings of the same one; keep one of the two")
        return parsed

    @model_validator(mode="after")
    def _other_hosts_are_stated(self) -> Self:
        for name, own in self.namespaces.items():
            if self.other_hosts == "report" and "other_hosts" in own.model_fields_set and not own.other_hosts:
                raise ValueError(f"namespaces.{name}: otherHosts has no value; write refuse or report")
        return self

    @property
    def enforced(self) -> bool:
        """Whether denials are enforced by default. For one alias, ask `access.enforced`."""
        return self.enforcement == "enforce"

    @cached_property
    def _with_inherited(self) -> dict[str, NamespacePolicy]:
        """OTHERS gives each key that a namespace does not set for itself."""
        base = self.namespaces.get(OTHERS, _NO_RULES)
        return {OTHERS: base} | {
            name: base.model_copy(update={key: getattr(own, key) for key in own.model_fields_set})
            for name, own in self.namespaces.items()
        }

    def of(self, namespace: str) -> NamespacePolicy:
        return self._with_inherited.get(namespace) or self._with_inherited[OTHERS]

    @cached_property
    def ramps(self) -> dict[str, str]:
        """By namespace, and for OTHERS."""
        return {name: own.ramp for name, own in self._with_inherited.items()}

    @cached_property
    def has_extra_ramps(self) -> bool:
        return set(self.ramps.values()) != {DEFAULT_RAMP}

    def _place(self, namespace: str, key: str) -> str:
        """Where the namespace's value of `key` is written."""
        own, base = (self.namespaces.get(name, _NO_RULES).model_fields_set for name in (namespace, OTHERS))
        section = f'"{OTHERS}"' if key in base - own else namespace
        return f"namespaces.{section}.{to_camel(key)}"

    def reports_other_hosts(self, namespace: str) -> bool:
        return (self.of(namespace).other_hosts or self.other_hosts) == "report"

    def logs_requests(self, *namespaces: str) -> bool:
        return self.log_requests or any(self.of(each).log_requests for each in namespaces if each)

    def forbids(self, namespace: str, host: str) -> Reason | None:
        """Why the namespace's aliases may not name `host`, which may be a wildcard itself."""
        if not covers(self.allow_hosts, host):
            return Reason(f"{host} is not in the policy's allowHosts", "add it there")
        if not covers(self.of(namespace).allow_hosts, host):
            place = self._place(namespace, "allow_hosts")
            return Reason(f"{host} is not in the policy's {place}", "add it there")
        return None

    def forbids_export(self, owner: str, consumer: str) -> Reason | None:
        if self.cross_namespace == "never":
            return Reason("the policy's crossNamespace is never", "give this namespace an alias of its own")
        if self.cross_namespace == "approved" and not {"*", consumer} & set(self.of(owner).exports_to):
            return Reason(
                "the policy does not approve it", f"add {consumer} to {self._place(owner, 'exports_to')}"
            )
        return None

    def namespace_at(self, address: Address) -> str | None:
        matches = [each for each in self.callers if address in each]
        return self.callers[max(matches, key=lambda each: each.prefixlen)] if matches else None


def parse_policy(document: Mapping[str, Any]) -> Policy:
    try:
        return Policy.model_validate(document)
    except ValidationError as error:
        raise ValueError(describe(error)) from None
