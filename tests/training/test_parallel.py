import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from modelyard.core.errors import TransientError
from tests.homes import arguments_of
from tests.training.conftest import CHATS, Recorder


def ranks_of(process):
    return [child for child in process.children() if "modelyard.training.ranks" in arguments_of(child)]


class RankKiller(Recorder):
    def progress(self, activity, done, total, **figures):
        if (activity, done) == ("training", 3):
            self.ranks = ranks_of(psutil.Process())
            sockets = (each for one in (psutil.Process(), *self.ranks) for each in one.net_connections())
            self.listening = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
            self.ranks[1].kill()


@pytest.mark.slow
def test_two_shards_train_as_one_process_would_even_if_one_is_killed(train, tmp_path):
    options = {"epochs": 10, "learning_rate": 0.001, "gradient_accumulation": 2}
    parallel = {"processes": 2, "shard": True, "batch_size": 1, "folder": tmp_path, **options}
    killer = RankKiller()
    with pytest.raises(TransientError, match="raining process"):
        train(CHATS, CHATS[:3], reporter=killer, checkpoint_seconds=0, **parallel)
    assert len(killer.listening) >= 3  # the store, and each rank
    assert {address.ip for address in killer.listening} == {"127.0.0.1"}
    assert [rank.is_running() for rank in killer.ranks] == [False, False]

    two, one = train(CHATS, CHATS[:3], **parallel), train(CHATS, CHATS[:3], batch_size=2, **options)
    assert (two.summary.processes, two.summary.rows_per_step, two.summary.steps) == (2, 4, 20)
    assert two.summary.weight_bytes < one.summary.weight_bytes
    assert two.summary.resumed_from_step >= 2
    assert dict(two.summary.losses) == pytest.approx(dict(one.summary.losses), rel=1e-4)
    torch.testing.assert_close(two.weights, one.weights, atol=1e-4, rtol=0)
    assert ("training", 20, 20) in [event[:3] for event in two.reporter.events]


WORKER = """
import sys
from pathlib import Path
from modelyard.core.reporting import Reporter
from modelyard.training.run import run
from tests.training.conftest import PAIRS, make_job, make_task

class Printer(Reporter):
    def progress(self, activity, done, total, **figures):
        if (activity, done) == ("training", 3):
            print("training", flush=True)

job = make_job(Path(sys.argv[1]), Path(sys.argv[2]), PAIRS, PAIRS[:3], reporter=Printer())
run(make_task(method="dpo", processes=2, batch_size=1, gradient_accumulation=2, max_steps=5000), job)
"""


@pytest.mark.slow
def test_the_processes_end_when_the_worker_is_killed(tiny_llama, tmp_path):
    command = [sys.executable, "-c", WORKER, tmp_path, tiny_llama]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]
    ) as worker:
        try:
            assert "training\n" in worker.stdout
            ranks = ranks_of(psutil.Process(worker.pid))
        finally:
            worker.kill()
        _, alive = psutil.wait_procs(ranks, timeout=120)
    alive = [rank for rank in alive if rank.status() != psutil.STATUS_ZOMBIE]
    for rank in alive:
        rank.kill()
    assert (len(ranks), alive) == (2, [])
