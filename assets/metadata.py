"""Tables, pictures and files as the Dagster UI shows them. Users' text goes in tables, which never render it."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg
from pydantic import BaseModel

from modelyard.stages.step import Product

_LONGEST_CELL = 600


def table(given: Sequence[Mapping[str, Any] | BaseModel]) -> dg.TableMetadataValue | None:
    if not (rows := [dict(row) for row in given]):
        return None
    columns = list(dict.fromkeys(name for row in rows for name in row))
    records = [dg.TableRecord({name: _cell(row.get(name)) for name in columns}) for row in rows]
    return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(name) for name in columns]))


def picture(png: bytes | None, title: str) -> dg.MarkdownMetadataValue | None:
    return (
        dg.MetadataValue.md(f"![{title}](data:image/png;base64,{base64.b64encode(png).decode()})")
        if png
        else None
    )


def location(product: Product) -> dg.PathMetadataValue:
    return dg.MetadataValue.path(str(product.location))


def megabytes(size: int) -> float:
    return round(size / 1e6, 1)


def _cell(value: Any) -> str:
    text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 1] + "…"
