from dataclasses import replace

import psutil
import pytest

from modelyard.backends.local.compute import LocalCompute
from modelyard.backends.local.deployer import LocalDeployer
from modelyard.backends.local.gpus import Need, claim_gpus
from modelyard.backends.profiles import LocalComputeProfile
from modelyard.checkpoints.config import CHECKPOINT_FILE, Checkpoint, Programs
from modelyard.core.errors import CancelledError, InputError, TransientError
from modelyard.core.processes import Process
from modelyard.core.reporting import SILENT, Reporter
from modelyard.training.plan import find_device
from tests.backends.compute_contract import PIPES, broken_work
from tests.backends.contexts import make_context, publish_copy
from tests.backends.deployer_contract import LABEL, deployment_of
from tests.backends.local.stand_ins import with_gpus, write_program
from tests.homes import wait_until


class Impatient(Reporter):
    def progress(self, activity, done, total, **figures):
        raise CancelledError(activity)


def refuse_to_wait():
    raise CancelledError("it would wait")


@pytest.fixture(autouse=True)
def three_gpus(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in with_gpus(tmp_path, 9000, 0, 0).items():
        monkeypatch.setenv(name, value)


def worker(gpus, gigabytes=10):
    return Need("Training", gpus, gigabytes * 10**9, gigabytes * 10**9, is_worker=True)


def endpoint(name, gigabytes, stays=True):
    return Need(name, 1, gigabytes * 10**9, gigabytes * 10**9, stays=stays)


def visible(claim):
    return claim.environment.get("CUDA_VISIBLE_DEVICES")


def test_the_emptiest_go_first_and_a_waiter_holds_none():
    with claim_gpus(worker(2), refuse_to_wait) as first:
        with pytest.raises(CancelledError), claim_gpus(worker(2), refuse_to_wait):
            pass
        with claim_gpus(worker(1), refuse_to_wait) as second:
            assert (visible(first), visible(second)) == ("1,2", "0")


@pytest.mark.parametrize(
    ("allowed", "given"), [("2,0", "2,0"), ("GPU-1a", "1"), ("MIG-7", "MIG-7"), ("", None), ("-1", None)]
)
def test_only_the_visible_ones_are_given_out(monkeypatch, allowed, given):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
    with claim_gpus(worker(8), refuse_to_wait) as claim:
        assert visible(claim) == given


def test_a_machine_whose_driver_is_broken_has_none(tmp_path):
    write_program(tmp_path / "bin" / "nvidia-smi", "echo 'has failed'; exit 9")
    with claim_gpus(worker(1), refuse_to_wait) as claim:
        assert visible(claim) is None


def test_endpoints_share_a_card_by_memory_and_one_that_can_never_fit_is_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with (
        claim_gpus(endpoint("a-v1", 30), refuse_to_wait),
        claim_gpus(endpoint("b-v1", 30), refuse_to_wait) as claim,
    ):
        assert (visible(claim), claim.environment["MODELYARD_GPU_BYTES"]) == ("1", str(30 * 10**9))
        with (
            pytest.raises(InputError, match="left beside a-v1, b-v1"),
            claim_gpus(endpoint("c-v1", 30), refuse_to_wait),
        ):
            pass
        with claim_gpus(endpoint("copy", 15, stays=False), refuse_to_wait), pytest.raises(CancelledError):
            claim_gpus(endpoint("c-v1", 15), refuse_to_wait).__enter__()


def test_workers_of_two_homes_get_different_ones_until_they_end(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "modelyard.backends.local.compute.worker_need", lambda _request, _inputs, gpus: worker(gpus)
    )
    monkeypatch.setattr("modelyard.backends.local.compute.python_module", lambda *_: ["sleep", "600"])
    one, other = (LocalCompute(LocalComputeProfile(), make_context(tmp_path / name)) for name in "ab")
    wide, narrow, late = replace(broken_work(), gpus=2), broken_work(), broken_work()

    def given(compute, work):
        pid = Process.read(compute.output(work.key).with_name("process.json")).pid
        return wait_until(psutil.Process(pid).environ)["CUDA_VISIBLE_DEVICES"]

    try:
        one.start(wide, PIPES)
        other.start(narrow, PIPES)
        assert (given(one, wide), given(other, narrow)) == ("1,2", "0")
        with pytest.raises(CancelledError, match="waiting for a free GPU"):
            other.start(late, PIPES, Impatient())
        one.cancel(wide.key)
        other.start(late, PIPES, Impatient())
        assert given(other, late) == "1"
    finally:
        for compute in (one, other):
            for key in compute.all_keys():
                compute.discard(key)


def test_an_endpoint_waits_for_gpu_memory_only_until_it_is_late(home_path):
    context = make_context(home_path)
    folder, deployer = context.home.folder("checkpoint"), LocalDeployer(context)
    Checkpoint(
        engine="transformers",
        weights=".",
        architecture="llama",
        profile="none",
        context_length=8,
        size_bytes=10**10,
    ).write(folder / CHECKPOINT_FILE)
    with (
        claim_gpus(worker(3, 74), refuse_to_wait),
        pytest.raises(TransientError, match="Too little GPU memory"),
    ):
        deployer.start(LABEL, deployment_of(LABEL, publish_copy(context, folder)), 1e-9, SILENT)
    assert deployer.labels() == []


def test_a_card_that_llama_cpp_cannot_use_is_named_with_the_fix(home_path, tmp_path):
    deployer = LocalDeployer(make_context(home_path))
    [warning] = deployer.review(Programs())
    assert "serves on the CPU, although nvidia-smi lists 3 x NVIDIA H100" in warning
    assert "serving.llama_server" in warning
    write_program(tmp_path / "llama-server", "echo '  CUDA0: NVIDIA H100 (81079 MiB, 80551 MiB free)'")
    assert deployer.review(Programs(llama_server=str(tmp_path / "llama-server"))) == []


def test_a_card_that_torch_does_not_see_is_refused_unless_the_cpu_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    with pytest.raises(InputError, match="/usr/local/nvidia/lib64"):
        find_device()
    with_gpus(tmp_path, 0, driver="535.1")
    with pytest.raises(InputError, match="The driver is 535, and CUDA 13 needs 580"):
        find_device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert find_device().kind == "cpu"
