"""Trains in several processes, on one machine or more. torchrun starts and watches them.

The worker runs torchrun's agent in a thread. Each rank is this module, run as a program: it connects to the worker's
private socket, gets the run from it and sends its reports back, and ends as soon as that connection closes.
"""

import logging
import os
import shutil
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing.connection import Client, Connection, wait
from typing import Any, NoReturn, Self
from unittest.mock import patch

import psutil

from modelyard.core.errors import InputError, ModelyardError, TransientError
from modelyard.core.libraries import import_libraries
from modelyard.core.processes import python_module
from modelyard.core.redaction import describe, redact
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.supervisor import end_after, private_socket
from modelyard.core.worker_protocol import NODE_ADDRESS_VARIABLE, NODE_RANK_VARIABLE, RENDEZVOUS_VARIABLE, Job
from modelyard.training.config import TrainSummary
from modelyard.training.plan import TrainingPlan
from modelyard.training.preparation import PreparedRun

# One machine may still be downloading the model long after another is ready.
_PATIENCE = timedelta(hours=1)
_EXIT_SECONDS = 10


@dataclass(frozen=True)
class Node:
    """This machine's place among those that train together. The defaults are for a machine on its own."""

    rank: int = 0
    address: str = "127.0.0.1"
    """The only address that this machine listens on."""
    first_host: str = "127.0.0.1"
    first_port: int = 0

    @classmethod
    def among(cls, nodes: int) -> Self:
        """Read the place that the back end gave this worker."""
        if nodes == 1:
            return cls()
        try:
            host, _, port = os.environ[RENDEZVOUS_VARIABLE].rpartition(":")
            rank, address = int(os.environ[NODE_RANK_VARIABLE]), os.environ[NODE_ADDRESS_VARIABLE]
        except KeyError:
            raise InputError(
                f"training.nodes is {nodes}, but this compute profile has one machine. "
                "Choose an SSH profile with several hosts, or a Kubernetes one."
            ) from None
        return cls(rank, address, host.strip("[]"), int(port))

    def interface(self) -> tuple[str, socket.AddressFamily, str]:
        """The network interface that has this node's address, and that address's family and number.

        Gloo and NCCL can only be told an interface, and they listen on its first address.
        """
        with suppress(socket.gaierror):
            numbers = {found[4][0] for found in socket.getaddrinfo(self.address, None)}
            for name, addresses in psutil.net_if_addrs().items():
                first = next(
                    (one for one in addresses if one.family in (socket.AF_INET, socket.AF_INET6)), None
                )
                if first and first.address in numbers:
                    return name, first.family, first.address
        raise InputError(
            f"Training cannot listen on {self.address}, since no network interface of that machine has it as its "
            "first address. Give the compute profile one that `ip address` lists first for an interface."
        )


# The worker's side.


def fit_on_ranks(prepared: PreparedRun, job: Job, node: Node) -> TrainSummary:
    """Train in a process for each device. All of them end if one fails, or if this process dies."""
    plan, path = prepared.plan, private_socket()
    ranks: list[Connection] = []
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, path.parent, ignore_errors=True)
        torchrun = stack.enter_context(_torchrun(plan, node, python_module(__name__, path)))
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(path))
        listener.listen(plan.processes)
        torchrun.start()
        while len(ranks) < plan.processes // plan.nodes:
            if wait([listener], timeout=0.1):
                ranks.append(stack.enter_context(Connection(listener.accept()[0].detach())))
                with suppress(OSError):  # a rank that has died is found by its silence
                    ranks[-1].send((prepared, replace(job, inputs=dict(job.inputs), reporter=SILENT), node))
            elif not torchrun.is_alive():
                raise TransientError(f"The training processes could not start: {torchrun.failure}")
        shutil.rmtree(path.parent)  # nothing would remove it if this process were killed
        summary = _relay(ranks, job.reporter)
        # The first machine holds the store, which the others use until torchrun has seen all ranks end.
        torchrun.join(_PATIENCE.total_seconds())
        return summary


class _Torchrun(threading.Thread):
    def __init__(self, arguments: list[str]) -> None:
        super().__init__(daemon=True)
        self._arguments, self.failure = arguments, ""

    def run(self) -> None:
        from torch.distributed import run as torchrun

        # It warns that a thread cannot pass signals on to the ranks, which end with their connection instead.
        logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
        try:
            torchrun.run(torchrun.parse_args(self._arguments))
        except Exception as error:
            self.failure = describe(error)


@contextmanager
def _torchrun(plan: TrainingPlan, node: Node, command: list[str]) -> Iterator[_Torchrun]:
    """Prepare torchrun's agent for this machine. On leaving, wait until it has seen its ranks end."""
    from torch import distributed

    _, family, address = node.interface()
    host, port, store = node.first_host, node.first_port, None
    if node.rank == 0:
        # torchrun's own store would listen on every address. It shares this one instead, which has the same port.
        try:
            listener = socket.create_server((address, port), family=family)
        except OSError as error:
            raise TransientError(f"Training cannot listen on {address}:{port}: {error.strerror}.") from None
        host, port = listener.getsockname()[:2]
        store = distributed.TCPStore(  # type: ignore[attr-defined]
            host,
            port,
            None,
            True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.detach(),
        )
    options = {
        "nnodes": plan.nodes,
        "node-rank": node.rank,
        "nproc-per-node": plan.processes // plan.nodes,
        "rdzv-endpoint": f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        "rdzv-conf": f"timeout={_PATIENCE.total_seconds():.0f}",
        "log-dir": os.devnull,
    }
    agent = _Torchrun([*(f"--{name}={value}" for name, value in options.items()), "--no-python", *command])
    try:
        # Each rank sets its own number of threads. Without this variable, torchrun prints a warning about it.
        with patch.dict(os.environ, OMP_NUM_THREADS="1"):
            yield agent
    finally:
        if agent.is_alive():
            agent.join(_EXIT_SECONDS)
        del store


def _relay(ranks: list[Connection], reporter: Reporter) -> TrainSummary:
    """Pass the ranks' reports on until all are done, and return the first one's summary."""
    running, summaries = list(ranks), {}
    while running:
        ready: list[Any] = wait(running)
        try:
            # Read every ready rank first, so that a killed one is reported instead of the errors it causes in others.
            messages = [(rank, *rank.recv()) for rank in ready]
        except (EOFError, ConnectionError):
            raise TransientError("A training process was killed, perhaps for lack of memory.") from None
        for rank, kind, arguments, figures in messages:
            if kind == "failed":
                raise arguments[0]
            if kind == "done":
                running.remove(rank)
                summaries[arguments[0]] = arguments[1]
            else:
                getattr(reporter, kind)(*arguments, **figures)
    return TrainSummary.model_validate(summaries[min(summaries)])


# A rank's side.


class _WorkerReporter(Reporter):
    """Sends a rank's reports to the worker."""

    def __init__(self, worker: Connection) -> None:
        self._worker = worker

    def info(self, message: str) -> None:
        self._worker.send(("info", (message,), {}))

    def warn(self, message: str) -> None:
        self._worker.send(("warn", (message,), {}))

    def progress(self, activity: str, done: int, total: int | None, **figures: float) -> None:
        self._worker.send(("progress", (activity, done, total), figures))


def _fit(prepared: PreparedRun, job: Job, node: Node) -> TrainSummary:
    interface, family, _ = node.interface()
    os.environ.update(
        GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=f"={interface}", NCCL_SOCKET_FAMILY=family.name
    )
    import_libraries()
    import torch
    from torch import distributed

    from modelyard.training.fitting import fit

    if on_cuda := prepared.plan.device.kind == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if on_cuda else "gloo", timeout=_PATIENCE)
    plans: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(plans, prepared.plan)
    return fit(replace(prepared, plan=common_plan(plans)), job)


def common_plan(plans: list[TrainingPlan]) -> TrainingPlan:
    """Each machine plans for its own hardware. They all follow the plan of the one with the least memory."""
    if len(kinds := sorted({f"{plan.processes // plan.nodes} in {plan.precision}" for plan in plans})) > 1:
        raise InputError(
            f"The machines would train with unlike processes: {' and '.join(kinds)}. "
            "Set training.processes and training.precision to what all of them have."
        )
    return min(plans, key=lambda plan: plan.device.memory)


def _run_rank(worker: Connection) -> NoReturn:
    rank = int(os.environ["RANK"])
    prepared, job, node = worker.recv()
    end_after(lambda: worker.poll(None))  # the worker sends nothing more, so this returns when it closes
    try:
        summary = _fit(prepared, replace(job, reporter=SILENT if rank else _WorkerReporter(worker)), node)
        worker.send(("done", (rank, summary.model_dump()), {}))
        os._exit(0)  # unloading torch takes a second
    except ModelyardError as error:
        failure = error
    except Exception as error:
        print(redact(traceback.format_exc()), file=sys.stderr, flush=True)
        failure = TransientError(f"Training process {rank} failed: {describe(error)}")
    worker.send(("failed", (failure,), {}))
    # Ending now would break the other ranks' connections, and their errors might reach the worker before this one.
    while True:
        threading.Event().wait()


if __name__ == "__main__":
    _run_rank(Client(sys.argv[1], "AF_UNIX"))
