import asyncio

import pytest

from modelyard.serving import traffic
from modelyard.serving.engines.interface import Capacity
from modelyard.serving.traffic import Admission, Metrics

pytestmark = pytest.mark.slow


def test_a_client_that_stops_reading_loses_its_slot(monkeypatch):
    monkeypatch.setattr(traffic, "_STALL_SECONDS", 0.01)
    admission = Admission(Capacity(1, 1), max_waiting=0)
    metrics = Metrics("pebble-v1", "llama.cpp", 1, admission)
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": b"{}"})

    async def events():
        async with admission.hold(Capacity(1, 1)):
            yield {}

    async def handler(_request, _body):
        return events()

    async def send_into_full_buffer(message):
        if message["type"] == "http.response.body":
            await asyncio.Event().wait()

    route = traffic.GenerationRoute("chat", handler, metrics)
    asyncio.run(asyncio.wait_for(route({"type": "http"}, incoming.get, send_into_full_buffer), 30))
    assert admission.busy_slots == 0
    assert (
        metrics.registry.get_sample_value("modelyard_requests_total", {"route": "chat", "status": "499"}) == 1
    )
