"""Gathers the commands, and turns every failure into a message and an exit code."""

import importlib
import io
import os
import signal
import sys
from importlib import metadata
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from modelyard.core.redaction import describe
from orchestration.cli.output import print_json, remark, say
from orchestration.connection.choosing import require_local

_COMMAND_MODULES = ("setup", "dataset", "life_cycle", "inspect", "feedback", "installation")
TASKS = {
    "Get started": "demo init doctor",
    "Build a model": "dataset submit retry stop cancel",
    "Look at a model": "status logs chat evaluation predict compare card safety",
    "Learn from production": "requests correct forget",
    "Let models compete": "leaderboard votes pin unpin",
    "Release and retire": "promote rollback unpromote aliases report deactivate teardown redeploy delete",
    "Use a model elsewhere": "export render",
    "Run the installation": "up restart down keys disk gc backup migrate",
}
_ON_THE_SERVER = "demo doctor card votes export render up restart down keys disk gc backup migrate forget"


class _CommandsByTask(TyperGroup):
    def __init__(self, **attributes: Any) -> None:
        super().__init__(**attributes)
        for group in self.commands.values():
            for command in (group, *getattr(group, "commands", {}).values()):
                command.short_help = (command.help or "").split("\n\n")[0]  # otherwise the list truncates it

    def format_commands(self, ctx: object, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for task, names in TASKS.items():
            with formatter.section(task):
                formatter.write_dl(
                    [(name.ljust(width), self.commands[name].short_help) for name in names.split()]
                )


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"modelyard {metadata.version('modelyard')}")
        raise typer.Exit


def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Take a chat model from a dataset to a live endpoint, let it compete, and retire the losers."""
    if context.invoked_subcommand in _ON_THE_SERVER.split() and "--help" not in sys.argv:
        require_local(f"`modelyard {context.invoked_subcommand}`")


def build() -> typer.Typer:
    app = typer.Typer(
        cls=_CommandsByTask,
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in _COMMAND_MODULES:
        app.add_typer(importlib.import_module(f"orchestration.cli.{name}").commands)
    return app


def main() -> None:
    # A shell starts background jobs with SIGINT ignored, and every child of ours would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' text can be beyond the locale's encoding
    wants_json = "--json" in sys.argv
    try:
        sys.exit(build()(prog_name="modelyard", standalone_mode=not wants_json))
    except Exception as error:
        if os.environ.get("MODELYARD_DEBUG"):
            raise
        usage_message = getattr(error, "format_message", None)
        message = usage_message() if usage_message else describe(error)
        if wants_json:
            print_json({"error": message})
        else:
            remark(f"error: {message}")
        sys.exit(getattr(error, "exit_code", 1))
