"""This version of modelyard, packed for a node, and what it needs there."""

import hashlib
import io
import json
import re
import shlex
import sys
import zipfile
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from modelyard.core.errors import ModelyardError

_PACKAGE = Path(__file__).parents[2]
_NOT_ON_NODES = {"alembic", "dagster", "dagster-webserver", "sqlalchemy"}


@cache
def code_version(interpreter: str) -> str:
    """A digest of the code and the interpreter, in which missing packages are looked for when new code arrives."""
    digest = hashlib.sha256(interpreter.encode())
    for name, content in _files().items():
        digest.update(b"%s %d\n%s" % (name.encode(), len(content), content))
    return digest.hexdigest()[:16]


def code_archive() -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in _files().items():
            archive.writestr(name, content)
    return packed.getvalue()


def bootstrap_source() -> str:
    return _files()["modelyard/backends/ssh/bootstrap.py"].decode()


def check_versions() -> None:
    """On a node, refuse libraries that this code was not tested with. Training replaces parts of some.

    This is asked before each job, since a node's packages can change at any time. Endpoints and jobs that are
    running there can still be reached and stopped.
    """
    wanted = map(Requirement, json.loads((_PACKAGE.parent / "requirements.json").read_text()).values())
    installed = {each: metadata.version(each.name) for each in wanted}
    wrong = [
        each for each, version in installed.items() if not each.specifier.contains(version, prereleases=True)
    ]
    if wrong:
        found = ", ".join(f"{each.name} {installed[each]}" for each in wrong)
        keep_torch = (
            [] if "torch" in {each.name for each in wrong} else [f"torch=={metadata.version('torch')}"]
        )
        command = shlex.join([sys.executable, "-m", "pip", "install", *map(str, wrong), *keep_torch])
        raise ModelyardError(
            f"{sys.executable} has {found}, which this version of modelyard does not work with. "
            f"Name another `python` in the profile, or run this there: {command}"
        )


@cache
def _files() -> dict[str, bytes]:
    paths = {path.relative_to(_PACKAGE.parent).as_posix(): path for path in sorted(_PACKAGE.rglob("*"))}
    files = {
        name: path.read_bytes()
        for name, path in paths.items()
        if not re.search(r"/(\.|__pycache__)", name) and path.is_file()
    }
    return files | {"requirements.json": json.dumps(_requirements()).encode()}


def _requirements() -> dict[str, str]:
    lines = [line for line in metadata.requires("modelyard") or [] if ";" not in line]
    named = {re.split(r"[^\w.-]", line)[0]: line for line in lines}
    return {name: line for name, line in named.items() if name not in _NOT_ON_NODES}
