"""What an import does with annotations of its own."""

from dataclasses import replace

from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.aliases.annotations import ANNOTATIONS, Annotation, OnImport, listed
from egress_proxy.model.names import AliasId
from egress_proxy.model.parsers import PREFIX


def _rows(*kinds: OnImport) -> list[Annotation]:
    return [row for row in ANNOTATIONS.values() if row.on_import in kinds]


_COMPARED = _rows(OnImport.MUST_AGREE, OnImport.MAY_OVERRIDE)
_OVERRIDING = _rows(OnImport.MAY_OVERRIDE)
_REFUSED = _rows(OnImport.REFUSED)


def refused_annotation(own: Alias, exported: AliasId) -> str | None:
    """Why the import is bad, if it sets what only the exported alias may."""
    if rows := [row for row in _REFUSED if row.is_set(own)]:
        return f"an import takes {PREFIX}{listed(rows, 'and')} from {exported}; set that there"
    return None


def disagreement(own: Alias, exported: Alias) -> str | None:
    """Why the import is bad, if the exported alias would overrule one of its annotations."""
    if own.intercept and not exported.intercept:
        return f"{PREFIX}intercept needs the consent of {exported.id}; set it there too"
    for row in _COMPARED:
        if row.name in own.stated and not _is_honoured(row, own, exported):
            return f"an import takes {PREFIX}{row.name} from {exported.id}, and its own differs; remove it"
    return None


def _is_honoured(row: Annotation, own: Alias, exported: Alias) -> bool:
    if row.on_import is OnImport.MAY_OVERRIDE and row.is_set(own):
        return True
    return row.agrees(own, exported) if row.agrees else row.value(own) == row.value(exported)


def as_imported(own: Alias, exported: Alias) -> Alias:
    """The exported alias, with the import's overrides and bounds."""
    overrides = {row.field: row.value(own) for row in _OVERRIDING if row.is_set(own)}
    if exported.intercept and not own.intercept:
        overrides["intercept"] = False
    if own.inspects_requests:
        overrides |= {"narrowed_by": own, "inspects_requests": True}
    return replace(exported, **overrides) if overrides else exported
