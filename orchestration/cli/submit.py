"""`submit`, `retry` and `redeploy`: the commands that start work."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from modelyard.core.errors import InputError
from orchestration.cli.context import NoWait, Reason, SubmissionId
from orchestration.cli.output import JsonFlag
from orchestration.connection.choosing import connect

commands = typer.Typer()


@commands.command()
def submit(
    spec: Annotated[Path, typer.Argument(help="A YAML spec. `modelyard init` writes one.")],
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="FIELD=VALUE", help="Override a field, as in training.learning_rate=1e-3."
        ),
    ] = None,
    until: Annotated[
        Literal["adapter", "endpoint"], typer.Option(help="`adapter` only trains.")
    ] = "endpoint",
    no_wait: NoWait = False,
    as_json: JsonFlag = False,
) -> None:
    """Take a spec to a live endpoint."""
    from modelyard.core.documents import read_document
    from orchestration.cli.running import report, see_through

    document, service = read_document(spec), connect()
    ids = service.submit(document, spec.absolute().parent, _overrides(assignments or []), until, not no_wait)
    if not no_wait:
        see_through(service, ids)
    report(service, ids, as_json=as_json, as_list=service.status(ids[0])["sweep"] is not None)


@commands.command()
def retry(id: SubmissionId, reason: Reason = "", no_wait: NoWait = False, as_json: JsonFlag = False) -> None:
    """Try a failed or cancelled submission again, from where it stopped."""
    _reopen("retry", id, reason, no_wait, as_json)


@commands.command()
def redeploy(
    id: SubmissionId, reason: Reason = "", no_wait: NoWait = False, as_json: JsonFlag = False
) -> None:
    """Deploy a trained or retired model, rebuilding only what is missing."""
    _reopen("redeploy", id, reason, no_wait, as_json)


def _reopen(action: Literal["retry", "redeploy"], id: str, reason: str, no_wait: bool, as_json: bool) -> None:
    from orchestration.cli.running import report, see_through

    service = connect()
    earlier = [line.id for line in service.logs(id)]
    service.reopen(id, action, reason, not no_wait)
    if not no_wait:
        see_through(service, [id], max(earlier, default=0))
    report(service, [id], as_json=as_json)


def _overrides(assignments: list[str]) -> dict[str, Any]:
    from modelyard.core.documents import dotted_fields, parse_document, with_fields
    from modelyard.installation.addresses import resolve_paths

    overrides: dict[str, Any] = {}
    for assignment in assignments:
        field, equals, text = assignment.partition("=")
        if not equals or not all(field.strip().split(".")):
            raise InputError(f"--set {assignment}: expected FIELD=VALUE, as in --set training.epochs=2.")
        value = parse_document(f"value: {text}", f"--set {field}").data["value"]
        given = with_fields({}, {field.strip(): value})
        # A path typed in a shell is tried from that folder first, then from the spec's.
        with suppress(InputError):
            given = resolve_paths(given, Path.cwd(), "--set")
        overrides |= dotted_fields(given)
    return overrides
