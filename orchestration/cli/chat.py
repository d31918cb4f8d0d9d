"""`modelyard chat`."""

import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from modelyard.errors import InputError, ModelyardError
from orchestration.cli.context import open_yard
from orchestration.cli.output import printable, remark

commands = typer.Typer()


@commands.command()
def chat(
    id: Annotated[str, typer.Argument(metavar="ID", help="A submission, or an alias.")],
    text: Annotated[
        str | None, typer.Argument(metavar="[TEXT]", help="Leave out for a conversation.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(help="In place of the spec's.")] = None,
) -> None:
    """Get one reply from a model, or talk with it."""
    from modelyard.lifecycle.endpoints import ensure_running

    yard = open_yard()
    alias = yard.aliases.find(id)
    id = alias.current if alias else id
    ensure_running(yard, id)
    settings = {} if temperature is None else {"temperature": temperature}
    messages = [{"role": "system", "content": system}] if system else []
    for question in _typed_lines() if text is None else [text]:
        messages.append({"role": "user", "content": question})
        reply = print_reply(ensure_running(yard, id), {"model": id, "messages": messages, **settings})
        messages.append({"role": "assistant", "content": reply})


def print_reply(url: str, request: dict[str, Any]) -> str:
    """As it arrives."""
    pieces = []
    for piece in _stream(url, request):
        pieces.append(piece)
        print(printable(piece), end="", flush=True)
    print()
    return "".join(pieces)


def _stream(url: str, request: dict[str, Any]) -> Iterator[str]:
    import httpx

    body = json.dumps(request | {"stream": True})
    headers = {"content-type": "application/json"}
    try:
        with httpx.stream(
            "POST", f"{url}/v1/chat/completions", content=body, headers=headers, timeout=600, trust_env=False
        ) as response:
            if response.is_error:
                kind = InputError if response.status_code == 400 else ModelyardError
                raise kind(json.loads(response.read())["error"]["message"])
            # Not iter_lines, which also splits at the Unicode line separators that a reply may hold.
            unfinished = ""
            for received in response.iter_text():
                *lines, unfinished = (unfinished + received).split("\n")
                for event in (
                    json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")
                ):
                    if "error" in event:
                        raise ModelyardError(event["error"]["message"])
                    yield "".join(choice["delta"].get("content") or "" for choice in event["choices"])
    except httpx.HTTPError as error:
        raise ModelyardError(
            f"The endpoint at {url} stopped answering ({type(error).__name__}). Try again."
        ) from None


def _typed_lines() -> Iterator[str]:
    if sys.stdin.isatty():
        import readline  # noqa: F401 - importing it gives input() editing and history

        remark("Ctrl-D ends the conversation.")
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line
