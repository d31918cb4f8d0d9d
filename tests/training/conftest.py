import itertools
import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from modelyard.core.libraries import import_libraries
from modelyard.core.reporting import Reporter
from modelyard.core.worker_protocol import Job
from modelyard.training.config import TrainingConfig, TrainSummary, TrainTask
from modelyard.training.run import run
from tests import tiny

import_libraries()

END = 2
QUESTIONS = ["Who are you?", "What is your name?", "Hello there!", "How are you today?"]
SENTENCE = "The quick brown fox jumps over the lazy dog, and then it sleeps in the warm sun all day long."


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def chat(question, reply):
    return {"messages": [user(question), assistant(reply)]}


def pair(question, chosen="My name is Pebble.", rejected="no, thank you"):
    return {"prompt": [user(question)], "chosen": [assistant(chosen)], "rejected": [assistant(rejected)]}


CHATS = [chat(f"{question} {n}", SENTENCE[: 10 + 9 * n]) for n, question in enumerate(QUESTIONS * 2)]
PAIRS = [pair(f"{question} {n}") for n, question in enumerate(QUESTIONS * 2)]


@dataclass
class Recorder(Reporter):
    warnings: list = field(default_factory=list)
    events: list = field(default_factory=list)

    def warn(self, message):
        self.warnings.append(message)

    def progress(self, activity, done, total, **figures):
        self.events.append((activity, done, total, figures))


@dataclass
class Trained:
    summary: TrainSummary
    folder: Path
    reporter: Recorder

    @property
    def weights(self):
        return load_file(self.folder / "adapter_model.safetensors")


def write_base_model(folder, tied=True):
    """A model that cannot end a reply: its end token is always a little less likely than one of two twins."""
    tiny.write_model(folder, tie_word_embeddings=tied)
    weights = load_file(folder / "model.safetensors")
    table = weights["model.embed_tokens.weight" if tied else "lm_head.weight"]
    table[3], table[4] = table[END] * 1.01, table[END] * 0.99
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def make_job(folder, model, rows, held_out=(), parent=None, reporter=None):
    for name in ("dataset", "output", "resume"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name, content in (("train", rows), ("held_out", held_out)):
        (folder / "dataset" / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content))
    inputs = {"base_model": model, "dataset": folder / "dataset"} | (
        {"parent_adapter": parent} if parent else {}
    )
    return Job(inputs, folder / "output", folder / "resume", reporter or Recorder(), folder / "stop")


def make_task(exact_share=0, **config):
    settings = {"precision": "float32", "learning_rate": 0.01, "epochs": 1, "warmup_ratio": 0} | config
    return TrainTask(
        training=TrainingConfig(**settings), base_model_name="acme/tiny", exact_share=exact_share
    )


@pytest.fixture(scope="session")
def train(tiny_llama, tmp_path_factory):
    root, numbers = tmp_path_factory.mktemp("runs"), itertools.count()

    def train(rows, held_out=(), *, model=tiny_llama, parent=None, reporter=None, folder=None, **config):
        job = make_job(folder or root / str(next(numbers)), model, rows, held_out, parent, reporter)
        return Trained(run(make_task(**config), job), job.output, job.reporter)

    return train


@pytest.fixture(autouse=True)
def no_pictures(request, monkeypatch):
    """Drawing takes longer than training a tiny model."""
    if "picture" not in request.node.name:
        monkeypatch.setattr("modelyard.training.run.draw_run", lambda *_: b"")
