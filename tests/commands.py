"""The command line in this process, which is much quicker than starting one."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from unittest.mock import patch

import pytest
from typer.main import get_command

from orchestration.cli import app


@cache
def commands(build=app.build):
    """Typer would read every command's signature again for each call."""
    return get_command(build())


def run(*arguments, expect=0):
    """What the command printed. Where it is expected to fail, that begins with standard error."""
    output, errors = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with (
        patch.object(sys, "argv", ["modelyard", *map(str, arguments)]),
        patch.object(app, "build", commands),
        patch.object(sys, "stdin", io.StringIO()),
        redirect_stdout(output),
        redirect_stderr(errors),
        pytest.raises(SystemExit) as ended,
    ):
        app.main()
    output.seek(0)
    printed = output.read()
    assert (ended.value.code or 0) == expect, errors.getvalue() + printed
    return errors.getvalue() + printed if expect and "--json" not in arguments else printed


def run_json(*arguments, expect=0):
    return json.loads(run(*arguments, "--json", expect=expect))
