"""Values from a YAML file or a dict, which know their key and line when they turn out to be wrong."""

import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from aliquot._spelling import hint
from aliquot.autoscaler import _foreign

T = TypeVar("T")
Keys = tuple[Any, ...]

_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,30}(?<!_)$")
_DECIMAL = re.compile(r"[-+]?(\.[0-9]+|[0-9]+\.?[0-9]*)([eE][-+]?[0-9]+)?$")
_MAX_BYTES = 1 << 20
_MAX_VALUES = 100_000  # With aliases, a small file can stand for an enormous or endless one.


class ConfigError(ValueError):
    """A mistake in a cluster config."""


@dataclass(frozen=True)
class Entry:
    value: Any
    keys: Keys = ()
    file: str = ""
    lines: Mapping[Keys, int] | None = None

    def fail(self, problem: str) -> NoReturn:
        name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys).lstrip(".")
        place = f"{self.file}, line {self._line()}" if self.lines else ""
        raise ConfigError(": ".join(filter(None, [place, name, problem]))) from None

    def _line(self) -> int:
        """A key that is missing has the line of the section that lacks it."""
        assert self.lines
        prefixes = (self.keys[:depth] for depth in range(len(self.keys), -1, -1))
        return next(self.lines[keys] for keys in prefixes if keys in self.lines)

    def _child(self, key: Any, value: Any) -> "Entry":
        return Entry(value, (*self.keys, key), self.file, self.lines)

    def _expect(self, is_right: bool, what: str) -> None:
        if not is_right:
            self.fail(
                f"{what} is required." if self.value is None else f"expected {what}, not {self.value!r}."
            )

    def get(self, key: str, default: Any = None) -> "Entry":
        value = self.mapping().get(key)
        return self._child(key, default if value is None else value)

    def mapping(self) -> Mapping[Any, Any]:
        self._expect(isinstance(self.value, Mapping), "a mapping of keys to values")
        return self.value

    def entries(self) -> dict[str, "Entry"]:
        for key in self.mapping():
            if not isinstance(key, str):
                self._child(key, None).fail(f"the key {key!r} is not text. Put it in quotes.")
        return {key: self._child(key, value) for key, value in self.value.items()}

    def allow_only(self, keys: Collection[str]) -> None:
        for key, entry in self.entries().items():
            if key not in keys:
                entry.fail(f"unknown key. {hint(key, keys)}")

    def elements(self) -> list["Entry"]:
        self._expect(isinstance(self.value, list), "a list, such as [a, b]")
        return [self._child(index, value) for index, value in enumerate(self.value)]

    def text(self) -> str:
        if isinstance(self.value, int | float):
            self.fail(f"expected text, but YAML reads this as {self.value!r}. Put it in quotes.")
        self._expect(isinstance(self.value, str) and bool(self.value), "some text")
        return self.value

    def texts(self) -> list[str]:
        return [element.text() for element in self.elements()]

    def command(self) -> list[str]:
        self._expect(
            isinstance(self.value, list) and bool(self.value), "a list such as [python, -m, aliquot]"
        )
        return self.texts()

    def unquoted(self) -> "Entry":
        """For where a number is expected: templates and Kubernetes habits put quotes around one."""
        text = self.value.strip() if isinstance(self.value, str) else ""
        if _INTEGER.match(text):
            return replace(self, value=int(text.replace("_", "")))
        return replace(self, value=float(text)) if _DECIMAL.match(text) else self

    def count(self) -> int:
        value = self.unquoted().value
        self._expect(_is_number(value) and value >= 0 and value % 1 == 0, "a whole number, 0 or more")
        return int(value)

    def positive(self) -> float:
        value = self.unquoted().value
        self._expect(_is_number(value) and value > 0, "a number above 0")
        return float(value)

    def checked(self, check: Callable[[Any], T]) -> T:
        try:
            return check(self.value)
        except (TypeError, ValueError) as error:
            self.fail(str(error))


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    return is_real and abs(value) <= sys.float_info.max  # Not so NaN, infinity or a vast int.


def read_yaml(path: Path) -> Entry:
    import yaml

    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > _MAX_BYTES:
        raise ConfigError(f"{path} is larger than 1 MiB, so it is not a cluster config.")
    try:
        return _only_config(path, list(_documents(_loader(content), str(path))))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{path} is not text in UTF-8 or UTF-16: {error.reason}.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply to be a cluster config.") from None


def _documents(loader: Any, file: str) -> Iterator[Entry]:
    while loader.check_node():
        lines = _lines(root := loader.get_node(), file)
        if (value := loader.construct_document(root)) is not None:
            yield Entry(value, (), file, lines)


def _only_config(path: Path, documents: list[Entry]) -> Entry:
    for document in documents:
        if explanation := _foreign.explain(document.value):
            raise ConfigError(f"{path} {explanation}")
    if not documents:
        raise ConfigError(f"{path} is empty. A cluster config has an address, a provider and node_types.")
    if len(documents) > 1:
        documents[1].fail("a second YAML document begins here, and a cluster config is only one.")
    return documents[0]


def _loader(content: bytes) -> Any:
    """A safe loader with YAML 1.2's numbers: 1e9 is one, 010 is ten, and 12:30 and dates are text."""
    import yaml

    class Loader(yaml.SafeLoader):
        yaml_implicit_resolvers = {  # noqa: RUF012
            start: [(tag, rule) for tag, rule in rules if not tag.endswith((":int", ":float", ":timestamp"))]
            for start, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
        }

    Loader.add_implicit_resolver("!integer", _INTEGER, list("-+0123456789"))
    Loader.add_constructor("!integer", lambda loader, node: int(node.value.replace("_", "")))
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _DECIMAL, list("-+.0123456789"))
    return Loader(content)


def _lines(root: Any, file: str) -> dict[Keys, int]:
    lines: dict[Keys, int] = {(): root.start_mark.line + 1}
    pending: list[tuple[Keys, Any]] = [((), root)]
    while pending:
        keys, node = pending.pop()
        for key, marker, child in _children(node):
            here, line = (*keys, key), marker.start_mark.line + 1
            if here in lines:
                Entry(None, here, file, {here: line}).fail(
                    f"this key is also on line {lines[here]}. Remove one."
                )
            if len(lines) == _MAX_VALUES or len(here) > 50:
                raise ConfigError(f"{file}, line {line}: an alias repeats too often, or inside itself.")
            lines[here] = line
            pending.append((here, child))
    return lines


def _children(node: Any) -> list[tuple[Any, Any, Any]]:
    """Each child's key, the node that marks its line, and the child."""
    if node.id == "mapping":
        return [(str(key.value), key, value) for key, value in node.value]
    return [(index, child, child) for index, child in enumerate(node.value if node.id == "sequence" else ())]
