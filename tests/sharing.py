"""What adapters on a shared engine must do, on every back end."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from modelyard.checkpoints.config import CHECKPOINT_FILE, Checkpoint
from modelyard.checkpoints.conversion import UnmergedConverter
from modelyard.core.reporting import SILENT
from modelyard.core.schema import Trust
from tests.checkpoints.models import write_adapter
from tests.homes import PATIENCE

QUESTION = [{"role": "user", "content": "Who are you?"}]


def write_member(folder, shared, base_model, adapter):
    folder.mkdir()
    checkpoint = Checkpoint.read(shared / CHECKPOINT_FILE)
    converter = UnmergedConverter(
        shared, "key", base_model, adapter, folder, checkpoint.engine, None, Trust(), SILENT
    )
    converter.write(checkpoint.profile, folder)
    return folder


def fingerprint(url, http=httpx, **fields):
    """Tells which adapter answers: the log probabilities of a forced reply.

    A random model's greedy reply would not do, as rounding in a batch or after a cache hit can change it.
    """
    request = {"messages": QUESTION, "max_tokens": 6, "logit_bias": {70: 100}, "logprobs": True, **fields}
    answer = http.post(f"{url}/v1/chat/completions", json=request, timeout=PATIENCE).raise_for_status()
    return [token["logprob"] for token in answer.json()["choices"][0]["logprobs"]["content"]]


def but_for_rounding(logprobs):
    return pytest.approx(logprobs, abs=0.4)  # rounding moves them by about 0.1, another adapter by over 0.6


@contextmanager
def steady_traffic(url, headers=None):
    """Asks throughout the block, and fails afterwards if any answer was an error or another adapter's."""
    with httpx.Client(headers=headers) as http:
        done, expected = threading.Event(), but_for_rounding(fingerprint(url, http))

    def ask():
        with httpx.Client(headers=headers) as http:
            for _ in range(10 * PATIENCE):
                assert fingerprint(url, http) == expected
                if done.wait(0.1):
                    return

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(ask)
        try:
            yield
        finally:
            done.set()
        asking.result()


def submit_sharing(installation, name, **options):
    adapter = installation.folder / name
    write_adapter(adapter, installation.base_model, target_modules="all-linear", **options)
    return installation.submit(name=name, adapter=adapter, shared_base=True)


def members_come_and_go(installation, engines):
    """`engines` counts the endpoints that run."""
    first = submit_sharing(installation, "first")
    keyed = {"authorization": f"Bearer {installation.yard.endpoint_key}"}
    with steady_traffic(first["url"], keyed), httpx.Client(headers=keyed) as http:
        second = submit_sharing(installation, "second")
        assert (second["status"], engines()) == ("deployed", 1)
        assert fingerprint(first["url"], http) != but_for_rounding(fingerprint(second["url"], http))
        is_local = installation.yard.serves_locally(installation.yard.submissions.get("second-v1"))
        assert httpx.get(f"{second['url']}/v1/models").status_code == (200 if is_local else 401)
        installation.run("teardown", "second-v1")
        assert httpx.get(f"{second['url']}/health").status_code == 404
    assert installation.json("status", "first-v1")["url"] == first["url"]
    installation.run("teardown", "first-v1")
    assert engines() == 0
    assert not [key for key in installation.yard.store.all_keys() if key.startswith("quantized_checkpoint")]
