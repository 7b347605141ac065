"""The arguments of `check` that state an intention, as data and as text to paste."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch

from conformance.declaration.domain import Domain, Extent
from conformance.declaration.operator import Operator
from conformance.declaration.specs import Spec
from conformance.reproducer.literals import number
from conformance.reproducer.script import is_name


@dataclass(frozen=True)
class Declaration:
    """Arguments of `check` which say that a departure from the true gradient is deliberate."""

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
        """Return the arguments that change, merged with what the user has passed for them."""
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
        """Return the arguments as a user would paste them into the call of `check`."""
        arguments = self.arguments(operator)
        return ", ".join(f"{name}={source(value)}" for name, value in arguments.items())


def stated_entries(operator: Operator) -> dict[str, Any] | None:
    """Return the entries of the user's `Domain`, or None if no text can stand for one of them."""
    redeclare = operator.discovered.redeclare
    domain = redeclare.keywords["domain"] if redeclare else None
    if not isinstance(domain, Domain):
        return {} if domain is None else None
    entries = domain.arguments | domain.limits
    return entries if all(map(can_write, entries.values())) else None


def _merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of two domains. Specs of one name and kind are merged field by field."""
    merged = {**first, **second}
    for name in first.keys() & second.keys():
        if type(first[name]) is type(second[name]) and isinstance(first[name], Spec | Extent):
            merged[name] = replace(first[name], **_given_fields(second[name]))
    return merged


def _given_fields(entry: Spec | Extent) -> dict[str, Any]:
    """Return the fields that are not at their defaults."""
    defaults = {declared.name: declared.default for declared in fields(entry)}
    values = {name: getattr(entry, name) for name in defaults}
    return {name: value for name, value in values.items() if value is not defaults[name]}


def can_write(value: Any) -> bool:
    """Return whether `source` gives text that rebuilds an entry of a `Domain`."""
    if isinstance(value, Spec | Extent):
        return can_write(list(_given_fields(value).values()))
    if type(value) in (list, tuple):
        return all(map(can_write, value))
    return value is None or type(value) in (bool, int, float, str, torch.dtype)


def source(value: Any) -> str:
    """Return Python text for an argument of `check`."""
    if isinstance(value, Domain):
        return _call("Domain", value.arguments | value.limits)
    if isinstance(value, Spec | Extent):
        return _call(type(value).__name__, _given_fields(value))
    if isinstance(value, list):
        return f"[{', '.join(map(source, value))}]"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else ascii(value)
    return number(value)


def _call(function: str, keywords: Mapping[str, Any]) -> str:
    """Return the text of a call. A keyword such as `x.shape[1]` goes into a `**{...}`."""
    arguments = [f"{name}={source(keywords[name])}" for name in keywords if is_name(name)]
    pairs = [f"{source(name)}: {source(keywords[name])}" for name in keywords if not is_name(name)]
    if pairs:
        arguments.append(f"**{{{', '.join(pairs)}}}")
    return f"{function}({', '.join(arguments)})"
