"""Take a chat model from a dataset to a live endpoint, let it compete, and retire it when it loses."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# These live above this package, so they are imported only when someone asks. Each is listed with its module,
# and the top-level packages that it needs.
_OFFERED = {
    "Client": ("orchestration.api", ["orchestration"]),
    "build_definitions": ("orchestration.factory", ["orchestration", "assets", "resources"]),
    "ModelyardComponent": ("orchestration.factory", ["orchestration", "assets", "resources"]),
}


def __getattr__(name: str) -> Any:
    if name not in _OFFERED:
        raise AttributeError(f"module 'modelyard' has no attribute {name!r}")
    module, packages = _OFFERED[name]
    for package in packages:
        _refuse_clash(package)
    return getattr(import_module(module), name)


def __dir__() -> list[str]:
    """`dg` finds the component here. It reads every name, so one that cannot be imported would break all of `dg`."""
    try:
        for package in _OFFERED["ModelyardComponent"][1]:
            _refuse_clash(package)
    except ImportError:
        return list(globals())
    return [*globals(), *_OFFERED]


def _refuse_clash(package: str) -> None:
    found, ours = find_spec(package), Path(__file__).resolve().parents[1] / package / "__init__.py"
    if found and Path(found.origin or "").resolve() != ours:
        theirs = found.origin or next(iter(found.submodule_search_locations or ()), "")
        raise ImportError(
            f"modelyard needs its own top-level package `{package}`, but {theirs} has that name here. Rename "
            "yours, or load modelyard as a separate code location whose working directory does not hold it."
        )
