"""`status`, `logs` and `compare`: the commands that change no status."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from modelyard.core.errors import InputError, NotFoundError
from modelyard.core.home import Home
from orchestration.cli.context import SubmissionId
from orchestration.cli.output import JsonFlag, print_json, print_table, remark, say
from orchestration.cli.statuses import cell, print_status, print_statuses
from orchestration.connection.choosing import connect

commands = typer.Typer()
_FAILURES_SHOWN = 20


@commands.command()
def status(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Leave out to list all.")] = None,
    name: Annotated[str | None, typer.Option(help="List only the versions of this name.")] = None,
    status: Annotated[str | None, typer.Option(help="Only those in this status, such as deployed.")] = None,
    arena: Annotated[str | None, typer.Option(help="Only those of this arena.")] = None,
    tags: Annotated[
        list[str] | None, typer.Option("--tag", help="Only those with this tag. Repeat it for more.")
    ] = None,
    sort: Annotated[
        str | None, typer.Option(metavar="FIGURE", help="Best first by a figure, such as held_out_loss.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show one submission, or list them."""
    service, is_filtered = connect(), any([name, status, arena, tags])
    if id is not None and (is_filtered or sort):
        raise InputError("Filters and --sort are for the list. Leave out the id, or them.")
    if id is not None:
        (print_json if as_json else print_status)(service.status(id))
    elif as_json:
        print_json(service.submissions(name, status, arena, tags, sort))
    elif views := service.submissions(name, status, arena, tags, sort, timings=False):
        print_statuses(views, sort)
    elif is_filtered:
        say("No submission matches.")
    else:
        say(f"There are no submissions in {service.place}. Try `modelyard demo`, or `modelyard init`.")


@commands.command()
def logs(
    id: SubmissionId,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing while it is built or scored.")
    ] = False,
) -> None:
    """Print a submission's log."""
    from orchestration.logs import read_log

    for line in read_log(connect(), id, follow=follow):
        say(line)


@commands.command()
def compare(
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="The submissions.")],
    picture: Annotated[
        Path | None, typer.Option(help="Where to draw the loss curves. Default: in the home.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show submissions side by side, and draw their loss curves in one picture."""
    from modelyard.control.comparison import comparison_rows, failure_rows

    service = connect()
    result = service.compare(ids)
    path = picture or Home.default().folder("pictures") / f"{'_'.join(result['ids'])[:200]}.png"
    if not path.parent.is_dir() or path.suffix != ".png":
        raise InputError(f"--picture {path}: name a .png file in a folder that exists.")
    drawn = False
    with suppress(NotFoundError):  # none of them was trained here
        drawn = bool(path.write_bytes(service.loss_picture(result["ids"])))
    if as_json:
        print_json(result | {"picture": str(path) if drawn else None})
        return
    print_table(["", *result["ids"]], [list(map(cell, row)) for row in comparison_rows(result)])
    if failures := failure_rows(result):
        say(f"\nWrong replies, to {min(len(failures), _FAILURES_SHOWN)} of {len(failures):,} prompts:")
        print_table(["prompt", "expected", *result["ids"]], failures[:_FAILURES_SHOWN])
    if drawn:
        remark(f"Loss curves: {path}")
