"""Writes docs/reference from the code: `python -m docs.generate`."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from modelyard.installation.settings import Settings
from modelyard.installation.spec import Spec
from orchestration.cli.app import build

FOLDER = Path(__file__).with_name("reference")
_Schema = dict[str, Any]
_NOTICE = "<!-- Generated from the code by `make docs`. Edit the docstrings there. -->"
_COLUMNS = ("field", "type", "default", "meaning")
_TYPES = {"string": "text", "integer": "whole number", "boolean": "`true` or `false`", "null": "`null`"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_SPEC = """A spec is a YAML file that says all that there is to say about one model. `modelyard init` writes one.
Paths in it are relative to the file. A field that is not listed here is refused."""
_MOST_USED_IN_SPECS = (
    *("name", "base_model", "dataset", "columns", "training.method", "training.epochs"),
    *(
        "training.learning_rate",
        "quantization",
        "evaluation.prompts",
        "arena",
        "external",
        "takeover.min_agreement",
    ),
)
_MOST_USED_SETTINGS = (
    *("gateway.host", "gateway.port", "gateway.log_requests_days", "ui.port", "external", "judge"),
    *(
        "compute.default",
        "compute.profiles",
        "serving.profiles",
        "serving.idle_seconds",
        "store.url",
        "registry.url",
    ),
)
_SETTINGS = """`modelyard.yaml` in the home (`MODELYARD_HOME`, or `~/.modelyard`) holds what belongs to the
installation. Every field, and the file itself, may be left out. `modelyard doctor` checks it."""
_COMMANDS = """Exit codes: 0 done, 1 the work failed, 2 the input was wrong. With `--json`, standard output is one
JSON value and nothing else, and an error is `{"error": ...}`."""


def pages() -> dict[str, str]:
    parts = {
        "spec.md": ["# The spec", _SPEC, *_Blocks(Spec).text(_MOST_USED_IN_SPECS)],
        "settings.md": ["# The settings", _SETTINGS, *_Blocks(Settings).text(_MOST_USED_SETTINGS)],
        "commands.md": [
            "# The commands",
            _COMMANDS,
            *_commands(typer.main.get_command(build()), "modelyard"),
        ],
    }
    return {name: "\n\n".join([_NOTICE, *paragraphs]) + "\n" for name, paragraphs in parts.items()}


class _WithAllDefaults(GenerateJsonSchema):
    def get_default_value(self, schema: Any) -> Any:
        return (
            schema["default_factory"]() if "default_factory" in schema else super().get_default_value(schema)
        )


class _Blocks:
    """One table for each kind of block, under the shortest path that leads to it."""

    def __init__(self, root: type[BaseModel]) -> None:
        self._root = root.model_json_schema(schema_generator=_WithAllDefaults)
        self._headings: dict[str, str] = {}
        self._waiting: list[tuple[str, str, _Schema]] = []
        self._rows: dict[str, list[str]] = {}

    def text(self, most_used: Sequence[str]) -> list[str]:
        """The fields that most people need come first, and then every field."""
        every = ["## The top level", self._fields(self._root, "")]
        while self._waiting:
            heading, path, block = self._waiting.pop(0)
            every += [f"## {heading}", self._fields(block, f"{path}.")]
        first = ([f"`{path}`", *self._rows[path][1:]] for path in most_used)
        return ["## What most people need", _table(_COLUMNS, first), *every]

    def _fields(self, block: _Schema, prefix: str) -> str:
        required, rows = block.get("required", []), []
        for name, field in sorted(block["properties"].items(), key=lambda item: item[0] not in required):
            default = "required" if name in required else _default(field)
            rows.append(
                [f"`{name}`", self._type(field, prefix + name), default, field.get("description", "")]
            )
            self._rows[prefix + name] = rows[-1]
        return _table(_COLUMNS, rows)

    def _type(self, schema: _Schema, path: str) -> str:
        if "$ref" in schema:
            return self._link(schema["$ref"].rpartition("/")[2], path)
        if arms := schema.get("anyOf") or schema.get("oneOf"):
            optional = schema.get("default", ...) is None
            return " or ".join(
                self._type(arm, path) for arm in arms if not (optional and arm == {"type": "null"})
            )
        if "const" in schema or "enum" in schema:
            return ", ".join(f"`{choice}`" for choice in schema.get("enum") or [schema["const"]])
        if schema.get("type") == "array":
            return f"list of {self._type(schema.get('items', {}), path)}"
        if schema.get("type") == "object":
            values = schema.get("additionalProperties") or next(
                iter(schema.get("patternProperties", {}).values()), {}
            )
            keys = (
                self._type(schema["propertyNames"], path)
                if "enum" in schema.get("propertyNames", {})
                else "name"
            )
            return (
                f"map from {keys} to {self._type(values if isinstance(values, dict) else {}, f'{path}.NAME')}"
            )
        kind = schema.get("type", "anything")
        bounds = [f"{sign} {schema[name]:,.15g}" for name, sign in _BOUNDS.items() if name in schema]
        return f"{_TYPES.get(kind, kind)} {', '.join(bounds)}".strip()

    def _link(self, name: str, path: str) -> str:
        block = self._root["$defs"][name]
        if "properties" not in block:
            return self._type(block, path)
        kind = block["properties"].get("kind", {})
        kinds = kind.get("enum") or ([kind["const"]] if "const" in kind else [])
        if name not in self._headings:
            self._headings[name] = f"`{path}`" + (f" of kind {' or '.join(kinds)}" if kinds else "")
            self._waiting.append((self._headings[name], path, block))
        return f"[{' or '.join(kinds) or 'block'}](#{anchor(self._headings[name])})"


def _default(field: _Schema) -> str:
    default = field.get("default")
    if default is None or "$ref" in field or default in ([], {}):
        return ""
    is_plain = isinstance(default, str) and re.fullmatch(r"[\w./* -]+", default)
    return f"`{default if is_plain else json.dumps(default)}`"


def _commands(group: Any, prefix: str) -> Iterator[str]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{prefix} {name}")
            continue
        context = command.context_class(command)
        usage = " ".join([prefix, name, *command.collect_usage_pieces(context)])
        yield from (f"## {prefix} {name}", " ".join(command.help.split()), f"`{usage}`")
        records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
        if rows := [[f"`{flags}`", meaning] for flags, meaning in records]:
            yield _table(["argument", "meaning"], rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def anchor(heading: str) -> str:
    """As GitHub makes it."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


if __name__ == "__main__":
    for name, text in pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
