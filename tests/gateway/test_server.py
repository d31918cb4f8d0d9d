"""The gateway as its own process."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from modelyard.checkpoints.conversion import convert
from modelyard.registry.records import Status
from modelyard.registry.tables import votes
from modelyard.serving.config import Bundle
from tests.gateway.rig import HELLO
from tests.homes import wait_until


@pytest.mark.slow
def test_fifty_voters_lose_no_vote_and_kill_9_loses_no_acknowledged_one(rig):
    def vote(battle):
        rig.http.post(f"/api/v1/battles/{battle}/vote", json={"winner": "a"}).raise_for_status()
        acknowledged.append(battle)

    def battle_and_vote(_):
        vote(rig.battle("a").raise_for_status().json()["id"])

    def vote_until_killed(battle):
        with suppress(httpx.TransportError):
            vote(battle)
        if len(acknowledged) >= 150:
            gateway.kill()

    x, y, acknowledged = rig.deploy("x", "a"), rig.deploy("y", "a"), []
    opened = [rig.yard.votes.open_battle("a", x.id, y.id) for _ in range(200)]
    with rig.process() as gateway, ThreadPoolExecutor(50) as voters:
        list(voters.map(battle_and_vote, range(100)))
        assert sorted(row.battle for row in rig.rows(votes)) == sorted(acknowledged)
        list(voters.map(vote_until_killed, opened))
    assert 150 <= len(acknowledged) < 300
    assert {row.battle for row in rig.rows(votes)} >= set(acknowledged)


@pytest.mark.slow
def test_sigterm_lets_an_open_stream_finish(rig):
    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", httpx.URL(rig.url).port)) != 0

    bot = rig.deploy("bot")
    bot.text = "A whole sentence."
    bot.flowing.clear()
    with rig.process() as gateway:
        stream = rig.openai.chat.completions.create(model=bot.id, messages=HELLO, stream=True)
        gateway.terminate()
        wait_until(refuses_connections)
        bot.flowing.set()
        assert "".join(chunk.choices[0].delta.content for chunk in stream) == bot.text
        assert gateway.wait(60) == 0


@pytest.mark.slow
def test_a_taken_port_is_one_clear_line(rig):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ended = subprocess.run(
            **rig.command("--port", taken.getsockname()[1]), capture_output=True, timeout=180
        )
    assert ended.returncode == 2
    assert ended.stderr.count(b"\n") == 1
    assert b"cannot listen on 127.0.0.1" in ended.stderr


@pytest.mark.slow
def test_real_endpoints_chat_battle_and_stand_in_for_each_other(rig, tiny_llama, tmp_path):
    convert(tiny_llama, rig.yard.home.folder("checkpoint"))
    processes = {}
    for submission in (rig.create("x", "a"), rig.create("y", "a")):
        bundle, address = tmp_path / f"{submission.id}.json", tmp_path / submission.id
        folder = str(rig.yard.home.folder("checkpoint"))
        Bundle(model=submission.id, checkpoint=folder, generation={"max_output_tokens": 8}).write(bundle)
        command = [sys.executable, "-P", "-m", "modelyard.serving", bundle, "--address-file", address]
        processes[submission.id] = rig.enter_context(subprocess.Popen(command))
        rig.callback(processes[submission.id].terminate)
        wait_until(address.exists)
        rig.yard.statuses.move(submission, Status.DEPLOYED, "test", "", url=address.read_text())
    rig.serve()

    ask = {"model": "x-v1", "messages": HELLO, "temperature": 0}
    whole = rig.openai.chat.completions.create(**ask)
    *chunks, last = rig.openai.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        == whole.choices[0].message.content
        != ""
    )
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    assert rig.chat("a", temperature=9).json()["error"]["param"] == "temperature"
    assert rig.battle("a").status_code == 201

    rig.unstartable.add("x-v1")
    processes["x-v1"].kill()
    assert set(rig.answerers("a", 5)) == {"y-v1"}
