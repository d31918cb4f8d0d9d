import itertools
import time

import pytest

from modelyard.backends.ssh import parallel
from modelyard.backends.ssh.node import SILENCE
from modelyard.core.errors import CancelledError, InputError
from modelyard.core.reporting import SILENT, Reporter
from tests.homes import PATIENCE


def endless_download(reporter):
    for done in range(100 * PATIENCE):
        reporter.progress("Sending", done, None)
        time.sleep(0.01)
    pytest.exit("nothing interrupted the download")


def test_a_failure_on_one_node_interrupts_the_others():
    def refuse(_reporter):
        raise InputError("No space.")

    with pytest.raises(InputError, match="No space"):
        parallel.run_together([endless_download, refuse], SILENT)


def test_progress_is_that_of_an_unfinished_node_and_cancelling_interrupts_it():
    class Cancelling(Reporter):
        def progress(self, activity, done, total, **figures):
            raise CancelledError(activity)

    with pytest.raises(CancelledError, match="Sending"):
        parallel.run_together([lambda _: None, endless_download], Cancelling())


def test_a_node_that_never_pauses_does_not_starve_the_others(monkeypatch):
    monkeypatch.setattr(parallel, "_TURN_SECONDS", -1)
    talkative = (("line", number) for number in range(100))
    quiet = (message for message in (SILENCE, ("result", None)))
    assert (1, ("result", None)) in itertools.islice(parallel.interleave([talkative, quiet]), 4)
