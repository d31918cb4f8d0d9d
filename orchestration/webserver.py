"""Serves Dagster's UI, protected against cross-site requests.

It is started as `python -P -m orchestration.webserver WORKSPACE HOST PORT`.
"""

import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import dagster as dg
import uvicorn
from starlette.datastructures import MutableHeaders, QueryParams
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelyard.core.home import Home
from modelyard.installation.settings import load_settings
from modelyard.serving.guards import OriginGuard
from orchestration.instance import dagster_folder
from resources.dagster_internals import sqlite_files, webserver_app

_BACKFILL_FAILURES = (
    ("AssetPartitionsStatusCounts", "numPartitionsFailed"),
    ("UnpartitionedAssetStatus", "failed"),
)


class _LinkAndFrameGuard:
    """Blocks the two cross-site attacks that send no Origin header: a mutation by GET, and clickjacking."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Dagster runs a mutation from a GET, which any page can send through a link or an image.
        if scope.get("method") in ("GET", "HEAD") and any(
            "mutation" in query for query in QueryParams(scope["query_string"]).getlist("query")
        ):
            refusal = PlainTextResponse("Send a mutation by POST.", 405, {"Allow": "POST"})
            return await refusal(scope, receive, send)

        async def send_unframeable(message: Message) -> None:
            # In another page's frame, a click that was meant for that page could press Launch.
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["X-Frame-Options"] = "SAMEORIGIN"
            await send(message)

        return await self._app(scope, receive, send_unframeable)


def _count_present_partitions(
    resolve: Callable[..., Any], parent: Any, info: Any, /, **arguments: Any
) -> Any:
    """GraphQL middleware that leaves grey partitions out of an asset's total.

    The graph shows an asset as missing if one partition is, so one model that is only trained would grey half of it.
    """
    is_total = info.field_name == "numPartitions" and info.parent_type.name == "PartitionStats"
    present = is_total and parent.numMaterialized + parent.numFailed + parent.numMaterializing
    return present or resolve(parent, info, **arguments)


def _count_true_failures(resolve: Callable[..., Any], parent: Any, info: Any, /, **arguments: Any) -> Any:
    """GraphQL middleware for a backfill's page, on which an asset has failed only where its own step did.

    Dagster also counts each partition that it never ran, such as the endpoint of a model that is only trained.
    """
    counted = resolve(parent, info, **arguments)
    field = info.parent_type.name, info.field_name
    if (
        field not in _BACKFILL_FAILURES
        or not counted
        or not (backfill := info.variable_values.get("backfillId"))
    ):
        return counted
    instance = info.context.instance
    failed = dg.RunsFilter(tags={"dagster/backfill": backfill}, statuses=[dg.DagsterRunStatus.FAILURE])
    return sum(
        entry.step_key == parent.assetKey.path[-1]
        for run_id in instance.get_run_ids(failed)
        for entry in instance.all_logs(run_id, dg.DagsterEventType.STEP_FAILURE)
    )


@contextmanager
def guarded_ui(home: Home, workspace: Path) -> Iterator[ASGIApp]:
    settings, folder = load_settings(home).ui, dagster_folder(home)
    with ExitStack() as stack:
        instance = stack.enter_context(dg.DagsterInstance.from_config(str(folder)))
        # Dagster connects anew for each query. With no other connection open, SQLite then makes and deletes its
        # 32 KB index file each time, so that an idle daemon writes hundreds of megabytes an hour by only reading.
        for file in sqlite_files(folder):
            stack.enter_context(closing(sqlite3.connect(file))).execute("PRAGMA schema_version").fetchall()
        app = stack.enter_context(
            webserver_app(instance, workspace, [_count_present_partitions, _count_true_failures])
        )
        yield OriginGuard(_LinkAndFrameGuard(app), [settings.host, *settings.allowed_hosts])


if __name__ == "__main__":
    workspace, host, port = sys.argv[1:]
    with guarded_ui(Home.default(), Path(workspace)) as ui:
        uvicorn.run(ui, host=host, port=int(port), log_level="warning")
