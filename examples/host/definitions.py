"""A team's own Dagster project, which adds modelyard as the component in `host/defs/ml/defs.yaml`.

In this folder, run `DAGSTER_HOME=$PWD/dagster_home dagster dev -f definitions.py`.
"""

import os
import time
from pathlib import Path

import dagster as dg
import duckdb
import pandas as pd

FOLDER = Path(os.environ.get("HOST_FOLDER", Path(__file__).parent))


class DuckDbIoManager(dg.ConfigurableIOManager):
    """Keeps each asset as a table of its name."""

    database: str

    def handle_output(self, context: dg.OutputContext, obj: pd.DataFrame) -> None:
        with duckdb.connect(self.database) as connection:
            connection.register("rows", obj)
            connection.execute(f"CREATE OR REPLACE TABLE {context.asset_key.path[-1]} AS FROM rows")

    def load_input(self, context: dg.InputContext) -> pd.DataFrame:
        with duckdb.connect(self.database, read_only=True) as connection:
            return connection.table(context.asset_key.path[-1]).df()


@dg.asset(io_manager_key="warehouse", kinds={"duckdb"})
def chats_table() -> pd.DataFrame:
    """The support tickets that were resolved, as prompts and completions."""
    tickets = duckdb.read_csv(str(FOLDER / "tickets.csv"))
    return tickets.filter("resolved").select("question AS prompt, answer AS completion").df()


@dg.asset(io_manager_key="warehouse", kinds={"duckdb"})
def dataset(chats_table: pd.DataFrame) -> pd.DataFrame:
    """Features for the team's own forecast. modelyard has an asset of this name too."""
    return pd.DataFrame({"answer_length": chats_table["completion"].str.len()})


@dg.op
def fit_forecast(context: dg.OpExecutionContext) -> None:
    """Stands in for three minutes of the team's own work."""
    for minute in range(3):
        context.log.info(f"Minute {minute + 1} of 3.")
        time.sleep(60)


@dg.job
def train() -> None:
    """The team's own job. modelyard has a job of this name too."""
    fit_forecast()


# Dagster allows one Definitions object in a module's scope, so the two parts get no names.
defs = dg.Definitions.merge(
    dg.Definitions(
        assets=[chats_table, dataset],
        jobs=[train],
        resources={"warehouse": DuckDbIoManager(database=str(FOLDER / "warehouse.duckdb"))},
        executor=dg.multiprocess_executor,
    ),
    dg.load_from_defs_folder(path_within_project=Path(__file__).parent),
)
