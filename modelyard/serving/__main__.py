"""Serves one model from its bundle, until SIGTERM."""

import argparse
import asyncio
import sys
from contextlib import suppress
from pathlib import Path

from modelyard.core.errors import InputError
from modelyard.core.processes import refusal_file, run_server
from modelyard.serving.server import serve


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m modelyard.serving", description=__doc__)
    parser.add_argument("bundle", type=Path, help="the bundle's JSON file")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: loopback)")
    parser.add_argument("--port", type=int, default=0, help="the port to listen on (default: any free one)")
    parser.add_argument(
        "--address-file", type=Path, help="a file to write the endpoint's URL to once it is ready"
    )
    arguments = parser.parse_args(argv)
    host, port, address_file = arguments.host, arguments.port, arguments.address_file
    code = run_server(lambda: asyncio.run(serve(arguments.bundle, host, port, address_file)))
    if code == InputError.exit_code and address_file:
        with suppress(OSError):
            refusal_file(address_file).touch()
    return code


if __name__ == "__main__":
    sys.exit(main())
