"""Serves one model from its bundle, until SIGTERM."""

import argparse
import asyncio
import logging
import sys
from pathlib import Path

from modelyard.errors import ModelyardError
from modelyard.redaction import describe
from modelyard.serving.server import serve


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m modelyard.serving", description=__doc__)
    parser.add_argument("bundle", type=Path, help="the bundle's JSON file")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: loopback)")
    parser.add_argument("--port", type=int, default=0, help="the port to listen on (default: any free one)")
    parser.add_argument("--address-file", type=Path, help="gets the endpoint's URL once it is ready")
    arguments = parser.parse_args(argv)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("modelyard").setLevel(logging.INFO)
    try:
        asyncio.run(serve(arguments.bundle, arguments.host, arguments.port, arguments.address_file))
    except ModelyardError as error:
        print(" ".join(describe(error).splitlines()), file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
