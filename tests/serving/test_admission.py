import asyncio

from hypothesis import given
from hypothesis import strategies as st

from modelyard.serving.engines.interface import Capacity
from modelyard.serving.traffic import Admission

CAPACITY = Capacity(slots=4, tokens=100)
MAX_WAITING = 3
arrivals = st.builds(Capacity, st.integers(1, 4), st.integers(1, 100))
departures = st.integers(0, 20)


@given(st.lists(arrivals | departures, max_size=40))
def test_any_arrivals_and_hang_ups_keep_order_and_capacity(steps):
    async def scenario():
        admission, tasks, holding, served = Admission(CAPACITY, MAX_WAITING), [], {}, []

        async def request(number, need):
            async with admission.hold(need):
                holding[number] = need
                served.append(number)
                try:
                    await asyncio.Event().wait()
                finally:
                    del holding[number]

        for step in steps:
            if isinstance(step, Capacity):
                tasks.append(asyncio.create_task(request(len(tasks), step)))
            elif tasks:
                tasks[step % len(tasks)].cancel()
            for _ in range(3):
                await asyncio.sleep(0)
            assert admission.busy_slots == sum(need.slots for need in holding.values()) <= CAPACITY.slots
            assert sum(need.tokens for need in holding.values()) <= CAPACITY.tokens
            assert admission.waiting <= (MAX_WAITING if holding else 0)
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert all(isinstance(each, asyncio.CancelledError) or each.status == 429 for each in outcomes)
        assert served == sorted(served)
        assert (admission.busy_slots, admission.waiting) == (0, 0)

    asyncio.run(scenario())
