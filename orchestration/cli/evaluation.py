"""`evaluation` and `predict`: how good a model is, and what it says to a file."""

from pathlib import Path
from typing import Annotated, Any

import typer

from modelyard.core.errors import InputError
from orchestration.cli.context import ModelName, SubmissionId
from orchestration.cli.output import JsonFlag, Spinner, print_json, print_table, remark, say
from orchestration.connection.choosing import connect

commands = typer.Typer()
_FAILURES_SHOWN = 20


@commands.command()
def evaluation(
    id: SubmissionId,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Measure it on this file. No version is made.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Compare it with this submission or alias.")
    ] = None,
    again: Annotated[
        bool, typer.Option("--again", help="First repeat its own, as after a promotion or a fault.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a model's accuracy and failures, and its win rate against a baseline."""
    service = connect()
    if again and (prompts or against):
        raise InputError(
            "--again repeats the spec's own evaluation. Leave it out beside --prompts or --against."
        )
    if again:
        remark(f"Evaluating {id}. `modelyard logs {id} --follow` shows how far it is.")
        service.evaluate_and_wait(id)
    with Spinner("evaluating") as reporter:
        report = (
            service.measure_file(id, prompts, against, reporter)
            if prompts or against
            else service.evaluation(id)
        )
    (print_json if as_json else _print_report)(report)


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
    from modelyard.evaluation.predictions import predict

    with Spinner("starting") as reporter:
        rows = predict(connect().chat_target(model), file, output, reporter)
    if as_json:
        print_json({"rows": rows, "output": str(output.absolute())})
    else:
        say(f"Wrote {rows:,} replies to {output}.")


def _print_report(report: dict[str, Any]) -> None:
    say(f"Against {report['baseline']}: {report['reason']}" if report["baseline"] else report["reason"])
    if report.get("baseline_accuracy") is not None:
        say(f"The accuracy of {report['baseline']} is {report['baseline_accuracy']:.1%}.")
    if report.get("fields"):
        print_table(
            ["field", "accuracy"], ([name, f"{share:.1%}"] for name, share in report["fields"].items())
        )
    if failures := report.get("failures"):
        columns = ["id", "prompt", "expected", "reply"]
        print_table(columns, ([each[name] for name in columns] for each in failures[:_FAILURES_SHOWN]))
        if len(failures) > _FAILURES_SHOWN:
            say("--json lists more failures.")
    if report.get("regressions"):
        rows = ([each["prompt"], each["candidate"], each["baseline"]] for each in report["regressions"])
        print_table(["where it lost", report["candidate"], report["baseline"]], rows)
