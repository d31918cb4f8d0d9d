"""The tutorial in docs/pictures.md, with the real SmolVLM-256M-Instruct and fewer receipts."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.homes import PATIENCE

ROOT = Path(__file__).parents[2]
FEWER = ["--train", "20", "--new", "4"]
QUICKER = ["--set", "gate.tokens=32", "--set", "stress.requests=1", "--set", "constrain=false"]


@pytest.mark.long
@pytest.mark.usefixtures("smolvlm")
def test_smolvlm_reads_new_receipts_better_once_it_is_fine_tuned(installation):
    shutil.copytree(ROOT / "examples/receipts", installation.folder, dirs_exist_ok=True)
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/pictures.md").read_text(), re.S))
    gateway, right = None, {}

    def python(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=installation.folder,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    for _, first, *rest in map(shlex.split, script.splitlines()):
        if first == "draw.py":
            python(first, *FEWER)
        elif first == "score.py":
            lines = python(first, gateway, rest[-1]).splitlines()
            right[rest[-1]] = {field: int(count) for field, count, *_ in map(str.split, lines)}
        elif first == "up":
            gateway = installation.json(first, *rest)["gateway"]
        else:
            installation.run(first, *rest, *(QUICKER if first == "submit" else []))

    before, after = right["receipts-v1"], right["receipts-v2"]
    assert list(after) == ["shop", "date", "total", "payment"]
    assert sum(after.values()) > sum(before.values()), right
    # No guess gets a shop or a total right, so these show that the model reads the picture.
    assert min(after["shop"], after["total"]) >= 3, right
    lengths = installation.yard.journal.stages("receipts-v2")["dataset"].summary["lengths"]
    assert 64 + 40 < lengths["mean"] < 64 + 100
