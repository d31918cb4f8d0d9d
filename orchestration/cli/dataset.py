"""`modelyard dataset check`, `convert` and `suspects`."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

import typer

from modelyard.core.errors import InputError
from modelyard.core.home import Home
from modelyard.core.reporting import SILENT
from modelyard.datasets.rows import as_line
from orchestration.cli.output import (
    JsonFlag,
    Spinner,
    TerminalReporter,
    cell,
    print_json,
    print_table,
    remark,
    say,
)
from orchestration.connection.choosing import connect, require_local
from orchestration.connection.opening import open_yard

if TYPE_CHECKING:
    from modelyard.chat.messages import Message
    from modelyard.datasets.config import DatasetConfig
    from modelyard.datasets.pictures import PictureLoader

commands = typer.Typer()
_dataset = typer.Typer(help="Check and convert training data.", no_args_is_help=True, rich_markup_mode=None)
commands.add_typer(_dataset, name="dataset")

_PROBLEMS_SHOWN = 50
_Source = Annotated[
    str,
    typer.Argument(
        metavar="FILE",
        help="A file, a folder, or an s3://, hf://, modelscope://, votes:// or requests:// address.",
    ),
]
_Layout = Annotated[str, typer.Option(help="The layout, where it should not be detected.")]
_Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="FIELD=NAME",
        help="Which column holds what, as in prompt=Frage or prompt=inputs.question.",
    ),
]
_Encoding = Annotated[str, typer.Option(help="The text encoding, where it is not UTF-8 or UTF-16.")]


@_dataset.command()
def check(
    source: _Source,
    layout: _Layout = "auto",
    columns: _Columns = None,
    encoding: _Encoding = "auto",
    teacher: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Say what this teacher would be asked, and the cost.")
    ] = None,
    picture: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .png file in which to show the first rows' pictures."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Read a dataset as a submission would, and list its bad rows."""
    from modelyard.datasets.reading import check_files

    if picture and (picture.suffix != ".png" or not picture.parent.is_dir()):
        raise InputError(f"--picture {picture}: name a .png file in a folder that exists.")
    config, loader = _config(layout, columns or [], encoding), picture_loader()
    with _local_files(source, config) as files:
        report = check_files(files, config, teacher=(lambda _: None) if teacher else None, loader=loader)
        if picture:
            _draw_first_rows(files, config, loader, picture)
        if teacher and not report.bad_rows:
            report = report.model_copy(update={"notes": [*report.notes, _estimate(teacher, files, config)]})
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        if report.files != [source]:
            say(f"files: {', '.join(report.files)}")
        say(f"layout: {report.layout}\nrows: {report.rows}")
        if report.pictures:
            say(f"pictures: {report.pictures}")
        say(f"problems: {report.bad_rows or 'none'}")
        for problem in report.problems[:_PROBLEMS_SHOWN]:
            say(f"  {problem}")
        if report.bad_rows > _PROBLEMS_SHOWN:
            say(f"  and {report.bad_rows - _PROBLEMS_SHOWN} more; --json lists the first thousand.")
        for advice in report.advice:
            say(advice)
        for note in report.notes:
            remark(f"note: {note}")
    if report.bad_rows:
        raise typer.Exit(InputError.exit_code)


@_dataset.command()
def convert(
    source: _Source,
    layout: _Layout = "auto",
    columns: _Columns = None,
    encoding: _Encoding = "auto",
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Print the good rows anyway.")
    ] = False,
) -> None:
    """Print a dataset as JSON Lines of messages, or of prompt, chosen and rejected."""
    from modelyard.datasets.reading import DatasetReader, Rejected
    from modelyard.evaluation.training_rows import with_corrections

    config = _config(layout, columns or [], encoding)
    bad_rows = corrected = 0
    corrections = _row_corrections()
    # Buffer the output until the end, so that a failure never leaves a partial dataset that looks complete.
    with _local_files(source, config) as files, tempfile.SpooledTemporaryFile(2**24) as lines:
        reader = DatasetReader(files, config, loader=picture_loader())
        for outcome in reader:
            if not isinstance(outcome, Rejected):
                rows = [with_corrections(row, corrections) for row in outcome]
                corrected += rows != outcome
                lines.writelines(as_line(reader.loader.inlined(row)) for row in rows)
            elif (bad_rows := bad_rows + 1) <= _PROBLEMS_SHOWN:
                remark(str(outcome.problem))
        for note in reader.notes:
            remark(f"note: {note}")
        if corrected:
            remark(f"note: {corrected:,} rows have the replies that `modelyard correct` gave them.")
        if bad_rows and not skip_bad_rows:
            raise InputError(
                f"{bad_rows} of {reader.records} rows are bad. Fix them, or pass --skip-bad-rows."
            )
        if bad_rows:
            remark(f"Skipped {bad_rows} of {reader.records} rows.")
        _print_all(lines)


@_dataset.command()
def suspects(
    source: _Source,
    layout: _Layout = "auto",
    columns: _Columns = None,
    encoding: _Encoding = "auto",
    encoder: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="The text encoder to compare rows with. The default reads English."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A new .csv file, to fill in and give to `correct --file`."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the rows whose label, JSON or call is likeliest to be wrong. The dataset is not changed."""
    from modelyard.evaluation.replies import write_csv

    if output and (output.exists() or output.suffix != ".csv" or not output.parent.is_dir()):
        raise InputError(
            f"--output {output}: name a .csv file that does not exist yet, in a folder that does."
        )
    if encoder and Path(encoder).is_dir():
        encoder = str(Path(encoder).absolute())
    config = _config(layout, columns or [], encoding)
    with _local_files(source, config) as files, Spinner("reading") as reporter:
        found = connect().suspects_in_files(files, config, encoder, reporter)
    if output and found:
        order = ["row", "text", "label", "likelier", "correction", "doubt", "file", "id"]
        write_csv([dict.fromkeys(order) | each.model_dump() for each in found], output)
    if as_json:
        print_json([each.model_dump() for each in found])
    elif not found:
        say("No row has a reply that the other rows dispute.")
    elif output:
        say(
            f"Wrote {len(found):,} suspects. Fill in `correction`, then run `modelyard correct --file {output}`."
        )
    else:
        header = [*["file"] * (len(files) > 1), "row", "text", "label", "likelier", "doubt"]
        print_table(
            header, ([cell(getattr(each, name)) for name in header] for each in found[:_PROBLEMS_SHOWN])
        )
        say(
            f"There are {len(found):,} suspects. --output FILE.csv writes them all, for `modelyard correct --file`."
        )


def picture_loader() -> "PictureLoader":
    """A loader with the hosts that this machine's settings allow. Loading all of the settings would be slow."""
    from modelyard.core.documents import read_document
    from modelyard.core.schema import parse
    from modelyard.datasets.config import PictureSettings
    from modelyard.datasets.pictures import PictureLoader

    file = Home.default().settings_file
    given = read_document(file).data.get("pictures") if file.exists() else None
    return PictureLoader(parse(PictureSettings, given or {}, f"{file}: pictures").allowed_hosts)


def _draw_first_rows(
    files: dict[str, Path], config: "DatasetConfig", loader: "PictureLoader", path: Path
) -> None:
    from modelyard.datasets.previews import contact_sheet
    from modelyard.datasets.reading import first_rows

    if sheet := contact_sheet([pictures for _, pictures in first_rows(files, config, loader)]):
        path.write_bytes(sheet)
    else:
        remark(f"note: the first rows have no pictures, so {path} is not written.")


def _row_corrections() -> dict[str, "Message"]:
    """The corrections that this machine's home has. Converting a file must not create a home."""
    if not ((home := Home.default()).settings_file.exists() or any(home.root.glob("*.db"))):
        return {}
    from modelyard.installation.snapshots import row_corrections
    from modelyard.installation.yard import Yard

    return row_corrections(Yard())


def _estimate(teacher: str, files: dict[str, Path], config: "DatasetConfig") -> str:
    from modelyard.installation.models import submission_behind
    from modelyard.stages.teacher import estimate, prompts_in

    require_local("--teacher")
    yard = open_yard()
    return estimate(
        yard, submission_behind(yard, teacher).id, list(prompts_in(files, config, picture_loader()).values())
    )


def _print_all(lines: IO[bytes]) -> None:
    lines.seek(0)
    try:
        shutil.copyfileobj(lines, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _config(layout: str, columns: Sequence[str], encoding: str) -> "DatasetConfig":
    from modelyard.core.schema import parse
    from modelyard.datasets.config import DatasetConfig

    for column in columns:
        if "=" not in column:
            raise InputError(f"--column {column}: write it as FIELD=NAME, as in --column prompt=Frage.")
    named = dict(column.split("=", 1) for column in columns)
    return parse(DatasetConfig, {"layout": layout, "columns": named, "encoding": encoding}, "the options")


@contextmanager
def _local_files(source: str, config: "DatasetConfig") -> Iterator[dict[str, Path]]:
    from modelyard.datasets.picture_files import fetch_with_pictures
    from modelyard.installation.addresses import REQUESTS, VOTES, as_list
    from modelyard.store.sources.datasets import data_files, is_remote, pin_dataset

    if source.startswith((REQUESTS, VOTES)):
        with tempfile.TemporaryDirectory(prefix="modelyard-") as folder:
            yield {source: _recorded(source, Path(folder))}
        return
    if not is_remote(source):
        yield {str(file): file for file in data_files(Path(source))}
        return
    pinned = pin_dataset(source)
    with tempfile.TemporaryDirectory(prefix="modelyard-") as folder:
        yield fetch_with_pictures(pinned, Path(folder), SILENT, as_list(config.columns.images))


def _recorded(source: str, folder: Path) -> Path:
    """Write an arena's votes, or logged requests, as a submission would read them now."""
    from modelyard.installation.snapshots import write_requests, write_votes

    require_local(f"Reading {source}")
    kind, _, name = source.partition("://")
    if kind == "votes":
        return write_votes(open_yard(), name, folder)
    return write_requests(open_yard(), name, folder, TerminalReporter())
