"""Runs the llama.cpp server of the xllamacpp wheel, until standard input closes.

The arguments are the path of a Unix socket, and the server's settings as JSON.
"""

import json
import os
import signal
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelyard.core.supervisor import end_with_input


def llama_cpp_parameters(settings: Mapping[str, Any], socket: Path) -> Any:
    import xllamacpp

    fields = dict(settings)
    parameters = xllamacpp.CommonParams()
    parameters.model.path = fields.pop("model")
    parameters.mmproj.path = fields.pop("projector", "")
    parameters.cpuparams.n_threads = parameters.cpuparams_batch.n_threads = fields.pop("threads")
    parameters.lora_adapters = [
        xllamacpp.CommonAdapterLoraInfo(path, 1.0) for path in fields.pop("adapters", ())
    ]
    for name, value in fields.pop("ngrams", {}).items():
        parameters.speculative.types = [xllamacpp.common_speculative_type.COMMON_SPECULATIVE_TYPE_NGRAM_MOD]
        setattr(parameters.speculative.ngram_mod, name, value)
    parameters.hostnames = [str(socket)]
    for name, value in fields.items():
        setattr(parameters, name, value)
    return parameters


def _run_llama_cpp(socket: Path, settings: str) -> None:
    end_with_input(socket)
    import xllamacpp

    try:
        _server = xllamacpp.Server(llama_cpp_parameters(json.loads(settings), socket))
    except RuntimeError:
        sys.stderr.flush()
        os._exit(1)  # llama.cpp has said why
    # llama.cpp's own handlers would stop its loop and leave this process alive.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    threading.Event().wait()


if __name__ == "__main__":
    _run_llama_cpp(Path(sys.argv[1]), sys.argv[2])
