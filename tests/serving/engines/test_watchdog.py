import asyncio
import os

import pytest

from modelyard.serving.engines import inner_server
from modelyard.serving.engines.inner_server import Watchdog


@pytest.mark.parametrize(
    ("awaited", "works", "answers", "hangs"),
    [(1, True, False, False), (1, False, True, True), (0, False, True, False), (0, True, False, True)],
)
def test_a_busy_engine_must_use_the_cpu_and_an_idle_one_must_answer(
    monkeypatch, awaited, works, answers, hangs
):
    """Each look at the engine finds a second more of CPU time, or none. The tenth look ends the test."""
    looks = []

    class EnoughError(Exception):
        pass

    def look():
        looks.append(None)
        if len(looks) == 10:
            raise EnoughError

    def cpu_times(_process):
        look()
        return (len(looks) if works else 0, 0)

    async def ping():
        look()
        return answers

    monkeypatch.setattr(inner_server, "_TICK_SECONDS", 2**-8)
    monkeypatch.setattr("psutil.Process.cpu_times", cpu_times)
    monkeypatch.setattr("psutil.Process.children", lambda *_, **__: [])
    monkeypatch.setattr(asyncio, "wait_for", lambda waiting, _seconds: waiting)
    dog = Watchdog(os.getpid(), ping)
    dog.awaited = awaited
    if hangs:
        asyncio.run(dog.silent_for(3 * 2**-8))
    else:
        with pytest.raises(EnoughError):
            asyncio.run(dog.silent_for(3 * 2**-8))
    assert len(looks) == (3 if hangs else 10)
