"""A real fine-tune that turns support messages into JSON, for the benchmarks of serving. Its data is model-written."""

import json
import random
import tempfile
from pathlib import Path

from modelyard.chat.messages import Message
from modelyard.core.worker_protocol import Job
from modelyard.datasets.rows import HELD_OUT_FILE, TRAIN_FILE

_KEPT = Path(__file__).parents[1] / "build" / "extraction-adapter"
_PRODUCTS = ("kettle", "desk lamp", "office chair", "rain jacket", "coffee grinder", "garden hose")
_TROUBLES = {
    ("billing", "refund"): ("I was charged twice for", "the invoice is wrong for"),
    ("shipping", "track the parcel"): ("I am still waiting for", "the courier lost"),
    ("damage", "send a replacement"): ("there is a crack in", "a part is missing from"),
}


def ticket(rng: random.Random) -> list[Message]:
    """A message and its right reply."""
    (category, action), phrases = rng.choice(list(_TROUBLES.items()))
    order, product, urgent = rng.randrange(1000, 10_000), rng.choice(_PRODUCTS), rng.random() < 0.5
    text = f"{'Urgent! ' * urgent}Hello, {rng.choice(phrases)} my {product}, order {order}."
    fields = {
        "category": category,
        "product": product,
        "order_id": order,
        "urgent": urgent,
        "next_step": action,
    }
    return [{"role": "user", "content": text}, {"role": "assistant", "content": json.dumps(fields)}]


def trained_adapter(model: Path) -> Path:
    """It takes a minute or two, and so is kept."""
    if not _KEPT.exists():
        from modelyard.training.config import TrainingConfig, TrainTask
        from modelyard.training.run import run

        _KEPT.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_KEPT.parent) as name:
            folder, rng = Path(name), random.Random(0)
            (output := folder / "output").mkdir()
            (folder / TRAIN_FILE).write_text(
                "".join(json.dumps({"messages": ticket(rng)}) + "\n" for _ in range(160))
            )
            (folder / HELD_OUT_FILE).touch()
            task = TrainTask(
                training=TrainingConfig(epochs=1, learning_rate=1e-3), base_model_name=model.name
            )
            run(task, Job({"base_model": model, "dataset": folder}, output, folder))
            output.rename(_KEPT)
    return _KEPT
