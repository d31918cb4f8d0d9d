"""The commands that submit, promote, retire and erase models."""

import sys
from contextlib import nullcontext, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from modelyard.core.disk import spending_reserve
from modelyard.core.errors import CancelledError, InputError, NotFoundError
from modelyard.core.home import Home
from modelyard.core.phrase import Phrase
from modelyard.registry.records import Alias
from orchestration.cli.output import (
    JsonFlag,
    NoWait,
    Reason,
    SubmissionId,
    TerminalReporter,
    print_json,
    print_table,
    remark,
    say,
)
from orchestration.connection.choosing import connect, gateway_url
from orchestration.connection.opening import open_yard

if TYPE_CHECKING:
    from modelyard.control.views import FullStatusView

commands = typer.Typer()

_ACTION_HELP = {
    "cancel": "Abandon a pending submission, and end its worker.",
    "stop": "End training after its current step, and go on to serve those weights.",
    "deactivate": "Take a model out of its arena. Its endpoint runs until it is torn down.",
    "teardown": "Free a model's endpoint and checkpoint. `redeploy` can rebuild them.",
    "pin": "Keep the sensors from retiring a model.",
    "unpin": "Let the sensors retire a model again.",
}
_Name = Annotated[str, typer.Argument(metavar="NAME", help="The alias, which is the spec's name.")]
_Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]


# The commands that start work.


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
    from orchestration.cli.watch import follow_to_end, report

    document, service = read_document(spec), connect()
    ids = service.submit(document, spec.absolute().parent, _overrides(assignments or []), until, not no_wait)
    if not no_wait:
        follow_to_end(service, ids)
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
    from orchestration.cli.watch import follow_to_end, report

    service = connect()
    earlier = [line.id for line in service.logs(id)]
    service.reopen(id, action, reason, not no_wait)
    if not no_wait:
        follow_to_end(service, [id], max(earlier, default=0))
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


# The life-cycle actions that finish at once.


def _add_command(name: Any, help: str) -> None:
    @commands.command(name, help=help)
    def act(id: SubmissionId, reason: Reason = "", as_json: JsonFlag = False) -> None:
        with nullcontext() if gateway_url() else spending_reserve(Home.default().root):
            view = connect().act(id, name, reason)
        if as_json:
            print_json(view)
        elif name == "stop":
            say(f"{id} ends its training after this step, and goes on with those weights.")
        else:
            say(f"{id} is {view['status']}{' and pinned' if view['pinned'] else ''}.")


for _name, _help in _ACTION_HELP.items():
    _add_command(_name, _help)


# Aliases.


@commands.command()
def promote(
    id: SubmissionId,
    canary: Annotated[
        float | None, typer.Option(metavar="PERCENT", help="First give it only this share.")
    ] = None,
    shadow: Annotated[
        bool,
        typer.Option("--shadow", help="Only send it a copy of each request. Its replies reach no client."),
    ] = False,
    cascade: Annotated[
        float | None,
        typer.Option(
            metavar="AGREEMENT", help="Shadow, and then take over the share that proves this, such as 0.95."
        ),
    ] = None,
    reason: Reason = "",
    as_json: JsonFlag = False,
) -> None:
    """Point the alias, which is the spec's name, at this version."""
    service = connect()
    alias = service.promote(id, reason, canary, shadow, cascade)
    _print_alias(alias, as_json)
    if not as_json:
        other = alias.previous if alias.current == id else alias.current
        _print_accuracies([service.status(each) for each in (id, other) if each])


def _print_accuracies(views: list["FullStatusView"]) -> None:
    """Print the promoted version's accuracy beside that of the version that it follows."""
    datasets = {stage["key"] for view in views for stage in view["stages"] if stage["name"] == "dataset"}
    held_out = "Held-out accuracy, each on its own rows" if len(datasets) > 1 else "Held-out accuracy"
    for figure, title in (("held_out_accuracy", held_out), ("accuracy", "Accuracy in evaluation")):
        shares = {view["id"]: view["figures"].get(figure) for view in views}
        if any(share is not None for share in shares.values()):
            each = (
                f"{id} {'not measured' if share is None else f'{share:.1%}'}" for id, share in shares.items()
            )
            say(f"{title}: {', '.join(each)}.")


@commands.command()
def rollback(name: _Name, reason: Reason = "", as_json: JsonFlag = False) -> None:
    """End an alias's canary or shadow, or else take it one version further back."""
    service = connect()
    alias = service.rollback(name, reason)
    if not alias.rejected and not as_json:
        say(f"The trial of {service.alias_history(name)[-1].submission} is over.")
    _print_alias(alias, as_json)


@commands.command()
def unpromote(name: _Name, as_json: JsonFlag = False) -> None:
    """Remove an alias, so that its model can be retired."""
    connect().unpromote(name)
    if as_json:
        print_json({"name": name, "current": None})
    else:
        say(f"'{name}' no longer points at any version.")


@commands.command()
def aliases(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Show this alias's history.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the aliases, or show one alias's history of promotions."""
    from modelyard.control.views import timestamp

    if name is None:
        columns = ["name", "current", "previous", "canary", "shadow", "fallback"]
        rows = list(map(asdict, connect().aliases()))
    else:
        columns = ["at", "action", "submission", "actor", "reason"]
        rows = [asdict(move) | {"at": timestamp(move.at)} for move in connect().alias_history(name)]
        if not rows:
            raise NotFoundError(
                f"No version of '{name}' was ever promoted. `modelyard aliases` lists those that were."
            )
    if as_json:
        print_json(rows)
    else:
        print_table(columns, ([row[column] for column in columns] for row in rows))


@commands.command()
def report(name: _Name, as_json: JsonFlag = False) -> None:
    """Show how an alias's takeover, canary or latest shadow is doing, what it saves, and where it disagrees."""
    found = asdict(connect().report(name))
    if as_json:
        print_json(found)
        return
    _print_trial({"alias": name} | found)
    if found["next"]:
        say("\nOn trial beside it:")
        _print_trial(found["next"])


def _print_trial(found: dict[str, Any]) -> None:
    def shown(name: str, value: object) -> object:
        # A threshold may differ from 1 only in a late digit, and a small sum of money from 0.
        digits = (
            ".12g"
            if name == "threshold"
            else ".4f"
            if name.startswith(("cost", "saved", "audit_cost"))
            else ".3f"
        )
        return format(value, digits) if isinstance(value, float) else value

    for name, value in found.items():
        if value is not None and not isinstance(value, list | dict):
            say(f"{name.replace('_', ' ')}: {shown(name, value)}")
    if found.get("missing_price"):
        say(
            "The provider reports cached tokens, so the saving is unknown until the settings have that price."
        )
    elif found.get("cost", 0) is None:
        say(
            "The saving is unknown. It needs the incumbent's `price` in the settings, and replies that count tokens."
        )
    headings = {
        "accuracy": "Accuracy by people's labels.",
        "curve": "What each threshold would give.",
        "disagreements": "The latest disagreements. Only those in the request log have their text.",
    }
    for name, heading in headings.items():
        if rows := found[name]:
            say(f"\n{heading}")
            print_table(list(rows[0]), ([shown(*pair) for pair in row.items()] for row in rows))


def _print_alias(alias: Alias, as_json: bool) -> None:
    points = f"'{alias.name}' points at {alias.current}"
    if alias.rejected:
        points += f" again, rolled back from {alias.rejected}"
    if as_json:
        print_json(asdict(alias))
    elif alias.canary:
        say(f"{points}, and sends {alias.canary_percent:g}% to {alias.canary}.")
    elif alias.shadow:
        say(
            f"{points}, and copies each request to {alias.shadow}. `modelyard report {alias.name}` compares them."
        )
    elif alias.previous:
        say(f"{points}. `modelyard rollback {alias.name}` returns to {alias.previous}.")
    else:
        say(f"{points}.")


# The commands that cannot be undone.


@commands.command()
def forget(
    text: Annotated[
        str,
        typer.Argument(
            metavar="TEXT", help="Such as an email address, in any case. `-` reads it from standard input."
        ),
    ],
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Only list the matching rows, and the models that learned from them."),
    ] = False,
    yes: _Yes = False,
    as_json: JsonFlag = False,
) -> None:
    """Erase the rows that hold a text, and retrain the live models that learned from them."""
    from modelyard.control import forgetting
    from orchestration.cli.watch import follow_to_end
    from orchestration.connection.local import Local
    from resources.dagster_internals import erase_from_history

    yard, phrase = open_yard(), Phrase(sys.stdin.read() if text == "-" else text)
    traces, local, tell = forgetting.find_traces(yard, phrase), Local(yard), remark if as_json else say
    counts, ids = traces.datasets | traces.tables, [each.id for each in traces.models]
    obstacles, unreached = forgetting.obstacles(yard, traces, phrase), forgetting.out_of_reach(yard, traces)
    result = {
        "rows": sum(count.matching for count in counts.values()),
        "places": {
            "datasets": sum(count.matching for count in traces.datasets.values()),
            **{table: count.matching for table, count in traces.tables.items()},
        },
        "counts": {place: count._asdict() for place, count in counts.items()},
        "models": ids,
        "obstacles": obstacles,
        "out_of_reach": unreached,
    }
    places = [f"{found:,} of {total:,} in {place}" for place, (found, total) in counts.items() if found]
    tell("\n  ".join(["Rows that hold it:", *places]) if places else "Rows that hold it: none.")
    tell(f"Models that learned from them: {', '.join(ids) or 'none'}.")
    if traces.retrained:
        tell(f"To be trained again, as new versions: {', '.join(traces.retrained)}.")
    if obstacles:
        advice = "Nothing was changed. Give a more exact text, or first tear the model down so it is not retrained."
        if not dry_run:
            raise InputError("\n".join([*obstacles, advice]))
        tell("\n".join([*obstacles, advice]))
    if not dry_run:
        what = "these rows, those models' weights and " if ids else "these rows and " if places else ""
        _confirm(f"Erase {what}every quotation of it in logs, reports and Dagster's history?", yes)
        result["successors"] = forgetting.forget(
            yard,
            phrase,
            local.actor,
            build=lambda new: follow_to_end(local, local.launch([new])),
            erase_history=partial(erase_from_history, yard, phrase),
            reporter=TerminalReporter(),
        )
        result["left"] = left = list(map(str, forgetting.files_holding(yard, phrase)))
        tell(f"It is still in: {', '.join(left)}." if left else "No file in the home holds it now.")
    tell("\n  ".join(["Out of reach:", *unreached]))
    if as_json:
        print_json(result)
    raise typer.Exit(int(bool(result.get("left"))))


@commands.command()
def delete(id: SubmissionId, yes: _Yes = False, as_json: JsonFlag = False) -> None:
    """Remove a submission for good, with the files that only it holds."""
    service = connect()
    _confirm(f"{id} is {service.status(id)['status']}. Delete it, with its adapter and its log?", yes)
    freed = service.delete(id)
    if as_json:
        print_json(asdict(freed))
    else:
        say(f"Deleted {id}, and freed {freed.bytes / 1e6:,.1f} MB.")


def _confirm(question: str, already_confirmed: bool) -> None:
    if already_confirmed:
        return
    if not sys.stdin.isatty():
        raise InputError("This cannot be undone, and there is no terminal to ask. Pass --yes.")
    if not typer.confirm(question, err=True):
        raise CancelledError("Nothing was changed.")
