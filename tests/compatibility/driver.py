"""Drives a home from outside, so that the same steps work on the code of any release."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import psutil

REPOSITORY = Path(__file__).parents[2]
TIMEOUT = 600  # Only a hang reaches it.
_MAIN = "from orchestration.cli.app import main; main()"
_SKU = {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}
STOCK = {"type": "function", "function": {"name": "stock", "parameters": _SKU}}


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"still waiting after {TIMEOUT} s"
        time.sleep(0.1)
    return result


class HostedApi(BaseHTTPRequestHandler):
    """Calls the tool of a request that has one, and says "billing" to any other."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        message, reason = {"role": "assistant", "content": "billing"}, "stop"
        if request.get("tools"):
            call = {
                "id": "c1",
                "type": "function",
                "function": {"name": "stock", "arguments": '{"sku": "A1"}'},
            }
            message, reason = {"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls"
        part = "delta" if request.get("stream") else "message"
        body = json.dumps({"choices": [{"index": 0, part: message, "finish_reason": reason}]})
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if part == "delta" else "application/json")
        self.end_headers()
        self.wfile.write((f"data: {body}\n\ndata: [DONE]\n\n" if part == "delta" else body).encode())

    def log_message(self, *_):
        pass


class Driver:
    """Runs the modelyard in `code` on the home in `folder`/home."""

    def __init__(self, folder, code=REPOSITORY, python=sys.executable, environment=os.environ):
        self.folder = folder
        self.home = folder / "home"
        self._python = str(python)
        self._environment = {
            **environment,
            "PYTHONPATH": str(code),
            "MODELYARD_HOME": str(self.home),
            # The number of CPUs is part of a speed profile's key.
            "MODELYARD_CPUS": "1",
            "OMP_NUM_THREADS": "1",
        }

    def python(self, *arguments, **variables):
        return subprocess.run(
            [self._python, "-P", *map(str, arguments)],
            cwd=self.folder,
            env=self._environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
            # A worker may signal its whole process group.
            start_new_session=True,
        )

    def run(self, *arguments, expect=0):
        done = self.python("-c", _MAIN, *arguments)
        assert done.returncode == expect, f"modelyard {arguments}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def json(self, *arguments, expect=0):
        return json.loads(self.run(*arguments, "--json", expect=expect))

    def submit(self, *arguments, expect=0):
        """Submit a spec, and wait for its runner too, which goes on to score the model."""
        status = self.json("submit", *arguments, expect=expect)
        wait_until(lambda: not self.processes("orchestration.runner"))
        return status

    @contextmanager
    def gateway(self, key=None):
        """Yield a client of a gateway on a free loopback port."""
        address, log = self.folder / "gateway-address", self.folder / "gateway.log"
        address.unlink(missing_ok=True)
        options = ["--host", "127.0.0.1", "--port", "0", "--address-file", address]
        with log.open("w") as output:
            process = subprocess.Popen(
                [self._python, "-P", "-m", "modelyard.gateway", *options],
                cwd=self.folder,
                env=self._environment,
                stdout=output,
                stderr=output,
            )
        try:
            wait_until(lambda: address.exists() or process.poll() is not None)
            assert address.exists(), log.read_text()
            url, headers = address.read_text().strip(), {"Authorization": f"Bearer {key}"} if key else {}
            with httpx.Client(base_url=url, headers=headers, timeout=TIMEOUT, trust_env=False) as client:
                yield client
        finally:
            process.terminate()
            process.wait(TIMEOUT)

    @contextmanager
    def hosted_api(self):
        """Serve the API that the settings call `hosted`, on a free loopback port."""
        with ThreadingHTTPServer(("127.0.0.1", 0), HostedApi) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            settings = {
                "external": {"hosted": {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "big"}},
                # A stored log must not expire while later releases are tested on it.
                "gateway": {"log_requests_days": 3650},
            }
            (self.home / "modelyard.yaml").write_text(json.dumps(settings))
            try:
                yield
            finally:
                server.shutdown()

    def processes(self, module=None):
        """Return what modelyard started for this home, or only the processes that run `module`."""
        found = []
        psutil.process_iter.cache_clear()  # a pid may have been used again
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                variables = process.environ()
                is_ours = variables.get("MODELYARD_HOME") == str(self.home)
                if is_ours and "MODELYARD_PROCESS" in variables and module in (None, *process.cmdline()):
                    found.append(process)
        return found

    def close(self):
        try:
            if self.processes():
                self.run("down")
        finally:
            for process in self.processes():
                with suppress(psutil.Error):
                    process.kill()


def chat(gateway, model, question="What is your name?", **fields):
    """Return a completion, by default of the question that the stored model was taught to answer."""
    body = {"model": model, "messages": [{"role": "user", "content": question}], "temperature": 0}
    return gateway.post("/v1/chat/completions", json=body | fields).raise_for_status().json()


def dagster_history(home):
    """Return Dagster's partitions, and its runs oldest first, read as the UI reads them."""
    import dagster as dg

    def describe(run):
        made = instance.all_logs(run.run_id, dg.DagsterEventType.ASSET_MATERIALIZATION)
        checks = instance.all_logs(run.run_id, dg.DagsterEventType.ASSET_CHECK_EVALUATION)
        return {
            "id": run.run_id,
            "job": run.job_name,
            "partition": run.tags["dagster/partition"],
            "status": run.status.value,
            "data_versions": {
                each.asset_key.to_user_string(): each.tags["dagster/data_version"]
                for each in (event.asset_materialization for event in made)
            },
            "checks": {
                each.check_name: each.passed
                for each in (event.dagster_event.event_specific_data for event in checks)
            },
        }

    with dg.DagsterInstance.from_config(str(home / "dagster")) as instance:
        return {
            "partitions": instance.get_dynamic_partitions("models"),
            "runs": [describe(run) for run in instance.get_runs(ascending=True)],
        }
