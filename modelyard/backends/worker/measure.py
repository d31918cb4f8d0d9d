"""The task behind `modelyard doctor`: what this machine is, and how fast it multiplies matrices."""

import platform
import shutil
import time

from modelyard.core.hardware import torch_device, usable_cpus, usable_memory
from modelyard.core.schema import Section
from modelyard.core.worker_protocol import Job

_SECONDS = 0.5


class Measurement(Section):
    python: str
    torch: str
    device: str
    gpus: int
    cpus: int
    memory_bytes: int
    scratch_bytes: int
    teraflops: float


def run(job: Job) -> Measurement:
    import torch

    device = torch_device()
    on_cuda = device == "cuda"
    size = 4096 if on_cuda else 1024
    matrix = torch.randn(size, size, device=device, dtype=torch.float16 if on_cuda else torch.float32)
    (matrix @ matrix)[0, 0].item()
    rounds, began = 0, time.perf_counter()
    while time.perf_counter() - began < _SECONDS:
        (matrix @ matrix)[0, 0].item()  # reading a value waits for the device
        rounds += 1
    return Measurement(
        python=platform.python_version(),
        torch=str(torch.__version__),
        device=torch.cuda.get_device_name() if on_cuda else device,
        gpus=torch.cuda.device_count(),
        cpus=usable_cpus(),
        memory_bytes=usable_memory(),
        scratch_bytes=shutil.disk_usage(job.output).free,
        teraflops=2 * size**3 * rounds / (time.perf_counter() - began) / 1e12,
    )
