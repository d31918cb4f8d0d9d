import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest

from modelyard.core.errors import TransientError
from modelyard.gateway.readers import Readers
from tests.homes import arguments_of, wait_until


def process_id(_yard):
    return os.getpid()


def crash(_yard):
    os._exit(1)


@pytest.mark.slow
def test_a_reader_is_another_process_and_one_that_dies_is_replaced(yard):
    with closing(Readers(yard)) as readers:
        with pytest.raises(TransientError, match="died"):
            asyncio.run(readers.run(crash))
        worker = asyncio.run(readers.run(process_id))
        assert worker != os.getpid()
    assert not psutil.pid_exists(worker)


@pytest.mark.slow
def test_chats_go_on_while_a_spec_is_read_and_no_reader_outlives_a_killed_gateway(rig):
    bot, spec = rig.deploy("bot"), {"name": "new", "base_model": "some/model"}
    with rig.process() as gateway, ThreadPoolExecutor() as pool:
        rig.http.post("/api/v1/training/jobs", json=spec).raise_for_status()
        children = psutil.Process(gateway.pid).children()
        [reader] = [child for child in children if "--multiprocessing-fork" in arguments_of(child)]
        reader.suspend()
        try:
            job = pool.submit(rig.http.post, "/api/v1/training/jobs", json=spec)
            assert rig.answerers(bot.id, 5) == [bot.id] * 5
        finally:
            reader.resume()
        assert job.result().json()["id"] == "new-v2"
    wait_until(lambda: not any(map(is_alive, children)))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
