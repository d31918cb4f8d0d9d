"""Finds and resolves the addresses in a spec: the paths, Hub ids and URLs of its models and its data."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from modelyard.core.documents import dotted_fields, with_fields
from modelyard.core.errors import InputError
from modelyard.core.redaction import holds_secret

Content = Literal["model", "data"]
UPLOAD, VOTES, ADAPTER_OF, ASSET = "upload://", "votes://", "adapter://", "asset://"
REQUESTS = "requests://"
TAUGHT_BY = "teacher://"
"""Names a teacher's stored replies among a submission's sources. No spec has such an address."""
_SCHEMES = {
    "model": ("s3://", "hf://", UPLOAD),
    "data": ("s3://", "hf://", "modelscope://", UPLOAD, VOTES, REQUESTS, ASSET),
}
_FIELDS: dict[str, Content] = {
    "base_model": "model",
    "adapter": "model",
    "reward_model": "model",
    "reward_model.base_model": "model",
    "dataset": "data",
    "reward_model.dataset": "data",
    "safety.prompts": "data",
    "evaluation.prompts": "data",
}


def addresses_in(data: dict[str, Any]) -> Iterator[tuple[str, Content, str]]:
    """Yield each address in a spec as (field name, whether it names a model or data, address)."""
    for field, value in dotted_fields(data).items():
        if field in _FIELDS:
            yield from (
                (field, _FIELDS[field], item) for item in as_list(value) if isinstance(item, str) and item
            )


def asset_addresses(data: dict[str, Any]) -> list[str]:
    """The addresses in a spec that name assets of a team's own Dagster deployment."""
    return list(dict.fromkeys(address for _, _, address in addresses_in(data) if address.startswith(ASSET)))


def reads_callers_text(data: dict[str, Any]) -> bool:
    """Whether a spec reads what callers wrote to the gateway. That must not reach Dagster, which has no login."""
    return any(address.startswith((REQUESTS, VOTES)) for _, _, address in addresses_in(data))


def picture_columns(data: dict[str, Any]) -> list[str]:
    """The columns that a spec names as those of its datasets' pictures."""
    fields = dotted_fields(data).items()
    return [
        name
        for field, name in fields
        if field.endswith(("columns.images", "columns.image")) and isinstance(name, str)
    ]


def as_list(value: str | list[str] | None) -> list[str]:
    return value if isinstance(value, list) else [value] if value else []


def is_local(address: str) -> bool:
    """Whether an address is a path on this machine. It must have been through `resolve_paths`."""
    return Path(address).is_absolute()


def resolve_paths(data: dict[str, Any], folder: Path | None, origin: str) -> dict[str, Any]:
    """Make a spec's paths absolute, and replace the path of a template file with the file's text.

    `folder` is None for a spec from a remote caller. Paths are then refused without being looked up on disk.
    """
    changes: dict[str, Any] = {}
    values = dotted_fields(data)
    for field, content, address in addresses_in(data):
        resolved = _resolve(address, content, folder, f"{origin}: {field}")
        value = changes.get(field, values[field])
        changes[field] = (
            [resolved if item == address else item for item in value] if isinstance(value, list) else resolved
        )
    template = data.get("template")
    if folder and isinstance(template, str) and re.fullmatch(r"[^{\n\0]+\.\w+", template):
        path = Path(_resolve(template, "data", folder, f"{origin}: template"))
        try:
            changes["template"] = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError):
            raise InputError(
                f"{origin}: template: {path} is not a UTF-8 text file. Save it as one."
            ) from None
    return with_fields(data, changes)


def _resolve(address: str, content: Content, folder: Path | None, place: str) -> str:
    if re.match(r"[A-Za-z][\w+]+://", address):
        if not address.startswith(_SCHEMES[content]):
            raise InputError(
                f"{place}: this kind of address cannot be read. Use {', '.join(_SCHEMES[content])} or a path."
            )
        if holds_secret(address):
            raise InputError(
                f"{place}: the address holds a secret. Put credentials in the environment instead."
            )
        return address
    may_be_hub_id = content == "model" and re.fullmatch(
        r"\w[\w.-]*(/\w[\w.-]*)?(/[^@]+\.gguf|:[\w.-]+)?(@.+)?", address
    )
    if folder is None:
        if may_be_hub_id:
            return address
        raise InputError(
            f"{place}: a spec that arrives this way cannot name files on the server. "
            "Use a Hub id, an s3:// or hf:// address, or the upload:// address of an uploaded dataset."
        )
    path = os.path.abspath(folder / os.path.expanduser(address))  # noqa: PTH100, PTH111
    if os.path.exists(path):  # noqa: PTH110
        return path
    if may_be_hub_id:
        return address
    raise InputError(f"{place}: {path} does not exist. Paths are relative to {folder}.")
