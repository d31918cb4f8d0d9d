"""The first thing to run on a node: it fetches this version of the code if it is missing, and starts the agent.

It is sent as text, so it may use only the standard library.
"""

import io
import json
import os
import shlex
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path


def main(folder: str, version: str) -> None:
    root = Path(folder).expanduser().absolute()
    code = root / "code" / version
    if not code.is_dir():
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            _unpack(code)
        except OSError as error:
            sys.exit(f"Cannot write to {root} ({error.strerror}). Give the profile another `folder`.")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")]))
    os.execv(sys.executable, [sys.executable, "-P", "-m", "modelyard.backends.ssh.agent", str(root)])


def _unpack(code: Path) -> None:
    # The message needs a line of its own, and a login script may have left one unfinished.
    print("\n" + json.dumps(["wants_code", None]), flush=True)
    archive = zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))))
    _check_packages(json.loads(archive.read("requirements.json")))
    code.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=code.parent, prefix=".") as draft:
        archive.extractall(Path(draft, "code"))
        try:
            Path(draft, "code").rename(code)
        except OSError:
            if not code.is_dir():  # if it exists, another connection unpacked it first
                raise


def _check_packages(requirements: dict[str, str]) -> None:
    if missing := [name for name in requirements if _version(name) is None]:
        pin = [f"torch=={torch}"] if (torch := _version("torch")) else []
        command = [sys.executable, "-m", "pip", "install", *(requirements[name] for name in missing), *pin]
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Name another `python` in the profile, or run this "
            f"there, which keeps its torch: {shlex.join(command)}"
        )


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


if __name__ == "__main__":
    main(*sys.argv[1:])
