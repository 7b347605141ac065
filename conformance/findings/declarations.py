"""The arguments of `check` that state an intention, as data and as text to paste."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any

import torch

from conformance.declaration.domain import Domain, Extent
from conformance.declaration.operator import Operator
from conformance.declaration.specs import Spec
from conformance.reproducer.literals import number
from conformance.reproducer.script import is_name


@dataclass(frozen=True)
class Declaration:
    surrogate: tuple[str, ...] = ()
    approximate: float | torch.dtype | None = None
    tf32: bool = False
    domain: Mapping[str, Any] = field(default_factory=dict)  # entries of a `Domain`

    def __or__(self, other: "Declaration") -> "Declaration":
        return Declaration(
            tuple(dict.fromkeys(self.surrogate + other.surrogate)),
            other.approximate or self.approximate,
            self.tf32 or other.tf32,
            _merged(self.domain, other.domain),
        )

    def arguments(self, operator: Operator) -> dict[str, Any]:
        """Those that change, each including what the user has passed for it already."""
        arguments: dict[str, Any] = {}
        if self.surrogate:
            given = () if operator.surrogate is True else operator.surrogate
            arguments["surrogate"] = sorted({*given, *self.surrogate})
        if self.approximate:
            arguments["approximate"] = self.approximate
        if self.tf32:
            arguments["tf32"] = True
        if self.domain:
            arguments["domain"] = Domain(**_merged(stated_entries(operator) or {}, self.domain))
        return arguments

    def text(self, operator: Operator) -> str:
        return ", ".join(f"{k}={source(v)}" for k, v in self.arguments(operator).items())


def stated_entries(operator: Operator) -> dict[str, Any] | None:
    """Those of the user's `Domain`. None if it has a part that no text can stand for."""
    domain = (
        operator.discovered.redeclare.keywords["domain"] if operator.discovered.redeclare else None
    )
    if not isinstance(domain, Domain):
        return {} if domain is None else None
    entries = domain.arguments | domain.limits
    return entries if all(map(can_write, entries.values())) else None


def _merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**first, **second}
    for name in first.keys() & second.keys():
        if type(first[name]) is type(second[name]) and isinstance(first[name], Spec | Extent):
            merged[name] = replace(first[name], **_given(second[name]))
    return merged


def _given(value: Spec | Extent) -> dict[str, Any]:
    pairs = [(each, getattr(value, each.name)) for each in fields(value)]
    return {f.name: v for f, v in pairs if f.default is MISSING or v is not f.default}


def can_write(value: Any) -> bool:
    if isinstance(value, Spec | Extent):
        return can_write(list(_given(value).values()))
    if type(value) in (list, tuple):
        return all(map(can_write, value))
    return value is None or type(value) in (bool, int, float, str, torch.dtype)


def source(value: Any) -> str:
    if isinstance(value, Domain):
        entries = value.arguments | value.limits
        words = [f"{k}={source(v)}" for k, v in entries.items() if is_name(k)]
        if odd := [f"{source(k)}: {source(v)}" for k, v in entries.items() if not is_name(k)]:
            words.append(f"**{{{', '.join(odd)}}}")
        return f"Domain({', '.join(words)})"
    if isinstance(value, Spec | Extent):
        words = [f"{name}={source(each)}" for name, each in _given(value).items()]
        return f"{type(value).__name__}({', '.join(words)})"
    if isinstance(value, list):
        return f"[{', '.join(map(source, value))}]"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else ascii(value)
    return number(value)
