from datetime import UTC, datetime, timedelta

from hypothesis import given
from hypothesis import strategies as st

from modelyard.backends.kubernetes.pods import LogReader

START = datetime(2030, 1, 1, tzinfo=UTC)


class GrowingLog:
    """Answers as kubelet does: each line that is not older than `sinceTime`, the last perhaps unfinished."""

    def __init__(self):
        self.times = []

    def log(self, pod, container, timestamps, sinceTime="2000-01-01T00:00:00Z"):
        wanted = [time for time in self.times if time >= datetime.fromisoformat(sinceTime)]
        return (
            "".join(f"{time:%Y-%m-%dT%H:%M:%S.%f}123Z the same\n" for time in wanted)
            + "2031-01-01T00:00:00Z th"
        )


@given(st.lists(st.lists(st.tuples(st.integers(0, 4000), st.integers(0, 900)), max_size=4), max_size=8))
def test_each_line_is_read_once_however_it_is_timed(bursts):
    log, now = GrowingLog(), START
    reader = LogReader(log, "worker")
    for burst in bursts:
        for pause, delay in burst:
            now += timedelta(milliseconds=pause, microseconds=1)
            log.times.append(now - timedelta(milliseconds=delay))
        assert reader.new_lines({}) == ["the same"] * len(burst)
