"""Imports the heavy libraries quickly, and without letting them reach for the network."""

import gc
import importlib
import importlib.util
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """Pause the garbage collector, which would repeatedly scan the millions of objects that an import creates."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_peft(*others: str) -> None:
    """Import PEFT and these other modules. Call this before anything else imports PEFT."""
    if "peft" not in sys.modules:
        with quick_imports():
            _import_bitsandbytes()
            for name in ("peft", *others):
                importlib.import_module(name)


def import_libraries() -> None:
    """Import the libraries that training needs."""
    import_peft("transformers.trainer", "datasets")


def _import_bitsandbytes() -> None:
    """Import bitsandbytes before PEFT does, in a way that keeps it from asking the Hub for a kernel."""
    if importlib.util.find_spec("bitsandbytes") is None or "kernels" in sys.modules:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
