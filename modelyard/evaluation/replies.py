"""Collects a model's replies to a prompt set, for a score or for a file of predictions.

Each finished answer is saved at once, so a run that was stopped continues where it left off.
"""

import csv
import hashlib
import json
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from modelyard.chat.messages import Message
from modelyard.chat.pictures import data_url
from modelyard.core.errors import InputError
from modelyard.core.formats import Stored
from modelyard.core.redaction import not_a_formula
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.schema import Section
from modelyard.datasets.pictures import PictureLoader
from modelyard.evaluation.agreement import as_text
from modelyard.evaluation.config import EvaluationConfig
from modelyard.evaluation.prompts import Prompt, read_prompts
from modelyard.evaluation.workers import run_each
from modelyard.serving.client import Model, RefusedError, Reply

_REPLIES_FILE = "replies.json"
_ATTEMPTS = 4
_REASONING_TOKENS = 2048
_PREDICT_CONCURRENCY = 4

Confidence = Callable[[Reply, dict[str, Any]], float | None]
"""How sure a model is of its reply to a request."""


class Answer(Section):
    replies: list[str] = Field(default_factory=list)
    """One for each turn of the prompt, or none."""
    refusal: str | None = None
    """Why the endpoint refused the prompt, for example because it is too long."""
    cut: bool = False
    """Whether one of the replies ran into a limit on tokens."""
    confidence: float | None = None
    """The probability of the last reply. None without log probabilities, or if a caller could not use the reply."""
    tokens: tuple[int, ...] | None = None
    """The last reply's `Reply.tokens`, if the model counted them."""


class Replies(Stored):
    model: str
    prompt_set: str
    """The `fingerprint` of the prompts that were answered."""
    answers: list[Answer]

    @property
    def cut(self) -> int:
        return sum(answer.cut for answer in self.answers)


class _JournalEntry(Stored):
    key: str
    answer: Answer


def collect_replies(
    model: Model,
    prompts: Sequence[Prompt],
    config: EvaluationConfig,
    resume: Path,
    output: Path,
    reporter: Reporter = SILENT,
    confidence: Confidence | None = None,
) -> Replies:
    """Asks for the replies and writes them into `output`. Of `config`, only `reply_settings` affects them."""
    replies = ask_all(
        model, prompts, reply_settings(config), config.concurrency, resume, reporter, confidence
    )
    output.mkdir(parents=True, exist_ok=True)
    replies.write(output / _REPLIES_FILE)
    return replies


def read_replies(folder: Path) -> Replies:
    return Replies.read(folder / _REPLIES_FILE)


def reply_settings(config: EvaluationConfig) -> dict[str, Any]:
    return {"temperature": config.temperature, "max_tokens": config.max_output_tokens}


def fingerprint(prompts: Sequence[Prompt]) -> str:
    """A hash of what is sent to the model. Stored replies stay valid when only assertions or other columns change."""
    return _digest([(prompt.messages, prompt.follow_ups, *prompt.tools) for prompt in prompts])


def ask_all(
    model: Model,
    prompts: Sequence[Prompt],
    settings: Mapping[str, Any],
    concurrency: int,
    resume: Path,
    reporter: Reporter,
    confidence: Confidence | None = None,
) -> Replies:
    """Ask every prompt that has no saved answer in `resume`. It is an error if the endpoint refuses all of them.

    With `confidence`, the model is also asked for log probabilities.
    """
    journal = _Journal(resume / "replies.jsonl")
    if journal.kept:
        reporter.info(f"Continuing with the {len(journal.kept):,} replies that {model.name} has given.")
    refuses_logprobs = threading.Event()

    def ask(messages: list[Message], **request: Any) -> Reply:
        """Some models refuse a request for log probabilities, and their replies can be scored all the same."""
        if confidence and not refuses_logprobs.is_set():
            with suppress(RefusedError):
                return ask_for_scoring(model, messages, logprobs=True, **request)
        reply = ask_for_scoring(model, messages, **request)
        refuses_logprobs.set()
        return reply

    def answer(number: int) -> Answer:
        prompt = prompts[number]
        asked = _digest([model.name, settings, number, prompt.messages, prompt.follow_ups, *prompt.tools])
        if asked in journal.kept:
            return journal.kept[asked]
        found = Answer()
        try:
            while len(found.replies) <= len(prompt.follow_ups):
                reply = ask(
                    prompt.conversation(found.replies),
                    attempts=_ATTEMPTS,
                    seed=number if model.is_own else None,
                    tools=prompt.tools or None,
                    **settings,
                )
                text = as_text(reply.message, had_tools=bool(prompt.tools))
                found = Answer(
                    replies=[*found.replies, text],
                    cut=found.cut or not reply.finished,
                    confidence=confidence(reply, {"tools": prompt.tools}) if confidence else None,
                    tokens=reply.tokens if reply.prompt_tokens else None,
                )
        except RefusedError as error:
            return Answer(refusal=str(error))
        journal.keep(asked, found)
        return found

    finished = dict(run_each(answer, range(len(prompts)), concurrency, reporter, "collecting replies"))
    answers = [finished[number] for number in range(len(prompts))]
    refused = [(prompt, given) for prompt, given in zip(prompts, answers, strict=True) if given.refusal]
    if refused:
        first, given = refused[0]
        problem = f"{model.name} could not take {len(refused)} of {len(prompts)} prompts. Prompt {first.id}: "
        if len(refused) == len(prompts):
            raise InputError(f"{problem}{given.refusal}")
        reporter.warn(f"{problem}{given.refusal}")
    return Replies(model=model.name, prompt_set=fingerprint(prompts), answers=answers)


def ask_for_scoring(
    model: Model, messages: Sequence[Message], *, max_tokens: int | None, **parameters: Any
) -> Reply:
    """Ask for a reply. `max_tokens` is meant for the answer, so if reasoning uses it up, ask again with more.

    Without `max_tokens` the model's own limit applies, as it does for callers.
    """
    reply = model.ask(messages, max_tokens=max_tokens, **parameters)
    if max_tokens and reply.reasoned and not reply.finished:
        reply = model.ask(messages, max_tokens=max_tokens + _REASONING_TOKENS, **parameters)
        if not as_text(reply.message):
            message = f"The model reasoned, but gave no answer within {_REASONING_TOKENS:,} more tokens."
            raise RefusedError(400, message)
    return reply


class _Journal:
    """An append-only file of finished answers, keyed by a hash of their request."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self.kept: dict[str, Answer] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        for line in path.read_bytes().splitlines() if path.exists() else ():
            # A killed process may have left half a line. That prompt is then asked again.
            with suppress(ValidationError):
                entry = _JournalEntry.model_validate_json(line)
                self.kept[entry.key] = entry.answer

    def keep(self, key: str, answer: Answer) -> None:
        with self._lock, self._path.open("a", encoding="utf-8") as file:
            # The line break comes first, so that a line that was cut short spoils no other.
            file.write("\n" + _JournalEntry(key=key, answer=answer).model_dump_json())


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


# `modelyard predict`: writes each row of a file with the model's reply.


def predict(
    model: Model, file: Path, output: Path, reporter: Reporter = SILENT, loader: PictureLoader | None = None
) -> int:
    """Write the predictions to `output`, and return the number of rows. A run that was stopped is continued."""
    if (
        output.suffix not in (".jsonl", ".csv")
        or not output.parent.is_dir()
        or output.resolve() == file.resolve()
    ):
        raise InputError(f"--output {output}: name another .jsonl or .csv file, in a folder that exists.")
    prompts = read_prompts(file, loader=loader)
    progress = output.with_name(f"{output.name}.partial")
    answers = ask_all(model, prompts, {"max_tokens": None}, _PREDICT_CONCURRENCY, progress, reporter).answers
    rows = [
        # If the row has a `reply` column of its own, it is kept as `expected` beside the model's reply.
        {"expected" if name == "reply" else name: value for name, value in prompt.row.items()}
        | ({"reply": answer.replies[-1]} if answer.replies else {"reply": None, "error": answer.refusal})
        | ({"error": "The reply was cut at the model's limit on tokens."} if answer.cut else {})
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    (write_csv if output.suffix == ".csv" else _write_lines)(rows, progress / "output")
    (progress / "output").replace(output)
    shutil.rmtree(progress)
    return len(rows)


def _as_text(value: object) -> str:
    """A value that JSON has no type for, such as a date, or the bytes of a Parquet file's picture."""
    return data_url(value) if isinstance(value, bytes) else str(value)


def _write_lines(rows: Sequence[dict[str, Any]], path: Path) -> None:
    path.write_text(
        "".join(json.dumps(row, ensure_ascii=False, default=_as_text) + "\n" for row in rows), "utf-8"
    )


def write_csv(rows: Sequence[dict[str, Any]], path: Path) -> None:
    def cell(value: object) -> object:
        is_nested = isinstance(value, dict | list)
        return json.dumps(value, ensure_ascii=False, default=_as_text) if is_nested else not_a_formula(value)

    columns = list(dict.fromkeys(name for row in rows for name in row))
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(
            map(cell, row) for row in [columns, *(map(each.get, columns) for each in rows)]
        )
