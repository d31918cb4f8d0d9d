"""The life-cycle actions that finish at once."""

from contextlib import nullcontext
from typing import Any

import typer

from modelyard.core.home import Home
from modelyard.core.reserve import spending_reserve
from orchestration.cli.context import Reason, SubmissionId
from orchestration.cli.output import JsonFlag, print_json, say
from orchestration.connection.choosing import connect, gateway_url

commands = typer.Typer()
_HELP = {
    "cancel": "Stop a pending submission, and its worker.",
    "deactivate": "Take a model out of its arena. Its endpoint runs until it is torn down.",
    "teardown": "Free a model's endpoint and checkpoint. `redeploy` can rebuild them.",
    "pin": "Keep the sensors from retiring a model.",
    "unpin": "Let the sensors retire a model again.",
}


def _add_command(name: Any, help: str) -> None:
    @commands.command(name, help=help)
    def act(id: SubmissionId, reason: Reason = "", as_json: JsonFlag = False) -> None:
        with nullcontext() if gateway_url() else spending_reserve(Home.default().root):
            view = connect().act(id, name, reason)
        if as_json:
            print_json(view)
        else:
            say(f"{id} is {view['status']}{' and pinned' if view['pinned'] else ''}.")


for _name, _help in _HELP.items():
    _add_command(_name, _help)
