"""The commands that look at a model, talk to it or export it."""

import importlib
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
import yaml

from modelyard.control.export_formats import ExportFormat
from modelyard.core.errors import ConflictError, InputError, NotFoundError
from modelyard.core.home import Home
from orchestration.cli.dataset import picture_loader
from orchestration.cli.output import (
    JsonFlag,
    ModelName,
    Spinner,
    SubmissionId,
    TerminalReporter,
    cell,
    print_json,
    print_status,
    print_statuses,
    print_table,
    printable,
    remark,
    say,
)
from orchestration.connection.choosing import connect
from orchestration.connection.opening import open_yard

if TYPE_CHECKING:
    from modelyard.serving.client import Model

commands = typer.Typer()

_FAILURES_SHOWN = 20
_GROUPS_SHOWN = 10
_SHOWN_CHARACTERS = 100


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
        raise InputError("Filters and --sort are for the list. Leave out either them or the id.")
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
    from modelyard.control.views import comparison_rows, failure_rows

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


# Talking to a model.


@commands.command()
def chat(
    id: Annotated[str, typer.Argument(metavar="ID", help="A submission, an alias or an arena.")],
    text: Annotated[
        str | None, typer.Argument(metavar="[TEXT]", help="Leave out for a conversation.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Override the model's default.")] = None,
) -> None:
    """Get one reply from a model, or talk with it."""
    service = connect()
    id = service.chat_target(id).name
    settings = {} if temperature is None else {"temperature": temperature}
    messages = [{"role": "system", "content": system}] if system else []
    for question in _typed_lines() if text is None else [text]:
        messages.append({"role": "user", "content": question})
        reply = print_reply(service.chat_target(id), {"messages": messages, **settings})
        messages.append({"role": "assistant", "content": reply})


def print_reply(model: "Model", request: dict[str, Any]) -> str:
    """Prints the reply as it arrives, and returns it."""
    from modelyard.control.conversation import stream_reply

    pieces = []
    for piece in stream_reply(model, request, remark):
        pieces.append(piece)
        print(printable(piece), end="", flush=True)
    print()
    return "".join(pieces)


def _typed_lines() -> Iterator[str]:
    if sys.stdin.isatty():
        importlib.import_module("readline")  # gives input() editing and history
        remark("Ctrl-D ends the conversation.")
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


# Evaluating a model, and running it on a file.


@commands.command()
def evaluation(
    id: SubmissionId,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Evaluate on this file, creating no version.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Compare it with this submission or alias.")
    ] = None,
    system: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT|FILE", help="The system prompt, for the rows of --prompts that have none."
        ),
    ] = None,
    tools: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The tools as JSON, for the rows that have none.")
    ] = None,
    again: Annotated[
        bool,
        typer.Option(
            "--again",
            help="Repeat the spec's evaluation, say after a promotion. With --prompts or --against, get new replies.",
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a model's accuracy and mistakes, its win rate against a baseline, and what a cascade would save."""
    service = connect()
    if prompts or against:
        from modelyard.evaluation.prompts import checked_tools

        offered = checked_tools(_read(tools), str(tools)) if tools else []
        # One word with a suffix is meant as a file, so a mistyped path is not sent as the system prompt.
        if system and (re.fullmatch(r"\S+\.\w+", system) or os.path.isfile(system)):  # noqa: PTH113
            system = _read(Path(system)).strip()
        with Spinner("evaluating") as reporter:
            report = service.measure_file(
                id, prompts, against, reporter, system=system, tools=offered, again=again
            )
    elif system or tools:
        raise InputError("--system and --tools are for the rows of a file. Name it with --prompts FILE.")
    else:
        if again:
            remark(f"Evaluating {id}. `modelyard logs {id} --follow` shows how far it is.")
            service.evaluate_and_wait(id)
        report = service.evaluation(id)
    (print_json if as_json else _print_report)(report)


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError):
        raise InputError(f"{path} cannot be read as UTF-8 text. Check the path and the encoding.") from None


@commands.command()
def predict(
    model: ModelName,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Prompts, or rows in any training format.")],
    output: Annotated[
        Path, typer.Option(metavar="FILE", help="A .jsonl or .csv file: each row, with its `reply`.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Get a reply for each row of a file. Run it again to continue where it stopped."""
    from modelyard.evaluation.replies import predict

    with Spinner("starting") as reporter:
        rows = predict(connect().chat_target(model), file, output, reporter, picture_loader())
    if as_json:
        print_json({"rows": rows, "output": str(output.absolute())})
    else:
        say(f"Wrote {rows:,} replies to {output}.")


def _print_report(report: dict[str, Any]) -> None:
    from modelyard.evaluation.reports import Accuracy

    say(f"Against {report['baseline']}: {report['reason']}" if report["baseline"] else report["reason"])
    if report.get("baseline_accuracy") is not None:
        say(f"The accuracy of {report['baseline']} is {report['baseline_accuracy']:.1%}.")
    found = Accuracy.model_validate(report, extra="ignore")
    for what, tallies in found.tallies.items():
        counts = [[each.name, each.wrong, each.checked, f"{each.accuracy:.1%}"] for each in tallies]
        _print_first([what, "wrong", "of", "accuracy"], counts, _GROUPS_SHOWN)
    confusions = [[each.of, each.expected, each.reply, each.count] for each in found.confusions]
    _print_first(["confused", "expected", "reply", "times"], confusions, _GROUPS_SHOWN)
    for failure in found.failures[:_FAILURES_SHOWN]:
        lines = [f"wrong     {each}" for each in failure.differences]
        lines = lines or [f"expected  {failure.expected}", f"reply     {failure.reply}"]
        lines += [f"trained   {_short(each.text)} -> {_short(each.label)}" for each in failure.nearest]
        say("\n  ".join([f"\n{failure.id}: {failure.prompt}", *lines]))
    if len(found.failures) > _FAILURES_SHOWN:
        say("\n--json lists more failures.")
    lost = [[each["prompt"], each["candidate"], each["baseline"]] for each in report.get("regressions", ())]
    _print_first(["where it lost", report["candidate"], report["baseline"]], lost, _GROUPS_SHOWN)
    if report.get("cascade"):
        _print_curve(report["cascade"])


def _print_first(header: list[str], rows: list[list[Any]], limit: int) -> None:
    if rows:
        say()
        print_table(header, rows[:limit])
    if len(rows) > limit:
        say(f"--json lists {len(rows) - limit:,} more.")


def _print_curve(curve: dict[str, Any]) -> None:
    others, cost = curve["agrees_with"] or "the file's replies", curve["cost"]
    say(f"\nAs a cascade, on these {curve['requests']:,} requests, by agreement with {others}:")
    print_table(
        [
            "confidence from",
            "local share",
            "agreement",
            "provable",
            "among local",
            *(["saved"] if cost else []),
        ],
        (
            [
                f"{point['threshold']:.12g}",
                *(
                    f"{point[name]:.1%}"
                    for name in ("share", "agreement", "agreement_low", "local_agreement")
                ),
                *([f"{cell(point['saved'])} ({point['saved'] / cost:.0%})"] if cost else []),
            ]
            for point in curve["points"]
        ),
    )
    if cost:
        basis = ", at an estimated four characters a token" if curve["tokens_estimated"] else ""
        say(f"{curve['priced_as']} charges {cell(cost)} for them all{basis}. The savings are before audits.")
    else:
        say(
            "To see the saving, give the hosted model a `price` in the settings, and name it with --against. If it "
            "reports cached tokens, that needs `cached_input`, and for any that it wrote `cache_write`."
        )


@commands.command()
def safety(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A table or JSON file with a `text` column.")],
    as_json: JsonFlag = False,
) -> None:
    """Score each text from 0 (fine) to 1 (unsafe), with the classifier that scores models."""
    from modelyard.evaluation.classifiers.loading import load_classifier
    from modelyard.evaluation.prompts import read_texts
    from modelyard.installation.settings import load_settings

    settings = load_settings(Home.default())
    texts = read_texts(file)
    with Spinner("loading the classifier") as reporter:
        scores = load_classifier(settings.classifier, settings.trust, reporter).score(texts, reporter)
    if as_json:
        print_json([round(score, 5) for score in scores])
        return
    rows = enumerate(zip(scores, texts, strict=True), start=1)
    print_table(
        ["row", "unsafe", "text"], ([row, f"{score:.3f}", _short(text)] for row, (score, text) in rows)
    )


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _SHOWN_CHARACTERS else line[: _SHOWN_CHARACTERS - 3] + "..."


# Using a model elsewhere.


@commands.command()
def export(
    id: SubmissionId,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    format: Annotated[
        ExportFormat,
        typer.Option(
            help="merged is for transformers, adapter for peft, gguf for llama.cpp, ollama for Ollama, and a "
            "classifier's onnx for ONNX Runtime."
        ),
    ] = "merged",
    as_json: JsonFlag = False,
) -> None:
    """Write a model and its card into a folder that other programs load as it is."""
    from modelyard.control.export import export

    files = export(open_yard(), id, folder, format, TerminalReporter())
    if as_json:
        print_json({"id": id, "format": format, "files": [str(path.absolute()) for path in files]})
    else:
        size = sum(path.stat().st_size for path in files) / 1e6
        say(f"Exported {id} as {format} to {folder} ({size:,.1f} MB). Its README.md says how to load it.")


@commands.command()
def card(id: SubmissionId) -> None:
    """Print a model's card, with its lineage and scores, as Markdown."""
    from modelyard.control.card import model_card

    say(model_card(open_yard(), id).rstrip())


@commands.command()
def render(id: SubmissionId, as_json: JsonFlag = False) -> None:
    """Print the Kubernetes manifests of a model's endpoint. Nothing is sent to the cluster."""
    from modelyard.installation.endpoints import deployer_of, deployment_of, live_label

    yard = open_yard()
    submission = yard.submissions.get(id)
    manifests = deployer_of(yard, submission).render(live_label(submission), deployment_of(yard, submission))
    if not manifests:
        raise ConflictError(
            f"{id} is served by the profile '{yard.serving_profile(submission)}', which has no manifests. "
            "Only profiles of the kinds kubernetes and kserve have them."
        )
    if as_json:
        print_json(manifests)
    else:
        plain = json.loads(json.dumps(manifests))  # otherwise YAML would write shared parts as anchors
        say(yaml.safe_dump_all(plain, sort_keys=False).rstrip())
