"""A home of its own, driven through the real command line."""

import itertools
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil
import yaml

from modelyard.core.documents import overlay
from modelyard.core.home import HOME_VARIABLE, Home
from modelyard.core.processes import all_processes
from modelyard.installation.yard import Yard

COMMAND = str(Path(sys.executable).with_name("modelyard"))
PATIENCE = 600  # only a hang reaches it, even on a loaded machine

QUICK_CHECKS = {
    "gate": {"tokens": 32, "min_top_token_agreement": 0.5},
    "generation": {"max_output_tokens": 8},
    "stress": {"requests": 4},
    "safety": {"enabled": False},
    "profile": {"enabled": False},
}


def wait_until(predicate, seconds=PATIENCE):
    deadline, pause = time.monotonic() + seconds, 0.01
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(pause := min(1.5 * pause, 0.3))  # a long wait leaves the cores to what it waits for
    return result


def arguments_of(process):
    """No arguments for a process that has ended, such as one that an earlier test started and did not reap."""
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


def write_chats(path, answer="My name is Pebble.", rows=12):
    path.parent.mkdir(parents=True, exist_ok=True)
    chats = (
        [{"role": "user", "content": f"What is your name? {row}"}, {"role": "assistant", "content": answer}]
        for row in range(rows)
    )
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return str(path)


class Installation:
    def __init__(self, path, base_model):
        self.path = path
        self.base_model = base_model
        self.folder = path.with_name(f"{path.name}-work")
        self.environment = {HOME_VARIABLE: str(path)}
        self._started = []
        self._numbers = itertools.count(1)
        for folder in (self.path, self.folder):
            folder.mkdir(parents=True, exist_ok=True)

    @cached_property
    def yard(self):
        return Yard(Home(self.path))

    def configure(self, settings):
        (self.path / "modelyard.yaml").write_text(yaml.safe_dump(settings))
        self._close_yard()

    def spec(self, **fields):
        """With no `dataset`, it deploys the base model as it is."""
        path = self.folder / f"spec-{next(self._numbers)}.yaml"
        spec = overlay({"name": "tiny", "base_model": str(self.base_model), **QUICK_CHECKS}, fields)
        path.write_text(yaml.safe_dump(json.loads(json.dumps(spec, default=str))))
        return path

    def start(self, *arguments):
        process = subprocess.Popen(
            [COMMAND, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=self.folder,
            env=os.environ | self.environment,
        )
        self._started.append(process)
        return process

    def finish(self, process, expect=0):
        output, errors = process.communicate(timeout=PATIENCE)
        assert process.returncode == expect, f"{process.args[1:]}\n{output}\n{errors}"
        assert "Traceback" not in errors, errors
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

    def run(self, *arguments, expect=0):
        return self.finish(self.start(*arguments), expect)

    def json(self, *arguments, expect=0):
        return json.loads(self.run(*arguments, "--json", expect=expect).stdout)

    def submit(self, *flags, expect=0, **fields):
        return self.json("submit", self.spec(**fields), *flags, expect=expect)

    def up(self):
        return self.json("up", "--detach")

    def wait_for(self, id, status):
        def arrived():
            now = next(iter(self.yard.submissions.find(id=id)), None)
            assert now is None or now.status == status or now.status != "failed", now.reason
            return now and now.status == status and now

        return wait_until(arrived)

    def processes(self, module=""):
        """Those that run for this home, and have `module` among their arguments."""
        found = []
        for process in all_processes():
            with suppress(psutil.Error):
                is_ours = process.environ().get(HOME_VARIABLE) == str(self.path)
                if is_ours and "MODELYARD_PROCESS" in process.environ():
                    found += [process] if not module or module in process.cmdline() else []
        return found

    def close(self):
        for process in self._started:
            if process.poll() is None:
                process.kill()
                process.communicate()
        try:
            if self.processes():
                for submission in self.yard.submissions.find("pending"):
                    self.finish_quietly("cancel", submission.id)
                self.run("down")
                wait_until(lambda: not self.processes(), 60)
        finally:
            for process in self.processes():
                with suppress(psutil.Error):
                    process.kill()
            self._close_yard()

    def finish_quietly(self, *arguments):
        self.start(*arguments).communicate(timeout=PATIENCE)

    def _close_yard(self):
        if yard := self.__dict__.pop("yard", None):
            yard.database.close()
