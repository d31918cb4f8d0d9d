"""Runs a real endpoint's process for a test."""

import os
import subprocess
import sys
from contextlib import contextmanager

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from modelyard.serving.client import OwnServer
from modelyard.serving.config import Bundle
from tests.homes import PATIENCE, wait_until

QUESTION = [{"role": "user", "content": "Who are you?"}]


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}


def tool(name, parameters, **fields):
    function = {"name": name, "description": "A tool.", "parameters": parameters, **fields}
    return {"type": "function", "function": function}


def forced(name):
    return {"type": "function", "function": {"name": name}}


class Running:
    def __init__(self, process, url, log):
        self.process = process
        self.url = url
        self.log = log
        self.model = OwnServer("pebble-v2", url)
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=PATIENCE)

    @property
    def engine(self):
        (child,) = psutil.Process(self.process.pid).children()
        return child

    def chat(self, messages=QUESTION, **fields):
        return self.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 8} | fields)

    def texts(self, messages=QUESTION, **fields):
        choices = self.chat(messages, **fields).raise_for_status().json()["choices"]
        return [choice["message"]["content"] for choice in choices]

    def complete(self, prompt, **fields):
        return self.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 8} | fields)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    @contextmanager
    def frozen_engine(self):
        """Requests stay open for as long as a test needs."""
        engine = self.engine
        engine.suspend()
        try:
            yield
        finally:
            if engine.is_running():
                engine.resume()


def command(bundle_file, *options):
    return [sys.executable, "-P", "-m", "modelyard.serving", str(bundle_file), *map(str, options)]


@contextmanager
def running(folder, checkpoint, environment=None, **fields):
    fields.setdefault("stall_seconds", 3600)  # tests freeze the engine
    Bundle(model="pebble-v2", attempt=3, checkpoint=str(checkpoint), **fields).write(folder / "bundle.json")
    address, log = folder / "address", folder / "log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command(folder / "bundle.json", "--address-file", address),
            stdout=output,
            stderr=output,
            env=os.environ | (environment or {}),
            start_new_session=True,
        )
    try:
        wait_until(lambda: address.exists() or process.poll() is not None)
        assert address.exists(), log.read_text()
        endpoint = Running(process, address.read_text(), log)
        with endpoint.http, endpoint.openai:
            yield endpoint
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()
