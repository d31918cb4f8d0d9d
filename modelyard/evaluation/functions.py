"""Loads the Python functions that the settings name."""

import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from modelyard.core.errors import InputError
from modelyard.core.home import Home
from modelyard.core.redaction import describe

_importing = threading.RLock()
_imported_files: dict[str, dict[Path, int]] = {}
"""For each top-level package that a function came from, when each of its imported files was last changed."""


def load_function(place: str, address: str, home: Home) -> Callable[..., Any]:
    """Load the function at `package.module:name` or `file.py:name`. `place` is its key in the settings, for errors."""
    module, _, attribute = address.rpartition(":")
    try:
        function: Callable[..., Any] = getattr(_import(module, home), attribute)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"modelyard.yaml: {place}: {address} cannot be loaded ({describe(error)})."
        ) from None
    return function


def _import(module: str, home: Home) -> Any:
    if not module.endswith(".py"):
        return _import_as_it_is_now(module)
    path = home.root / Path(module).expanduser()
    spec = importlib.util.spec_from_file_location(f"modelyard_function_{path.stem}", path)
    assert spec is not None
    loaded = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Compile the source directly, since cached bytecode would miss an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), loaded.__dict__)
    return loaded


def _import_as_it_is_now(module: str) -> Any:
    """Import a module, and do so afresh if its package has been edited since this process imported it.

    Otherwise a gateway would run the old code for a new version. Functions that were loaded earlier keep theirs.
    """
    package = module.partition(".")[0]

    def members() -> dict[str, Any]:
        return {name: each for name, each in sys.modules.copy().items() if name.partition(".")[0] == package}

    with _importing:
        if any(_changed_at(path) != then for path, then in _imported_files.get(package, {}).items()):
            for name in members():
                del sys.modules[name]
        importlib.invalidate_caches()
        try:
            return importlib.import_module(module)
        finally:
            files = [Path(file) for each in members().values() if (file := getattr(each, "__file__", None))]
            _imported_files[package] = {path: _changed_at(path) for path in files}


def _changed_at(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return 0
