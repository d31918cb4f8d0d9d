"""`demo`, `init` and `doctor`: the commands to get started with."""

import shlex
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from modelyard import examples
from modelyard.core.errors import InputError, ModelyardError
from modelyard.core.home import Home
from modelyard.core.probing import ask
from modelyard.registry.records import Status
from orchestration.cli.output import JsonFlag, print_json, say

if TYPE_CHECKING:
    from modelyard.installation.yard import Yard

commands = typer.Typer()

_EXAMPLES = Path(examples.__file__).parent
_INDENT = " " * 28
_HEALTH_PATHS = {"ui": "/server_info", "gateway": "/health"}


@commands.command()
def demo(
    base_model: Annotated[
        str, typer.Option(help="The model to fine-tune.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """Fine-tune a small model, deploy it, and watch it beat its base model in an arena."""
    from orchestration.cli.demo_steps import Demo

    Demo(base_model).run()


@commands.command()
def init(
    folder: Annotated[Path, typer.Argument(help="Where the spec and its data go.")] = Path(),
    classifier: Annotated[
        bool, typer.Option("--classifier", help="Start a classifier, in place of a chat model.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a commented spec with example data, and the home's settings. Nothing is overwritten."""
    home, spec = Home.default(), folder / "model.yaml"
    example, data = ("classifier.yaml", "tickets.csv") if classifier else ("model.yaml", "chats.jsonl")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        home.folder()
        written = {spec: _copy_if_absent(example, spec)}
        if written[spec]:  # a spec that was already there does not need the example data
            written[folder / data] = _copy_if_absent(data, folder / data)
        written[home.settings_file] = _copy_if_absent("settings.yaml", home.settings_file)
    except OSError as error:
        raise InputError(
            f"{error.filename or folder}: cannot be written ({error.strerror}). Choose another folder."
        ) from None
    if as_json:
        print_json({str(path.absolute()): "written" if new else "kept" for path, new in written.items()})
        return
    for path, new in written.items():
        say(f"Wrote {path}" if new else f"Kept {path}, which was there already")
    say(f"Next: modelyard submit {shlex.quote(str(spec))}")


def _copy_if_absent(example: str, path: Path) -> bool:
    try:
        with path.open("xb") as file:
            file.write((_EXAMPLES / example).read_bytes())
    except FileExistsError:
        return False
    return True


@commands.command()
def doctor(as_json: JsonFlag = False) -> None:
    """Try every part of the set-up, and say how to fix what is wrong."""
    from modelyard.control.doctor import examine

    findings = []
    for finding in examine(Home.default(), {"services": _services}):
        findings.append(finding)
        if not as_json:
            label = f"{finding.verdict:8} {finding.part} ".ljust(len(_INDENT))
            say(label + textwrap.indent(finding.detail, _INDENT).lstrip())
    if as_json:
        print_json([asdict(finding) for finding in findings])
    failed = [finding.part for finding in findings if finding.verdict == "failed"]
    raise typer.Exit(2 if "settings" in failed else int(bool(failed)))


def _services(yard: "Yard") -> str:
    from modelyard.control.doctor import ConcernError
    from orchestration.services import NAMES, Services

    services = Services(yard)
    stopped = [name for name in NAMES if not services.is_running(name)]
    if len(stopped) == len(NAMES):
        if waiting := yard.submissions.find(Status.PENDING, launcher="sensor", run_id=None):
            raise ConcernError(f"Not running, and {waiting[0].id} waits for the daemon. Run `modelyard up`.")
        return "not running; `modelyard up` starts the UI, the daemon and the gateway"
    if stopped:
        logs = ", ".join(str(services.log(name)) for name in stopped)
        raise ModelyardError(f"Stopped: {', '.join(stopped)}. Run `modelyard up`. For the cause, see {logs}.")
    for name, path in _HEALTH_PATHS.items():
        if not ask(f"{services.address(name)}{path}"):
            raise ModelyardError(
                f"The {name} runs but does not answer; see {services.log(name)}. Run `modelyard restart`."
            )
    return f"the UI at {services.address('ui')}, the gateway at {services.address('gateway')}"
