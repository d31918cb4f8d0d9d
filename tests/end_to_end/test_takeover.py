"""The tutorial in docs/takeover.md, with the real all-MiniLM-L6-v2."""

import ast
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import httpx
import pytest
import yaml

from tests.conftest import pretrained
from tests.homes import PATIENCE, wait_until

ROOT = Path(__file__).parents[2]


@pytest.mark.long
def test_a_classifier_takes_over_its_share_and_hands_it_back_while_the_caller_never_gets_an_error(
    installation,
):
    pretrained("sentence-transformers/all-MiniLM-L6-v2")
    shutil.copytree(ROOT / "examples/takeover", installation.folder, dirs_exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    settings = yaml.safe_load((installation.folder / "modelyard.yaml").read_text().replace("8900", port))
    installation.configure(settings | {"automation": {"sensor_seconds": 2}})
    lines = "".join(
        re.findall(r"```sh\n(.*?)```", (ROOT / "docs/takeover.md").read_text(), re.S)
    ).splitlines()
    answered, printed, reports, gateway = Counter(), {}, [], None

    def report():
        return httpx.get(f"{gateway}/api/v1/aliases/triage/report", trust_env=False).json()

    def call(count):
        command = [sys.executable, "caller.py", gateway, count]
        done = subprocess.run(
            command, cwd=installation.folder, capture_output=True, text=True, timeout=PATIENCE
        )
        assert done.returncode == 0, done.stderr
        answered.update(ast.literal_eval(done.stdout))

    with subprocess.Popen([sys.executable, "hosted.py", port], cwd=installation.folder) as hosted:
        try:
            for line in lines:
                program, *arguments = shlex.split(line, comments=True)
                if arguments[0] == "up":
                    gateway = installation.json(*arguments)["gateway"]
                elif program == "modelyard":
                    printed[arguments[0]] = installation.run(*arguments).stdout
                    reports += [report()] if arguments[0] == "report" else []
                elif program == "touch":
                    (installation.folder / arguments[0]).touch()
                elif state := line.partition("# until the state is ")[2]:
                    wait_until(lambda: "state" in report())
                    wait_until(
                        lambda count=arguments[-1], state=state: call(count) or report()["state"] == state
                    )
                elif arguments[0] == "caller.py":
                    call(arguments[-1])
        finally:
            hosted.kill()

    serving, drifted = reports
    assert answered.keys() == {"big-model", "triage-v2"}
    assert "rows: 300" in printed["dataset"]
    assert "takeover policy" in printed["aliases"]
    assert 0.5 < serving["local_share"] < 1
    assert serving["saved"] > 0
    assert "handed back" in drifted["alarm"] in printed["report"]
