"""Where the engines are that are installed apart from modelyard."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field

from modelyard.core.errors import InputError
from modelyard.core.schema import Section

# An image names its own programs in these, so that a profile needs only the image.
VLLM_VARIABLE = "MODELYARD_VLLM_PYTHON"
LLAMA_VARIABLE = "MODELYARD_LLAMA_SERVER"


def _from_anywhere(program: str) -> str:
    if not program or ("/" in program and not program.startswith(("/", "~"))):
        raise ValueError("give the program's whole path, which starts with / or ~.")
    return program


_Program = Annotated[str, AfterValidator(_from_anywhere)]
_Argument = Annotated[str, Field(coerce_numbers_to_str=True)]


class VllmProgram(Section):
    vllm_python: _Program | None = None
    """The Python of an environment that has vLLM. Left out of a profile, as `serving` says."""
    vllm_arguments: list[_Argument] | None = None
    """More arguments for `vllm serve`, such as `[--enforce-eager]`. They come last, and so overrule ours."""

    @classmethod
    def first_of(cls, *places: "VllmProgram") -> Self:
        """Each field from the first of these places that sets it."""
        given = [place.model_dump(exclude_none=True) for place in reversed(places)]
        merged = {name: value for fields in given for name, value in fields.items()}
        return cls.model_validate(merged, extra="ignore")

    def find_vllm(self) -> str:
        if named := self.vllm_python or os.environ.get(VLLM_VARIABLE):
            return _found(named, "vllm_python")
        if find_spec("vllm"):
            return sys.executable
        raise InputError(
            "vLLM needs an environment of its own. Run `python3 -m venv ~/vllm && ~/vllm/bin/pip install vllm`, "
            "and set `serving.vllm_python: ~/vllm/bin/python` in the settings."
        )


class Programs(VllmProgram):
    llama_server: _Program | None = None
    """A `llama-server` to run in place of the built-in llama.cpp, such as one that is built for CUDA."""

    def find_llama_server(self) -> str | None:
        named = self.llama_server or os.environ.get(LLAMA_VARIABLE)
        return _found(named, "llama_server") if named else None


def _found(program: str, setting: str) -> str:
    if path := shutil.which(Path(program).expanduser()):
        return str(path)
    raise InputError(f"{setting}: {program} is not a program on this machine. Correct it in the settings.")
