import time
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from modelyard.control.changes import apply_all
from modelyard.control.promotion import promotions
from modelyard.control.report import report
from modelyard.core.reporting import SILENT
from modelyard.installation.yard import Yard
from modelyard.registry import migrations
from modelyard.registry.aliases import read_routes
from modelyard.registry.successors import ShadowCall, record


def test_a_stored_shadow_keeps_its_traffic_but_proves_itself_anew_an_alarm_stands_and_a_takeover_is_audited(
    home_path,
):
    home_path.mkdir()
    engine, tables, config = sa.create_engine(f"sqlite:///{home_path}/registry.db"), sa.MetaData(), Config()
    config.set_main_option("script_location", str(Path(*migrations.__path__)))
    document = {"name": "bot", "base_model": "org/base", "takeover": {"min_agreement": 0.9}}
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0005")
        tables.reflect(connection)

        def insert(table, **values):
            required = (column for column in tables.tables[table].c if not column.nullable)
            zeros = {column.name: 0 for column in required if not column.primary_key}
            connection.execute(tables.tables[table].insert().values(zeros | values))

        for version, reason in ((1, "alarm: it lags"), (2, "deployed")):
            model = {"id": f"bot-v{version}", "name": "bot", "version": version, "status": "deployed"}
            insert("submissions", **model, document=document, sources={}, awaiting=[], reason=reason)
        insert("aliases", name="bot", current="bot-v1", shadow="bot-v2")
        insert("promotions", name="bot", submission="bot-v2", action="shadow", at=1)
        for version in (1, 2):
            model = {"id": f"won-v{version}", "name": "won", "version": version, "status": "deployed"}
            insert("submissions", **model, document=document, sources={}, awaiting=[], reason="deployed")
        insert("aliases", name="won", current="won-v2", fallback="won-v1")
        insert("promotions", name="won", submission="won-v2", action="shadow", at=1)
        # An agent's first turns counted as new and agreed. Its second turns were taken for repeats.
        for number in range(50):
            call = {
                "shadow": "bot-v2",
                "fingerprint": str(number),
                "shadow_seconds": 1,
                "at": time.time() - 999,
            }
            insert("shadow_calls", **call, novelty="new", agrees=True)
            insert(
                "shadow_calls", **call, novelty="repeat" if number else None, agrees=False if number else None
            )
    engine.dispose()

    yard = Yard()
    assert apply_all(promotions(yard), SILENT) == []
    found = report(yard, "bot")
    assert [getattr(found, name) for name in ("state", "agreed", "requests", "new_requests")] == [
        "shadowing",
        50,
        100,
        0,
    ]
    assert [model.alarm for model in yard.submissions.find(name="bot")] == ["health", None]

    assert read_routes(yard.database)[2]["won-v2"].audit == 0.05
    audit = ShadowCall("won-v2", "reply", "f", None, 1, 1, False, time.time(), serving=True, local=True)
    record(yard.database, [audit] * 20)
    assert apply_all(promotions(yard), SILENT) == []
    assert (report(yard, "won").state, yard.aliases.get("won").current) == ("handed back", "won-v1")
    yard.database.close()
