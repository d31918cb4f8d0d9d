"""Reads the YAML that people write: specs and settings."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from modelyard.core.errors import InputError
from modelyard.core.schema import Place

_MAX_BYTES = 1 << 20
_MAX_VALUES = 20_000
_MAX_NESTING = 32
_MAX_NUMBER_CHARACTERS = 100
_BROKEN_CHARACTER = re.compile("[\0\ud800-\udfff]")
_UNUSUAL_SPACE = "[\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"
# Web pages and input methods insert characters that look like a space or a colon, which YAML treats as letters.
_LOOKALIKES = (
    re.compile(rf"(?m)^\ufeff?+[ -]*+(?:[\w.]++: *+)?({_UNUSUAL_SPACE})"),
    re.compile(r"(?m)^ *+[a-z_]++(\uff1a)"),
    re.compile(rf"({_UNUSUAL_SPACE})\Z"),
)


@dataclass(frozen=True)
class Document:
    data: dict[str, Any]
    origin: str
    """The document's name in error messages."""
    lines: dict[Place, int] = field(default_factory=dict)


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(content) > _MAX_BYTES:
        raise InputError(
            f"{path}: is over the limit of 1 MB, so it cannot be a spec. Is it a dataset? Name it in a spec."
        )
    return parse_document(content, str(path))


def parse_document(content: bytes | str, origin: str) -> Document:
    if len(content) > _MAX_BYTES:
        raise InputError(
            f"{origin}: is over the limit of 1 MB. Name a dataset in it, and leave its rows out."
        )
    try:
        loader = _Loader(content, origin)
        root = loader.get_single_node()
        lines = dict(loader.places(root, ())) if root else {}
        data = loader.construct_document(root) if root else None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "Indent with spaces, and quote text that holds ':', '#' or '{'."
        raise InputError(f"{origin}, line {line}: not valid YAML: {error.problem}. {fix}") from None
    except yaml.YAMLError:
        raise InputError(f"{origin}: is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, LookupError, AttributeError, OverflowError) as error:  # from a tag such as !!bool
        raise InputError(f"{origin}: not valid YAML: {str(error)[:200]}. Quote the value.") from None
    if not isinstance(data, dict | None):
        raise InputError(f"{origin}: expected 'field: value' lines, got {type(data).__name__}.")
    return Document(data or {}, origin, lines)


class _Loader(yaml.SafeLoader):
    """A YAML loader that enforces the size limits, both on the text as written and with its aliases expanded."""

    def __init__(self, content: bytes | str, origin: str) -> None:
        super().__init__(content)
        self._origin = origin
        self._written = self._depth = self._values = self._characters = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        self._written, self._depth = self._written + 1, self._depth + 1
        if self._written > _MAX_VALUES:
            raise InputError(f"{self._origin}: has over the limit of {_MAX_VALUES:,} values. Shorten it.")
        self._check_depth(self._depth, self.line + 1)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def scan_plain(self) -> yaml.ScalarToken:
        """Read an unquoted scalar, and refuse a lookalike character where YAML expects a space or a colon."""
        token: yaml.ScalarToken = super().scan_plain()
        start = token.start_mark
        if not token.value.isascii():
            text = start.buffer[start.pointer - start.column : token.end_mark.pointer]
            found = [match.start(1) for pattern in _LOOKALIKES if (match := pattern.search(text))]
            found += [start.column] if re.match(_UNUSUAL_SPACE, token.value) else []
            if found:
                *lines, before = text[: min(found)].split("\n")
                character = text[min(found)]
                raise self._refusal(
                    start.line + 1 + len(lines),
                    f"column {len(before) + 1} holds U+{ord(character):04X} ({unicodedata.name(character).lower()}), "
                    "which YAML takes for a letter. Retype or delete it, or put the text in quotes.",
                )
        return token

    def places(self, node: yaml.Node, place: Place) -> Iterator[tuple[Place, int]]:
        """Yield the line of each value below `node`, following aliases."""
        self._count(node)
        self._check_depth(len(place), node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                yield (*place, index), item.start_mark.line + 1
                yield from self.places(item, (*place, index))
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                name, line = key.value, key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise self._refusal(line, "a field's name is limited to plain text. Put it in quotes.")
                self._count(key)
                if name in seen:  # YAML would silently keep the last one
                    raise self._refusal(line, f"'{name[:80]}' is given twice. Keep one.")
                seen.add(name)
                yield (*place, name), line
                yield from self.places(value, (*place, name))

    def _count(self, node: yaml.Node) -> None:
        text, line = node.value if isinstance(node, yaml.ScalarNode) else "", node.start_mark.line + 1
        self._values, self._characters = self._values + 1, self._characters + len(text)
        if self._values > _MAX_VALUES or self._characters > _MAX_BYTES:
            raise InputError(
                f"{self._origin}: expands to over the limit of {_MAX_VALUES:,} values or 1 MB. Remove its YAML aliases."
            )
        if node.tag.endswith((":int", ":float")) and len(text) > _MAX_NUMBER_CHARACTERS:
            raise self._refusal(
                line, f"a number is over the limit of {_MAX_NUMBER_CHARACTERS} digits. Quote it."
            )
        if not text.isascii():  # JSON, which is also YAML, escapes an emoji as a surrogate pair
            node.value = text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        if broken := _BROKEN_CHARACTER.search(text):
            raise self._refusal(line, f"{broken[0]!a} is not a valid text character. Remove it.")

    def _check_depth(self, depth: int, line: int) -> None:
        if depth > _MAX_NESTING:
            raise self._refusal(
                line, f"it is nested deeper than the limit of {_MAX_NESTING} levels. Flatten it."
            )

    def _refusal(self, line: int, cause: str) -> InputError:
        return InputError(f"{self._origin}, line {line}: {cause}")


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `changes` to a copy of `base`. Blocks merge field by field; any other value is replaced."""
    merged = dict(base)
    for name, value in changes.items():
        both_blocks = isinstance(value, Mapping) and isinstance(base.get(name), Mapping)
        merged[name] = overlay(base[name], value) if both_blocks else value
    return merged


def with_fields(data: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Copy `data`, and set each of the `fields` by its dotted name, such as `training.epochs`."""
    changed = dict(data)
    for dotted, value in fields.items():
        for name in reversed(dotted.split(".")):
            value = {name: value}
        changed = overlay(changed, value)
    return changed


def dotted_fields(data: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten nested blocks, keying every value by its dotted name."""
    flat: dict[str, Any] = {}
    for name, value in data.items():
        if isinstance(value, Mapping) and value:
            flat |= {f"{name}.{inner}": leaf for inner, leaf in dotted_fields(value).items()}
        else:
            flat[name] = value
    return flat
