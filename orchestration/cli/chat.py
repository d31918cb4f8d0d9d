"""`modelyard chat`."""

import importlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestration.cli.output import printable, remark
from orchestration.connection.choosing import connect

if TYPE_CHECKING:
    from modelyard.serving.client import Model

commands = typer.Typer()


@commands.command()
def chat(
    id: Annotated[str, typer.Argument(metavar="ID", help="A submission, an alias or an arena.")],
    text: Annotated[
        str | None, typer.Argument(metavar="[TEXT]", help="Leave out for a conversation.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(help="In place of the model's default.")] = None,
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
