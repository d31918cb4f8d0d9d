import json
import os
import shutil
import signal
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from modelyard.chat.config import ChatFormat, Formatter
from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.conversion import convert
from modelyard.control.conversation import stream_reply
from modelyard.evaluation.config import StressConfig
from modelyard.evaluation.load_tests import run_stress
from modelyard.serving.client import OwnServer
from modelyard.serving.config import Bundle, GenerationConfig
from modelyard.serving.guards import key_digest
from tests.homes import PATIENCE, wait_until
from tests.serving.running import QUESTION, command, running

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("endpoint-process")]


@pytest.fixture(scope="module")
def narrow(checkpoint, tmp_path_factory):
    with running(tmp_path_factory.mktemp("narrow"), checkpoint, slots=2, max_waiting=1) as endpoint:
        yield endpoint


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_neither_process_loads_torch(endpoint):
    endpoint.chat()
    for process in (psutil.Process(endpoint.process.pid), endpoint.engine):
        assert not [region.path for region in process.memory_maps() if "libtorch" in region.path]


def test_the_engine_listens_only_on_a_private_socket(endpoint):
    assert endpoint.engine.net_connections("inet") == []
    (path,) = {connection.laddr for connection in endpoint.engine.net_connections("unix") if connection.laddr}
    assert stat.S_IMODE(Path(path).parent.stat().st_mode) == 0o700


def test_overload_gets_429_while_admitted_requests_finish(narrow):
    with ThreadPoolExecutor() as pool:
        with narrow.frozen_engine():
            admitted = [pool.submit(narrow.chat) for _ in range(3)]
            wait_until(lambda: narrow.metric("modelyard_requests_waiting") == 1)
            refused = [narrow.chat(), narrow.chat(stream=True)]
            health = narrow.http.get("/health").json()
            assert (health["idle_seconds"], health["open_requests"] >= 3) == (0, True)
        assert [request.result().status_code for request in admitted] == [200] * 3
    assert [(response.status_code, response.headers["Retry-After"]) for response in refused] == [
        (429, "2")
    ] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_slots(narrow, stream):
    body = json.dumps({"messages": QUESTION, "stream": stream, "n": 2})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with narrow.frozen_engine():
        with socket.create_connection(("127.0.0.1", narrow.http.base_url.port)) as client:
            client.sendall((head + body).encode())
            wait_until(lambda: narrow.metric("modelyard_slots_busy") == 2)
        wait_until(lambda: narrow.metric("modelyard_slots_busy") == 0)
    assert narrow.chat().status_code == 200


def test_more_replies_than_slots_take_turns(narrow):
    replies = narrow.texts(n=5, seed=1, temperature=2)
    assert len(set(replies)) == 5
    assert replies[2:4] == narrow.texts(n=2, seed=3, temperature=2)
    assert len(narrow.complete(["a"] * 9).raise_for_status().json()["choices"]) == 9


def test_sigterm_to_the_whole_group_lets_open_requests_finish(checkpoint, tmp_path):
    with running(tmp_path, checkpoint) as endpoint, ThreadPoolExecutor() as pool:
        engine = endpoint.engine
        with endpoint.frozen_engine():
            request = pool.submit(endpoint.chat)
            wait_until(lambda: endpoint.metric("modelyard_slots_busy") == 1)
            os.killpg(endpoint.process.pid, signal.SIGTERM)
            wait_until(lambda: "Stopping" in endpoint.log.read_text())
        assert request.result().status_code == 200
        assert endpoint.process.wait(PATIENCE) == 0
        assert has_ended(engine)


def test_an_endpoint_exits_when_its_engine_dies(checkpoint, tmp_path):
    with running(tmp_path, checkpoint) as endpoint, ThreadPoolExecutor() as pool:
        with endpoint.frozen_engine():
            request = pool.submit(endpoint.chat)
            wait_until(lambda: endpoint.metric("modelyard_slots_busy") == 1)
            endpoint.engine.kill()
            assert request.result().status_code == 503
            assert endpoint.process.wait(PATIENCE) == 1
        assert endpoint.log.read_text().splitlines()[-1] == "The llama.cpp engine was killed by signal 9."


def test_a_stopped_engine_is_not_ok_until_it_runs_again(narrow):
    with narrow.frozen_engine():
        wait_until(lambda: narrow.http.get("/health").status_code == 503)
        wait_until(lambda: narrow.http.get("/health").json()["silent_seconds"] > 0)
        assert narrow.http.get("/health").json()["status"] == "stalled"
    wait_until(lambda: narrow.http.get("/health").json()["silent_seconds"] == 0)
    assert narrow.http.get("/health").json()["status"] == "ok"


def test_a_hung_engine_is_killed_and_its_endpoint_exits_to_be_restarted(checkpoint, tmp_path):
    with running(tmp_path, checkpoint, stall_seconds=10) as endpoint:
        engine = endpoint.engine
        with endpoint.frozen_engine():
            assert endpoint.chat().status_code == 503
            assert endpoint.process.wait(PATIENCE) == 1
        assert has_ended(engine)
        assert "no sign of life for 10 s" in endpoint.log.read_text().splitlines()[-1]


def test_with_a_key_only_health_is_open(checkpoint, tmp_path):
    with running(tmp_path, checkpoint, key_sha256=key_digest("sesame")) as endpoint:
        assert endpoint.http.get("/health").status_code == 200
        refused = [endpoint.chat(), endpoint.http.get("/metrics"), endpoint.http.get("/v1/models")]
        for wrong in (b"Bearer other", b"Bearer \xff", f"Bearer {key_digest('sesame')}"):
            refused.append(endpoint.http.get("/v1/models", headers={"Authorization": wrong}))
        assert {(each.status_code, each.json()["error"]["code"]) for each in refused} == {
            (401, "invalid_api_key")
        }
        assert run_stress(keyed := OwnServer("any", endpoint.url, "sesame"), StressConfig()).passed
        assert list(stream_reply(keyed, {"messages": QUESTION, "max_tokens": 2}))


def test_a_killed_endpoint_leaves_nothing_behind(checkpoint, tmp_path):
    with running(tmp_path, checkpoint) as endpoint:
        engine = endpoint.engine
        folder = Path(next(word for word in engine.cmdline() if word.endswith(".sock"))).parent
        endpoint.process.kill()
        wait_until(lambda: has_ended(engine))
    assert not folder.exists()


def test_the_bundle_sets_the_format_and_the_defaults(checkpoint, tmp_path):
    chat_format = ChatFormat(formatter=Formatter(bot_name="Pebble"))
    generation = GenerationConfig(max_output_tokens=3, seed=5)
    with running(tmp_path, checkpoint, chat_format=chat_format, generation=generation) as endpoint:
        first, second = (endpoint.chat(max_tokens=None, ignore_eos=True).json() for _ in range(2))
        longer = endpoint.chat(max_tokens=6, ignore_eos=True).json()
    assert first["choices"] == second["choices"]
    assert first["usage"]["prompt_tokens"] == len(ChatEncoder.load(checkpoint, chat_format).prompt(QUESTION))
    assert [reply["usage"]["completion_tokens"] for reply in (first, longer)] == [3, 6]


def last_words(bundle_file, *options):
    result = subprocess.run(command(bundle_file, *options), capture_output=True, text=True, timeout=PATIENCE)
    assert "Traceback" not in result.stderr
    return result.returncode, result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("fields", "named"),
    [({"checkpoint": "absent"}, "absent"), ({"generation": {"best_of": 2}}, "reward_model"), ({}, "--port")],
)
def test_wrong_input_exits_with_2_and_one_clear_line(checkpoint, endpoint, tmp_path, fields, named):
    Bundle(**{"model": "pebble-v1", "checkpoint": str(checkpoint)} | fields).write(tmp_path / "bundle.json")
    code, line = last_words(tmp_path / "bundle.json", "--port", endpoint.http.base_url.port)
    assert code == 2
    assert named in line


def test_weights_that_do_not_load_end_the_endpoint(checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path / "damaged")
    (tmp_path / "damaged" / "model.gguf").write_bytes(b"GGUF")
    Bundle(model="pebble-v1", checkpoint="damaged").write(tmp_path / "bundle.json")
    code, line = last_words(tmp_path / "bundle.json")
    assert code == 1
    assert "loading the model" in line


def test_a_pretrained_chat_model_answers_and_stops_by_itself(smollm2, tmp_path):
    convert(smollm2, tmp_path / "checkpoint")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with running(tmp_path, tmp_path / "checkpoint") as endpoint:
        (choice,) = endpoint.chat(question, temperature=0, max_tokens=None).json()["choices"]
        story = [{"role": "user", "content": "Tell me a story. " * 20}]
        cold, cached = (endpoint.texts(story, seed=3, temperature=1, max_tokens=60) for _ in range(2))
    assert cold == cached, "a seed repeats its reply whether or not the prompt was cached"
    assert "Paris" in choice["message"]["content"]
    assert "<|im_end|>" not in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"


def test_the_defaults_fit_a_short_context(distilgpt2, tmp_path):
    convert(distilgpt2, tmp_path / "checkpoint")
    exchange = [{"role": "user", "content": "Tell me more. " * 20}, {"role": "assistant", "content": "No."}]
    with running(tmp_path, tmp_path / "checkpoint") as endpoint:
        usage = endpoint.chat(exchange * 30 + QUESTION, max_tokens=None, ignore_eos=True).json()["usage"]
    assert 600 < usage["prompt_tokens"] <= 768
    assert usage["total_tokens"] == 1023
