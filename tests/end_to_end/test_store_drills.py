"""Submissions that collide, disks that fill and files that rot."""

import json
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from modelyard.control import actions
from modelyard.control.cleanup import collect_garbage
from modelyard.core.errors import ConflictError
from modelyard.core.reporting import every
from modelyard.installation.endpoints import served_keys
from orchestration.launch import Launch
from tests.end_to_end.looking import cached, checkpoints, log_of, reply
from tests.homes import wait_until, write_chats

pytestmark = pytest.mark.slow


def test_files_of_one_name_train_apart_and_equal_inputs_train_once(installation):
    files = [write_chats(installation.folder / folder / "data.jsonl") for folder in "abc"]
    changed = installation.folder / "c" / "data.jsonl"
    changed.write_text(changed.read_text().replace("Pebble", "Boulder", 1))
    specs = [installation.spec(dataset=file, training={"epochs": 1}) for file in files]

    commands = [installation.start("submit", spec, "--until", "adapter", "--json") for spec in specs]
    statuses = [json.loads(installation.finish(command).stdout) for command in commands]

    assert {status["status"] for status in statuses} == {"trained"}
    first, twin, other = (status["stages"][-1] for status in statuses)
    assert first["key"] == twin["key"] != other["key"]
    assert sorted([first["cached"], twin["cached"]]) == [False, True]
    assert not other["cached"]
    assert checkpoints(installation) == []


@pytest.fixture
def resize_store(installation):
    store = installation.path / "store"
    store.mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", store]).returncode:
        pytest.skip("a full disk is NOT TESTED: this user cannot mount a small file system")
    yield lambda size: subprocess.run(["mount", "-o", f"remount,size={size}", store], check=True)
    subprocess.run(["umount", "--lazy", store], check=True)


def test_a_full_disk_leaves_no_half_artifact_and_a_retry_finishes(installation, resize_store, tiny_llama):
    resize_store(sum(file.stat().st_size for file in tiny_llama.iterdir()) + 80_000)
    status = installation.submit(expect=1)

    assert "disk" in status["reason"]
    assert "modelyard gc" in status["reason"]
    assert list((installation.path / "store").glob("quantized_checkpoint*/*")) == []
    resize_store("20m")
    assert reply(installation.json("retry", "tiny-v1")["url"], "tiny-v1")


def test_a_corrupted_checkpoint_is_noticed_before_serving_and_rebuilt(warm):
    [weights] = (warm.path / "store").glob("quantized_checkpoint*/*/*.gguf")
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-64] + bytes(64))
    status = warm.submit()

    assert not cached(status)["quantized_checkpoint"]
    assert "is damaged, and is built again" in log_of(warm, "tiny-v1")
    assert [file.read_bytes() for file in (warm.path / "store").rglob("*.gguf")] == [whole]


def test_actions_that_race_a_running_submission_delete_nothing_in_use(warm):
    yard, chance = warm.yard, random.Random(0)
    steady = warm.submit(name="steady")

    def race(action):
        with suppress(ConflictError):
            if action is actions.redeploy:
                Launch(yard, [action(yard, "tiny-v1", "racer", launcher="command")])
            else:
                action(yard, "tiny-v1", "racer")

    with every(0.2, lambda: collect_garbage(yard)), ThreadPoolExecutor() as pool:
        warm.submit("--no-wait")
        for _ in range(2):
            wait_until(lambda: yard.deployer("local").labels()[-1].submission == "tiny-v1")
            rivals = [actions.cancel, actions.teardown, actions.teardown, actions.redeploy, actions.redeploy]
            list(pool.map(race, chance.sample(rivals, len(rivals))))
            race(actions.redeploy)
        survivor = warm.wait_for("tiny-v1", "deployed")
        wait_until(lambda: not warm.processes("orchestration.runner"))

    assert reply(survivor.url, "tiny-v1")
    assert reply(steady["url"], "steady-v1")
    assert len(warm.processes("modelyard.serving")) == 2
    assert not any(yard.store.damaged_files(yard.store.find(key)) for key in served_keys(yard, survivor))
