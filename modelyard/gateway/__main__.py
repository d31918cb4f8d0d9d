"""Serves the gateway of the home in MODELYARD_HOME, until SIGTERM."""

import argparse
import socket
import sys
from pathlib import Path

from modelyard.core.processes import run_server
from modelyard.core.schema import parse
from modelyard.gateway.app import serve
from modelyard.installation.settings import GatewaySettings
from modelyard.installation.yard import Yard


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m modelyard.gateway", description=__doc__)
    parser.add_argument("--host", help="the address to listen on (default: the setting gateway.host)")
    parser.add_argument("--port", type=int, help="the port to listen on (default: the setting gateway.port)")
    parser.add_argument("--address-file", type=Path, help="gets the gateway's URL once it is ready")
    parser.add_argument(
        "--socket", type=int, help="the descriptor of a listening socket, to serve on instead"
    )
    arguments = parser.parse_args()
    given = {name: value for name in ("host", "port") if (value := getattr(arguments, name)) is not None}

    def start() -> None:
        yard = Yard()
        fields, listener = yard.settings.gateway.model_dump() | given, None
        if arguments.socket is not None:
            listener = socket.socket(fileno=arguments.socket)
            # Whether callers need a key depends on where the socket listens, even if the settings have changed since.
            fields["allowed_hosts"].append(fields["host"])
            fields["host"] = listener.getsockname()[0]
        serve(yard, parse(GatewaySettings, fields, "the command line"), arguments.address_file, listener)

    return run_server(start)


if __name__ == "__main__":
    sys.exit(main())
