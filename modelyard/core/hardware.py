"""The cores, memory and GPUs that this process may use. In a container that is less than the machine has."""

import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from modelyard.core.errors import InputError
from modelyard.core.libraries import quick_imports

CPUS_VARIABLE = "MODELYARD_CPUS"

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
GPUS_VARIABLE = "MODELYARD_GPUS"
"""How many GPUs the profile asked for. A pod may have them without having `nvidia-smi`."""
SHARE_VARIABLE = "MODELYARD_GPU_BYTES"
"""The memory that was claimed for this process on each of its GPUs."""
_QUERY = "index,uuid,name,memory.total,memory.used,compute_cap,driver_version"
_OLDEST_DRIVER = 580  # for CUDA 13, which torch's default wheel uses


def usable_cpus(root: Path = Path("/")) -> int:
    """Count the physical cores, limited by affinity and cgroup quota. More threads than this only waste time."""
    if os.environ.get(CPUS_VARIABLE, "").isdigit():
        return max(1, int(os.environ[CPUS_VARIABLE]))
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _cgroups(root, "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            limits.append(int(quota[0]) // int(quota[1]))
    return max(1, min(limits))


def sharing_cores() -> dict[str, str]:
    """Environment variables that make OpenMP's threads give up their core quickly when they wait for each other.

    By default they spin for milliseconds. On a shared machine, the thread that they wait for is often kept off
    its core by another process that is spinning too.
    """
    return {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "3000")}


def usable_memory(root: Path = Path("/")) -> int:
    """Bytes of main memory, limited by the cgroup."""
    limits = [int(psutil.virtual_memory().total)]
    for group in _cgroups(root, "memory"):
        limit = _words(group / "memory.max", group / "memory.limit_in_bytes")
        limits.extend(int(word) for word in limit if word.isdigit())
    return min(limits)


def has_avx512(root: Path = Path("/")) -> bool:
    """Whether the processor has AVX-512 with VNNI, the part that multiplies quantized weights."""
    return "avx512_vnni" in _words(root / "proc/cpuinfo")


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in v1 and v2. The tightest limit among them applies."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _words(*files: Path) -> list[str]:
    return [word for file in files if os.access(file, os.R_OK) for word in file.read_text().split()]


# GPUs


@dataclass(frozen=True)
class Gpu:
    index: str
    """What CUDA_VISIBLE_DEVICES calls it."""
    uuid: str
    name: str = "MIG slice"
    total_bytes: int = 0
    """0 for a MIG slice, whose size `nvidia-smi` does not list."""
    used_bytes: int = 0
    capability: int = 0
    """Such as 90, for compute capability 9.0."""
    driver: int = 0


def visible_gpus() -> list[Gpu]:
    """The GPUs that `nvidia-smi` lists and CUDA_VISIBLE_DEVICES allows."""
    command = ["nvidia-smi", f"--query-gpu={_QUERY}", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    installed = [_parse_gpu(line) for line in answer.splitlines() if line.count(", ") == _QUERY.count(",")]
    if VISIBLE_VARIABLE not in os.environ:
        return installed
    names = [name for word in os.environ[VISIBLE_VARIABLE].split(",") if (name := word.strip())]
    whole = [gpu for gpu in installed if gpu.index in names or gpu.uuid.startswith(tuple(names))]
    return whole + [Gpu(name, name.replace("/", "-")) for name in names if name.startswith("MIG-")]


def expected_gpus() -> str | None:
    """Say why this process should have a GPU, for an error message. None if it should have none."""
    if gpus := visible_gpus():
        return f"nvidia-smi lists {len(gpus)} x {gpus[0].name}"
    if count := os.environ.get(GPUS_VARIABLE):
        return f"the profile has `gpus: {count}`"
    return None


def claimed_bytes() -> int | None:
    """This process's share of each of its GPUs. None if it has them to itself, or has none."""
    return int(os.environ.get(SHARE_VARIABLE) or 0) or None


def torch_device() -> Literal["cpu", "cuda", "mps"]:
    """The best device that torch sees. Raises rather than fall back to the CPU when a GPU is expected."""
    with quick_imports():
        import torch

    if torch.cuda.is_available():
        return "cuda"
    if expected := expected_gpus():
        raise InputError(
            f"torch sees no GPU, although {expected}. {_why_no_gpu(bool(torch.version.cuda or torch.version.hip))} "
            "To use the CPU instead, set `gpus: 0` in the profile."
        )
    return "mps" if torch.backends.mps.is_available() else "cpu"


def avoid_cudnn_attention() -> None:
    """Use the flash attention kernel. On Hopper and later GPUs torch prefers cuDNN's, which builds a new plan for
    every new sequence length.
    """
    import torch

    torch.backends.cuda.enable_cudnn_sdp(False)


def _why_no_gpu(built_for_cuda: bool) -> str:
    if not built_for_cuda:
        return "This torch is built for the CPU: install a CUDA build, or use the image of deploy/Dockerfile.cuda."
    if old := [gpu.driver for gpu in visible_gpus() if 0 < gpu.driver < _OLDEST_DRIVER]:
        return (
            f"The driver is {old[0]}, and CUDA 13 needs {_OLDEST_DRIVER} or newer: upgrade it, or install a torch "
            "that is built for CUDA 12."
        )
    return (
        f"Check that the driver is {_OLDEST_DRIVER} or newer, and that LD_LIBRARY_PATH has the folder of its "
        "libcuda.so, which on GKE is /usr/local/nvidia/lib64."
    )


def _parse_gpu(line: str) -> Gpu:
    index, uuid, name, total, used, capability, driver = line.split(", ")
    return Gpu(
        index,
        uuid,
        name,
        _number(total) << 20 or usable_memory(),  # a chip that shares main memory lists "[N/A]"
        _number(used) << 20,
        _number(capability.replace(".", "")),
        _number(driver.partition(".")[0]),
    )


def _number(word: str) -> int:
    return int(word) if word.isdigit() else 0
