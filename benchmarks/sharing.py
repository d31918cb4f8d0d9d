"""Ten fine-tunes of SmolLM2-135M-Instruct on one engine, beside ten merged ones on an engine each.

python -m benchmarks.sharing [--rounds 5]

Memory is the proportional set size of all their processes, after each model has answered. It needs Linux.
The ten are copies of one adapter, which cost what ten different ones do.
"""

import argparse
import random
import shutil
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx
import psutil

from benchmarks.extraction import trained_adapter
from benchmarks.serving import MODEL, download, endpoint, extraction, over_http, race
from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.conversion import UnmergedConverter, convert
from modelyard.core.reporting import SILENT
from modelyard.core.schema import Trust
from modelyard.serving.config import Bundle

COUNT = 10
ONE_CLIENT = ("1 reply", "open chat", "4 extractions")


def memory_of_children() -> int:
    return sum(each.memory_full_info().pss for each in psutil.Process().children(recursive=True))


def disk_of(folder: Path, pattern: str) -> int:
    return sum(file.stat().st_size for file in folder.glob(f"{pattern}/*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, model = parser.parse_args().rounds, download(MODEL)
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder, adapter = Path(scratch), trained_adapter(model)
        convert(model, folder / "merged-0", "q8", adapter)
        convert(model, base := folder / "shared-base", "q8")
        (member := folder / "shared-0").mkdir()
        UnmergedConverter(base, "", model, adapter, folder, "auto", None, Trust(), SILENT).write("q8", member)
        for kind in ("merged", "shared"):
            for number in range(1, COUNT):
                shutil.copytree(folder / f"{kind}-0", folder / f"{kind}-{number}")
        encoder, memory = ChatEncoder.load(member), {}

        # With `slots` set, each has the cache of 1,024 tokens a slot that the first release gave it.
        for name, fields in {"merged, 16 slots": {"slots": 16}, "merged": {}}.items():
            with ExitStack() as ten:
                for number in range(COUNT):
                    client = ten.enter_context(
                        endpoint(folder, f"{len(memory)}-{number}", checkpoint=f"merged-{number}", **fields)
                    )
                    over_http(client, extraction(encoder))
                memory[name] = memory_of_children()
        members = [Bundle(model=f"m{number}", checkpoint=f"shared-{number}") for number in range(COUNT)]
        host = stack.enter_context(endpoint(folder, "shared", checkpoint=base.name, members=members))
        for each in members:
            client = httpx.Client(base_url=host.base_url.join(each.path), timeout=300, trust_env=False)
            over_http(stack.enter_context(client), extraction(encoder))
        memory["shared"] = memory_of_children()

        for name, size in memory.items():
            print(
                f"{name:20}{size / 1e6:8,.0f} MB of memory{disk_of(folder, name[:6] + '-*') / 1e6:8,.0f} MB of disk"
            )
        alone = stack.enter_context(endpoint(folder, "alone", checkpoint="merged-0"))
        race(
            {"endpoint": partial(over_http, alone), "shared": partial(over_http, client)},
            encoder,
            rounds,
            ONE_CLIENT,
        )


if __name__ == "__main__":
    main()
