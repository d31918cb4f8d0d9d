"""Gathers the commands, and turns every failure into a message and an exit code."""

import importlib.util
import os
import sys

import typer

from modelyard.errors import ModelyardError
from modelyard.redaction import describe
from orchestration.cli.output import print_json, remark

COMMAND_MODULES = ("submit", "inspect", "actions", "services", "demo", "dataset", "safety", "arena", "keys")


def build() -> typer.Typer:
    app = typer.Typer(
        help="Take a chat model from a dataset to a live endpoint, let it compete, and retire the losers.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in COMMAND_MODULES:
        if importlib.util.find_spec(f"orchestration.cli.{name}"):
            app.add_typer(importlib.import_module(f"orchestration.cli.{name}").commands)
    return app


def main() -> None:
    try:
        build()(prog_name="modelyard")
    except Exception as error:
        if os.environ.get("MODELYARD_DEBUG"):
            raise
        if "--json" in sys.argv:
            print_json({"error": describe(error)})
        else:
            remark(f"error: {describe(error)}")
        sys.exit(error.exit_code if isinstance(error, ModelyardError) else 1)
