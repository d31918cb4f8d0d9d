"""The commands of docs/takeover.md, with the real SmolLM2."""

import ast
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import yaml

from tests.homes import PATIENCE, wait_until

ROOT = Path(__file__).parents[2]


@pytest.mark.long
def test_a_fine_tune_takes_over_while_the_caller_never_gets_an_error(installation, smollm2):
    shutil.copytree(ROOT / "examples/takeover", installation.folder, dirs_exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    settings = yaml.safe_load((installation.folder / "modelyard.yaml").read_text().replace("8900", port))
    installation.configure(settings | {"automation": {"sensor_seconds": 2}})
    installation.environment |= {"MODELYARD_CPUS": "2", "OMP_NUM_THREADS": "2"}
    lines = "".join(
        re.findall(r"```sh\n(.*?)```", (ROOT / "docs/takeover.md").read_text(), re.S)
    ).splitlines()
    answered, printed = Counter(), {}

    def call(count):
        command = [sys.executable, "caller.py", installation.up()["gateway"], str(count)]
        done = subprocess.run(
            command, cwd=installation.folder, capture_output=True, text=True, timeout=PATIENCE
        )
        assert done.returncode == 0, done.stderr
        answered.update(ast.literal_eval(done.stdout))
        return answered["triage-v2"]

    with subprocess.Popen([sys.executable, "hosted.py", port], cwd=installation.folder) as hosted:
        try:
            for program, *arguments in map(shlex.split, lines):
                if arguments == ["aliases", "triage"]:
                    wait_until(lambda: call(20))
                if program == "modelyard":
                    printed[arguments[0]] = installation.run(*arguments).stdout
                elif arguments[0] == "caller.py":
                    call(arguments[-1])
        finally:
            hosted.kill()

    assert answered.keys() == {"triage-v1", "triage-v2"}
    assert "rows: 150" in printed["dataset"]
    assert "takeover policy" in printed["aliases"]
    assert "points at triage-v1" in printed["rollback"]
    report = installation.json("report", "triage")
    assert report["agreement"] > 0.8
    assert report["shadow_median_seconds"] > report["incumbent_median_seconds"] > 0
