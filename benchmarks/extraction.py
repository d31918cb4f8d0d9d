"""A fine-tune for the benchmarks of serving, which turns support messages, and spoken commands, into JSON.

Its data is model-written. The commands and their replies are about as long as those of SNIPS.
"""

import json
import random
import re
import tempfile
from pathlib import Path

from modelyard.chat.constraints import Constraints, Observations
from modelyard.chat.messages import Message
from modelyard.core.worker_protocol import Job
from modelyard.datasets.rows import HELD_OUT_FILE, TRAIN_FILE

_KEPT = Path(__file__).parents[1] / "build" / "json-adapter"
_PRODUCTS = ("kettle", "desk lamp", "office chair", "rain jacket", "coffee grinder", "garden hose")
_TROUBLES = {
    ("billing", "refund"): ("I was charged twice for", "the invoice is wrong for"),
    ("shipping", "track the parcel"): ("I am still waiting for", "the courier lost"),
    ("damage", "send a replacement"): ("there is a crack in", "a part is missing from"),
}
_COMMANDS = {
    "SetAlarm": (
        "Wake me at {time_of_day} on {weekday}",
        "I need an alarm on {weekday} to ring {contact_name} at {time_of_day}",
    ),
    "OrderFood": (
        "Get me {quantity} portions of {dish} from {shop_name}",
        "Have {shop_name} send {dish} to {street}",
    ),
    "SendMessage": ("Tell {contact_name} that I am at {shop_name}", "Text {contact_name} about {weekday}"),
    "FindRoute": (
        "How do I get to {street} by {vehicle} on {weekday}",
        "Show the way from {shop_name} to {street}",
    ),
}
_SLOTS = {
    "time_of_day": ("half past six", "7:15", "a quarter to nine", "noon"),
    "weekday": ("Monday", "next Thursday", "Saturday morning"),
    "contact_name": ("my sister", "the landlord", "our team lead", "the dentist"),
    "quantity": ("two", "3", "five"),
    "dish": ("mushroom risotto", "lentil soup", "fried dumplings"),
    "shop_name": ("The Copper Ladle", "Harbour Noodle Bar", "Juniper Bakery"),
    "street": ("14 Alder Lane", "Old Mill Road", "North Quay"),
    "vehicle": ("tram", "bicycle", "night bus"),
}


def command(rng: random.Random) -> list[Message]:
    """A spoken command, and its intent and slots."""
    intent, forms = rng.choice(list(_COMMANDS.items()))
    form = rng.choice(forms)
    slots = {name: rng.choice(_SLOTS[name]) for name in re.findall(r"{(\w+)}", form)}
    return exchange(form.format(**slots), intent, slots)


def exchange(text: str, intent: str, slots: dict[str, str]) -> list[Message]:
    reply = json.dumps({"intent": intent, "slots": slots}, ensure_ascii=False)
    return [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]


def constraints_of(chats: list[list[Message]]) -> Constraints:
    """All that the chats support, so that the endpoint does the work of checking and correcting its replies."""
    observations = Observations()
    for question, answer in chats:
        observations.add([question], answer, [])
    return list(observations.proposals())[-1][1]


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
    """It takes a few minutes, and so is kept."""
    if not _KEPT.exists():
        from modelyard.training.config import TrainingConfig, TrainTask
        from modelyard.training.run import run

        _KEPT.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_KEPT.parent) as name:
            folder, rng = Path(name), random.Random(0)
            (output := folder / "output").mkdir()
            (folder / TRAIN_FILE).write_text(
                "".join(json.dumps({"messages": row(rng)}) + "\n" for row in (ticket, command) * 160)
            )
            (folder / HELD_OUT_FILE).touch()
            task = TrainTask(
                training=TrainingConfig(epochs=1, learning_rate=1e-3), base_model_name=model.name
            )
            run(task, Job({"base_model": model, "dataset": folder}, output, folder))
            output.rename(_KEPT)
    return _KEPT
