"""Erases a phrase from Dagster's history by editing its databases, since Dagster has no API for that."""

import json
from collections.abc import Collection, Iterator
from typing import Any

import sqlalchemy as sa

from modelyard.core.phrase import Phrase
from modelyard.installation.yard import Yard
from modelyard.registry.database import driver_url
from modelyard.registry.erasure import WAIT_SECONDS

_BODIES = {
    "event_logs": "event",
    "asset_keys": "last_materialization",
    "asset_check_executions": "evaluation_event",
    "runs": "run_body",
    "job_ticks": "tick_body",
    "jobs": "job_body",
    "instigators": "instigator_body",
}


def erase_from_history(yard: Yard, phrase: Phrase, datasets: Collection[str]) -> None:
    """Erase the phrase from stored events, and drop the metadata rows that contain it and the datasets' previews."""
    for url in _dagster_databases(yard):
        engine = sa.create_engine(url, poolclass=sa.NullPool)
        with engine.connect() as connection:
            for name in _BODIES.keys() & sa.inspect(connection).get_table_names():
                table = sa.table(name, sa.column("id"), body := sa.column(_BODIES[name], sa.Text))
                bodies = connection.execute(
                    sa.select(table).where(body.is_not(None)).execution_options(yield_per=1000)
                )
                found = [
                    (id, text)
                    for id, text in bodies
                    if phrase.is_in(text) or any(key in text for key in datasets)
                ]
                for id, text in found:
                    cleaned = _without(json.loads(text), phrase, any(key in text for key in datasets))
                    connection.execute(
                        table.update().where(table.c.id == id).values({body: json.dumps(cleaned)})
                    )
                connection.commit()


def _dagster_databases(yard: Yard) -> Iterator[sa.URL]:
    if yard.settings.registry.url:
        yield driver_url(yard.settings.registry.url)
    for path in (yard.home.root / "dagster").rglob("*.db"):
        yield sa.URL.create("sqlite", database=str(path), query={"timeout": str(WAIT_SECONDS)})


def _without(value: Any, phrase: Phrase, drops_preview: bool) -> Any:
    def is_dropped(item: Any) -> bool:
        is_row = isinstance(item, dict) and item.get("__class__") == "TableRecord"
        is_preview = drops_preview and isinstance(item, dict) and item.get("label") == "preview"
        return is_preview or (is_row and phrase.is_in(item["data"]))

    if isinstance(value, list):
        return [_without(item, phrase, drops_preview) for item in value if not is_dropped(item)]
    if isinstance(value, dict):
        return {name: _without(inner, phrase, drops_preview) for name, inner in value.items()}
    return phrase.erased_from(value)
