"""Serves the gateway of the home in MODELYARD_HOME, until SIGTERM."""

import argparse
import logging
import sys
from pathlib import Path

from modelyard.errors import ModelyardError
from modelyard.gateway.config import GatewaySettings
from modelyard.gateway.server import serve
from modelyard.redaction import describe
from modelyard.schema import parse
from modelyard.yard import Yard


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m modelyard.gateway", description=__doc__)
    parser.add_argument("--host", help="the address to listen on (default: the setting gateway.host)")
    parser.add_argument("--port", type=int, help="the port to listen on (default: the setting gateway.port)")
    parser.add_argument("--address-file", type=Path, help="gets the gateway's URL once it is ready")
    arguments = parser.parse_args()
    given = {name: value for name in ("host", "port") if (value := getattr(arguments, name)) is not None}
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("modelyard").setLevel(logging.INFO)
    try:
        yard = Yard()
        settings = parse(GatewaySettings, yard.settings.gateway.model_dump() | given, "the command line")
        serve(yard, settings, arguments.address_file)
    except ModelyardError as error:
        print(" ".join(describe(error).splitlines()), file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
