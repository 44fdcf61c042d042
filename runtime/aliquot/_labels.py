"""Node labels, and the selectors that choose nodes by them. Both follow Kubernetes' syntax, as in Ray."""

import re
from collections.abc import Mapping
from functools import lru_cache

ANY_VALUE = "*"  # As an expression, it asks only that the node has the label. No label can have this value.

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")
_DNS_PART = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_PREFIX = re.compile(rf"(?=.{{1,253}}\Z){_DNS_PART}(\.{_DNS_PART})*")
_NAME_RULE = "at most 63 letters, digits, '-', '_' and '.', starting and ending with a letter or digit"


def validate_labels(labels: object) -> dict[str, str]:
    """Return a node's labels as a new dict, or raise. None means no labels."""
    checked = _string_pairs(labels, "labels")
    for key, value in checked.items():
        if value and not _NAME.fullmatch(value):
            raise ValueError(f"The label {key!r} has the value {value!r}. A value is {_NAME_RULE}.")
    return checked


def validate_selector(selector: object) -> dict[str, str]:
    """Return a label selector as a new dict, or raise. None selects every node."""
    checked = _string_pairs(selector, "A label selector")
    for key, expression in checked.items():
        _, values = _parse(expression)
        if expression and not all(_NAME.fullmatch(value) for value in values):
            raise ValueError(
                f"The selector for the label {key!r} is {expression!r}. Write 'a', '!a', 'in(a,b)' or "
                f"'!in(a,b)', where each value is {_NAME_RULE}."
            )
    return checked


def matches(selector: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    """Whether the labels meet every expression. A missing label meets only a negated one."""
    for key, expression in selector.items():
        negated, values = _parse(expression)
        if (key in labels if ANY_VALUE in values else labels.get(key) in values) == negated:
            return False
    return True


@lru_cache(maxsize=1024)
def _parse(expression: str) -> tuple[bool, frozenset[str]]:
    negated = expression.startswith("!")
    body = expression.removeprefix("!")
    if body.startswith("in(") and body.endswith(")"):
        return negated, frozenset(value.strip() for value in body[3:-1].split(","))
    return negated, frozenset([body])


def _string_pairs(pairs: object, what: str) -> dict[str, str]:
    if pairs is None:
        return {}
    if not isinstance(pairs, Mapping):
        raise TypeError(f"{what} must be a dict of strings, such as {{'zone': 'a'}}, not {pairs!r}.")
    for key, value in pairs.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"{what} must hold only strings, not {key!r}: {value!r}. Put both in quotes.")
        prefix, slash, name = key.rpartition("/")
        if not _NAME.fullmatch(name) or (slash and not _PREFIX.fullmatch(prefix)):
            raise ValueError(
                f"{key!r} is not a label name. A name is {_NAME_RULE}, "
                f"after an optional DNS prefix such as 'example.org/'."
            )
    return dict(pairs)
