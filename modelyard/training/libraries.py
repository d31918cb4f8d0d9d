"""Imports the heavy libraries quickly, and without letting them reach for the network."""

import gc
import importlib
import importlib.util
import logging
import sys


def import_libraries() -> None:
    """Call before anything imports PEFT."""
    if "peft" in sys.modules:
        return
    # Imports make millions of objects and no garbage, and the collector would walk them again and again.
    gc.disable()
    try:
        _import_bitsandbytes()
        for name in ("peft", "transformers.trainer", "datasets"):
            importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _import_bitsandbytes() -> None:
    """PEFT imports it where it is installed, and it would then ask the Hub for an inference kernel."""
    if importlib.util.find_spec("bitsandbytes") is None or "kernels" in sys.modules:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
