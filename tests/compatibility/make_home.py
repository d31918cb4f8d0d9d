"""Stores a home that a release made: `python -m tests.compatibility.make_home REVISION`.

Run it at each release, with that release's dependencies installed, and commit the new archive in `homes/`.
It downloads the safety classifier, which the tests never need.
The tests open every archive there. An old archive is never made again, since users' homes are not either.

An archive holds `home/`, the `inputs/` that were submitted, and `recorded.json`: the API keys, and what the
release itself answered about the home.
"""

import io
import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import yaml

from tests import tiny
from tests.checkpoints.models import write_adapter
from tests.compatibility.driver import REPOSITORY, STOCK, Driver, chat, dagster_history, wait_until

HOMES = Path(__file__).with_name("homes")
# A home records paths and a user's name, so it is made under neutral ones.
FOLDER = Path("/tmp/modelyard-release")
USER = "ann"
NO_SUCH_PID = 2**31 - 1  # Linux stops at 2**22, and macOS at 99,998.

IDS = [f"pebble-v{version}" for version in (1, 2, 3, 4)]
COMMANDS = [
    "status",
    *(f"status {id}" for id in IDS),
    "evaluation pebble-v1",
    "aliases",
    "aliases pebble",
    "leaderboard",
    "keys list",
    "aliases triage",
    "requests triage",
    *(f"status {id}" for id in ("triage-v1", "triage-v2", "left-v1", "right-v1", "labels-v1", "cut-v1")),
]
ROUTES = [
    *(f"/api/v1/models/{id}/{part}" for id in IDS for part in ("history", "thumbs")),
    "/api/v1/training/jobs/pebble-v1/logs",
    "/api/v1/compare?id=pebble-v1&id=pebble-v3",
    "/api/v1/aliases",
    "/api/v1/arenas",
    "/api/v1/datasets",
    "/api/v1/leaderboard?arena=support",
]

_PLAIN = {
    "name": "pebble",
    "base_model": "model",
    "arena": "support",
    "gate": {"tokens": 32, "min_top_token_agreement": 0.5},
    "generation": {"max_output_tokens": 16},
    "stress": {"requests": 4},
    "safety": {"enabled": False},
    "profile": {"enabled": False},
}
_ALONE = _PLAIN | {"arena": None}
_TRAINED = _PLAIN | {"dataset": "chats.jsonl", "training": {"epochs": 20, "learning_rate": 0.01}}
SPECS = {
    "deployed": _TRAINED
    | {
        "safety": {"prompts": "questions.jsonl", "max_output_tokens": 8},
        "profile": {"concurrency": [1], "input_tokens": 16, "output_tokens": 4},
        "evaluation": {"prompts": "questions.jsonl", "max_output_tokens": 16},
    },
    "torndown": _PLAIN | {"quantization": "none"},
    "trained": _TRAINED | {"training": {"epochs": 1}},
    "failed": _PLAIN | {"gate": {"tokens": 32, "max_kl_divergence": 0}},
    "incumbent": {"name": "triage", "external": "hosted", "safety": {"enabled": False}},
    "successor": _ALONE | {"name": "triage", "dataset": "requests://triage", "training": {"epochs": 1}},
    "left": _ALONE | {"name": "left", "adapter": "left", "shared_base": True},
    "right": _ALONE | {"name": "right", "adapter": "right", "shared_base": True},
    "labels": _ALONE | {"name": "labels", "dataset": "labels.csv", "training": {"epochs": 1}},
    "cut": _ALONE | {"name": "cut", "dataset": "chats.jsonl", "training": {"epochs": 1, "max_length": 16}},
}


def write_inputs(folder):
    tiny.write_model(folder / "model")
    questions = [f"What is your name? {row}" for row in range(12)]
    answer = {"role": "assistant", "content": "My name is Pebble."}
    tables = {
        "chats.jsonl": [{"messages": [{"role": "user", "content": each}, answer]} for each in questions],
        "questions.jsonl": [{"prompt": each, "contains": "Pebble"} for each in questions[:4]],
        "votes.jsonl": [{"model_a": IDS[0], "model_b": IDS[1], "winner": winner} for winner in "aab"],
    }
    for name, rows in tables.items():
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "labels.csv").write_text("text,label\n" + "".join(f"{each},name\n" for each in questions))
    for name in ("left", "right"):
        write_adapter(folder / name, folder / "model", target_modules="all-linear")
    for name, spec in SPECS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(spec))


def use(driver):
    """Do what a user would, and return the API keys."""
    driver.run("init", "example")
    driver.submit("inputs/deployed.yaml")
    driver.submit("inputs/torndown.yaml")
    driver.submit("inputs/trained.yaml", "--until", "adapter")
    driver.submit("inputs/failed.yaml", expect=1)
    driver.run("promote", "pebble-v1", "--reason", "It knows its name.")
    driver.run("votes", "import", "inputs/votes.jsonl", "--arena", "support")
    roles = {"ci": "admin", "website": "chat", "leaked": "chat"}
    keys = {name: driver.json("keys", "create", name, "--role", role)["key"] for name, role in roles.items()}
    driver.run("keys", "revoke", "leaked")

    with driver.gateway(keys["ci"]) as gateway:

        def post(route, **body):
            return gateway.post(f"/api/v1{route}", json=body).raise_for_status().json()

        question = [{"role": "user", "content": "What is your name?"}]
        for voter in ("bo", "cy", "di"):
            battle = post("/battles", arena="support", messages=question, temperature=0)
            better = "a" if "Pebble" in battle["a"]["content"] else "b"
            post(f"/battles/{battle['id']}/vote", winner="tie" if voter == "di" else better, voter=voter)
        post(f"/replies/{chat(gateway, 'pebble-v1')['id']}/thumb", up=True, comment="Right.")
        post(f"/replies/{chat(gateway, 'pebble-v2')['id']}/thumb", up=False, comment="Nonsense.")
        upload = {"file": ("chats.jsonl", (driver.folder / "inputs" / "chats.jsonl").read_bytes())}
        gateway.post("/api/v1/datasets", files=upload).raise_for_status()

    driver.run("deactivate", "pebble-v2", "--reason", "It lost.")
    driver.run("teardown", "pebble-v2", "--reason", "Nobody asks for it.")
    with driver.hosted_api():
        replace_a_hosted_model(driver, keys)
        driver.submit("inputs/left.yaml")
        driver.submit("inputs/right.yaml")
        driver.submit("inputs/labels.yaml", "--until", "adapter")
        driver.submit("inputs/cut.yaml", "--until", "adapter")
        driver.run("down")
    return keys


def replace_a_hosted_model(driver, keys):
    """Log a hosted model's traffic, correct some of it, and let a successor shadow it."""
    driver.submit("inputs/incumbent.yaml")
    driver.run("promote", "triage-v1")
    with driver.gateway(keys["ci"]) as gateway:
        replies = [chat(gateway, "triage", f"Where is my refund {number}?")["id"] for number in range(12)]
        call = chat(gateway, "triage", "Is B2 in stock?", tools=[STOCK])["id"]
        wait_until(lambda: len(driver.json("requests", "triage")) == 13)
        driver.run("correct", replies[0], "refunds")
        driver.run("correct", call, json.dumps({"name": "stock", "arguments": {"sku": "B2"}}))
        for reply, thumb in ((replies[1], {"correction": "shipping"}), (replies[2], {})):
            gateway.post(f"/api/v1/replies/{reply}/thumb", json={"up": False, **thumb}).raise_for_status()

    driver.submit("inputs/successor.yaml")
    driver.run("promote", "triage-v2", "--shadow")
    with (
        driver.gateway(keys["ci"]) as gateway,
        closing(sqlite3.connect(driver.home / "registry.db")) as registry,
    ):
        for number in range(4):
            chat(gateway, "triage", f"Where is my parcel {number}?")
        wait_until(lambda: registry.execute("select count(*) from shadow_calls").fetchone() == (4,))


def record(driver, keys):
    with driver.gateway(keys["ci"]) as gateway:
        routes = {route: gateway.get(route).raise_for_status().json() for route in ROUTES}
    commands = {command: driver.json(*command.split()) for command in COMMANDS}
    return {"keys": keys, "commands": commands, "routes": routes, "dagster": dagster_history(driver.home)}


def make_portable(home):
    """Leave no pid that could be signalled, and refuse a home that names the machine that made it."""
    shutil.rmtree(home / "classifiers")  # These are links into the Hub's cache.
    (home / "reserve").unlink()  # It only keeps room on the disk, and does not compress.
    with closing(sqlite3.connect(home / "registry.db")) as registry:
        registry.execute("VACUUM")  # Free pages hold deleted rows.
    for path in home.rglob("process.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"pid": NO_SUCH_PID}))
    paths = [f"{path}/" for path in (REPOSITORY, sys.prefix, Path.home())]
    private = re.compile("|".join(map(re.escape, [*paths, f"@{socket.gethostname()}:"])).encode())
    for path in home.rglob("*"):
        assert not path.is_symlink(), f"{path} is a link"
        found = path.is_file() and private.search(path.read_bytes())
        assert not found, f"{path} holds {found[0]}"


def pack(archive):
    def without_owner(member):
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(archive, "w:xz", preset=9) as packed:
        for name in ("recorded.json", "inputs", "home"):
            packed.add(FOLDER / name, name, filter=without_owner)


def main(revision):
    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=REPOSITORY, capture_output=True, check=True).stdout

    commit = git("rev-parse", "--short=7", f"{revision}^{{commit}}").decode().strip()
    code, python = FOLDER / "code", FOLDER / "venv" / "bin" / "python"
    environment = {"PATH": os.defpath, "HOME": str(FOLDER / "user"), "USER": USER, "LANG": "C.UTF-8"}
    environment |= {name: value for name, value in os.environ.items() if name.startswith(("SSL_", "HF_HUB_"))}
    driver = Driver(FOLDER, code, python, environment)
    FOLDER.mkdir()
    try:
        with tarfile.open(fileobj=io.BytesIO(git("archive", commit))) as source:
            source.extractall(code, filter="data")
        # Dagster stores the tracebacks of failed steps, which name the libraries' files.
        (FOLDER / "venv").symlink_to(sys.prefix)
        found = driver.python("-c", "import modelyard; print(modelyard.__file__)").stdout
        assert found.startswith(str(code)), f"{found} would run in place of {commit}"
        write_inputs(FOLDER / "inputs")
        (FOLDER / "recorded.json").write_text(json.dumps(record(driver, use(driver)), indent=1))
        make_portable(driver.home)
        pack(archive := HOMES / f"{commit}.tar.xz")
        print(f"Wrote {archive}, {archive.stat().st_size:,} bytes.")
    finally:
        driver.close()
    shutil.rmtree(FOLDER)  # After a failure it stays to be looked at, and must be removed by hand.


if __name__ == "__main__":
    main(*sys.argv[1:])
