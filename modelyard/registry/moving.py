"""Copies a whole registry into another database, in one transaction."""

import sqlalchemy as sa

from modelyard.core.errors import ConflictError
from modelyard.registry.database import Database, records_in
from modelyard.registry.tables import garbage, installation, pictures, submissions

_BATCH, _PICTURES_A_BATCH = 5000, 10


def copy_registry(source: Database, target: Database, *, in_use: bool = False) -> dict[str, int]:
    """Copy every table, and return how many rows each has. It is safe to repeat."""
    # A move locks out writers, so that no record is left behind. A copy of a registry that stays in use does not.
    with source.read() if in_use else source.write() as old, target.write() as new:
        records, identity = records_in(old), old.execute(installation.select()).one()
        if present := records_in(new):
            if (present, new.scalar(installation.select())) == (records, identity.id):
                return records
            raise ConflictError(f"{target.name} holds other records already. Name an empty database.")
        # Endpoints and the store are labelled with the id, and running endpoints expect the key.
        new.execute(installation.update().values(identity._asdict()))
        tables = sa.MetaData()
        tables.reflect(new, only=list(records))
        for table in tables.sorted_tables:
            _copy_table(table, old, new)
        if in_use:  # endpoint addresses and the list of garbage apply only to the original home
            new.execute(submissions.update().values(url=None))
            new.execute(garbage.delete())
    return records


def _copy_table(table: sa.Table, old: sa.Connection, new: sa.Connection) -> None:
    for column in table.c:
        if isinstance(column.type, sa.JSON):
            column.type = sa.JSON(none_as_null=bool(column.nullable))
    size = _PICTURES_A_BATCH if table.name == pictures.name else _BATCH
    for rows in old.execute(table.select().execution_options(yield_per=size)).mappings().partitions():
        new.execute(table.insert(), [dict(row) for row in rows])
    # New rows must be numbered after the copied ones. SQLite does that by itself.
    if new.dialect.name == "postgresql" and (serial := table.autoincrement_column) is not None:
        sequence = sa.func.pg_get_serial_sequence(table.name, serial.name)
        new.execute(sa.select(sa.func.setval(sequence, sa.func.max(serial))))
