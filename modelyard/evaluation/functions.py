"""Loads the Python functions that the settings name."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from modelyard.core.errors import InputError
from modelyard.core.home import Home
from modelyard.core.redaction import describe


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
        return importlib.import_module(module)
    path = home.root / Path(module).expanduser()
    spec = importlib.util.spec_from_file_location(f"modelyard_function_{path.stem}", path)
    assert spec is not None
    loaded = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Compile the source directly, since cached bytecode would miss an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), loaded.__dict__)
    return loaded
