"""Asks a spec's teacher for the replies that its dataset lacks.

Replies cost money, so none is asked for twice. Each is saved as it arrives, for a run that is interrupted. The stored
replies then become a source of the submission, which a version made `from` it starts with, and which `forget` edits
like any other. The store also has a hash of every prompt that was asked, so that a reply which was cut, refused or
forgotten is not asked for again.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from modelyard.chat.messages import Message
from modelyard.core.errors import InputError, ModelyardError
from modelyard.datasets.config import DatasetConfig
from modelyard.datasets.pictures import USUAL_PICTURE_TOKENS, PictureLoader, inlined, pictures_of
from modelyard.datasets.reading import DatasetReader, Teacher
from modelyard.datasets.rows import ChatRow, as_line, read_rows
from modelyard.datasets.turns import messages_of
from modelyard.datasets.values import BadRecordError, LeftOutError, check_value
from modelyard.evaluation.workers import run_each
from modelyard.installation.addresses import TAUGHT_BY
from modelyard.installation.models import model_named
from modelyard.installation.stages import TeacherReplies
from modelyard.installation.yard import Yard
from modelyard.serving.client import Model, ModelError, RefusedError
from modelyard.stages.step import Step
from modelyard.store.manifest import files_in

REPLIES_FILE = "replies.jsonl"
_ASKED_FILE = "asked.hashes"
_DIGEST_BYTES = 16
_CONCURRENCY, _ATTEMPTS = 8, 5
_FEW_FAILURES, _MOST_FAILURES = 10, 100
_CHARACTERS_A_TOKEN, _USUAL_REPLY_TOKENS = 4, 200


class _Answer(NamedTuple):
    reply: Message | None
    problem: str | None = None
    """Why there is no reply."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0


def prompts_in(
    files: Mapping[str, Path], config: DatasetConfig, loader: PictureLoader, folder: Path | None = None
) -> dict[bytes, ChatRow]:
    """The different rows that have only a prompt, by their hashes. Bad rows stop here, before anything is paid for.

    Their pictures are saved in `folder`, where `write_replies` looks for them.
    """
    prompts: dict[bytes, ChatRow] = {}

    def note(prompt: ChatRow) -> None:
        prompts.setdefault(_digest(prompt), prompt)
        if folder:
            loader.save([prompt], folder)

    for outcome in DatasetReader(files, config, note, loader):
        if not isinstance(outcome, list) and not config.skip_bad_rows:
            raise InputError(f"{outcome.problem} `modelyard dataset check` lists every bad row.")
    return prompts


def estimate(yard: Yard, teacher: str, prompts: list[ChatRow]) -> str:
    """What the teacher will be asked, and what that will cost if it has a price."""
    plan = f"{teacher} will be asked for {len(prompts):,} replies."
    if (price := yard.settings.price_of(yard.submissions.get(teacher))) is None:
        return plan
    tokens = sum(len(json.dumps(prompt)) for prompt in prompts) / _CHARACTERS_A_TOKEN
    tokens += USUAL_PICTURE_TOKENS * sum(len(pictures_of(prompt)) for prompt in prompts)
    reading, writing = price.of(tokens, 0), price.of(0, len(prompts) * _USUAL_REPLY_TOKENS)
    return (
        f"{plan} That will cost about {_amount(reading + writing)}: {_amount(reading)} for the prompts, and "
        f"{_amount(writing)} if a reply takes {_USUAL_REPLY_TOKENS} tokens on average, with any reasoning."
    )


def stored_teacher(files: Mapping[str, Path]) -> Teacher:
    """Gives a reader the replies that are in the files of a teacher's artifact."""
    rows = _stored_rows(files)

    def complete(prompt: ChatRow) -> ChatRow:
        if (row := rows.get(_digest(prompt))) is None:
            raise LeftOutError("the teacher gave no reply to learn from.")
        return row

    return complete


def earlier_replies(step: Step, teacher: str) -> str | None:
    """The key of the replies that the submission starts with, if it has any."""
    key = step.yard.submissions.get(step.submission.id).sources.get(TAUGHT_BY + teacher, {}).get("key")
    return key if key and step.yard.store.find(key) else None


def keep_as_source(step: Step, teacher: str, key: str) -> None:
    yard, id, earlier = step.yard, step.submission.id, earlier_replies(step, teacher)
    yard.submissions.set_sources(id, yard.submissions.get(id).sources | {TAUGHT_BY + teacher: {"key": key}})
    if earlier not in (None, key):
        yard.holds.drop(id, str(earlier), step.submission.attempt)


def write_replies(
    step: Step, teacher: str, prompts: dict[bytes, ChatRow], earlier: str | None, output: Path, resume: Path
) -> TeacherReplies:
    files = files_in(step.folder_of(earlier)) if earlier else {}
    rows, asked = _stored_rows(files), files[_ASKED_FILE].read_bytes() if _ASKED_FILE in files else b""
    settled = {asked[start : start + _DIGEST_BYTES] for start in range(0, len(asked), _DIGEST_BYTES)}
    new = {digest: prompt for digest, prompt in prompts.items() if digest not in settled}
    answers = _answers(step, teacher, new, resume / "answers.jsonl")
    for digest, answer in answers.items():
        if answer.reply:
            messages = [*prompts[digest]["messages"], answer.reply]
            rows[digest] = {**prompts[digest], "messages": messages, "model_labelled_by": teacher}
    with (output / REPLIES_FILE).open("wb") as file:
        file.writelines(as_line(rows[digest]) for digest in prompts if digest in rows)
    (output / _ASKED_FILE).write_bytes(b"".join(prompts))

    read = sum(each.prompt_tokens for each in answers.values())
    written = sum(each.completion_tokens for each in answers.values())
    cache = (
        sum(each.cached_tokens for each in answers.values()),
        sum(each.cache_write_tokens for each in answers.values()),
    )
    price = step.yard.settings.price_of(step.yard.submissions.get(teacher)) if new else None
    summary = TeacherReplies(
        teacher=teacher,
        prompts=len(prompts),
        asked=len(new),
        rows=len(rows.keys() & prompts.keys()),
        left_out=Counter(each.problem for each in answers.values() if each.problem),
        prompt_tokens=read,
        completion_tokens=written,
        cost=price.of(read, written, *cache) if price and not price.missing(*cache) else None,
    )
    for problem, count in summary.left_out.items():
        step.reporter.warn(f"{count:,} prompts give no row, since {teacher}'s reply {problem}.")
    return summary


def _answers(step: Step, teacher: str, prompts: dict[bytes, ChatRow], saved: Path) -> dict[bytes, _Answer]:
    """Ask what no earlier attempt has saved. Raises if so many requests fail that the rest would be a poor sample."""
    answers = dict(_saved_answers(saved))
    if not (waiting := [digest for digest in prompts if digest not in answers]):
        return answers
    unasked = [prompts[digest] for digest in waiting]
    step.reporter.warn(estimate(step.yard, teacher, unasked))
    ask, errors = (
        partial(_ask, model_named(step.yard, teacher, step.reporter), saved.parent),
        list[ModelyardError](),
    )
    # A prompt that the teacher will not take, such as one that is too long, counts only while it has taken none.
    allowed = min(max(len(prompts) // 10, _FEW_FAILURES), _MOST_FAILURES)
    with saved.open("a", buffering=1, encoding="ascii") as file:
        file.write("\n")  # an earlier attempt may have been killed within a line
        for place, result in run_each(ask, unasked, _CONCURRENCY, step.reporter, f"asking {teacher}"):
            if isinstance(result, _Answer):
                file.write(json.dumps([waiting[place].hex(), *result]) + "\n")
                answers[waiting[place]] = result
            elif not (answers and isinstance(result, RefusedError)):
                errors.append(result)
                if len(errors) > allowed:
                    break
    if len(errors) > allowed or not answers:
        raise ModelyardError(
            f"{len(errors):,} requests to the teacher failed. The last: {errors[-1]}\nThe {len(answers):,} replies "
            f"that came are kept, and `modelyard retry {step.submission.id}` asks for the rest."
        )
    return {digest: answers.get(digest, _Answer(None, "failed")) for digest in prompts}


def _saved_answers(path: Path) -> Iterator[tuple[bytes, _Answer]]:
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            digest, *answer = json.loads(line)
            yield bytes.fromhex(digest), _Answer(*answer)


def _ask(model: Model, folder: Path, prompt: ChatRow) -> _Answer | ModelyardError:
    prompt = inlined(prompt, folder)
    messages = [{key: value for key, value in turn.items() if key != "weight"} for turn in prompt["messages"]]
    try:
        reply = model.ask(cast(list[Message], messages), attempts=_ATTEMPTS, tools=prompt.get("tools"))
    except (ModelError, RefusedError) as error:
        return error
    tokens = reply.tokens
    if not reply.ended_by_itself or reply.refused:
        return _Answer(None, "was cut short, filtered or a refusal", *tokens)
    with suppress(BadRecordError):
        if check_value(reply.message) and not reply.problem(dict(prompt)):
            return _Answer(messages_of([reply.message], "the reply")[0], None, *tokens)
    return _Answer(None, "was empty or malformed", *tokens)


def _stored_rows(files: Mapping[str, Path]) -> dict[bytes, ChatRow]:
    rows: Iterator[Any] = read_rows(files[REPLIES_FILE]) if REPLIES_FILE in files else iter(())
    return {_digest(row | {"messages": row["messages"][:-1]}): row for row in rows}


def _digest(prompt: ChatRow) -> bytes:
    text = json.dumps([prompt["messages"], prompt.get("tools")], sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=_DIGEST_BYTES).digest()


def _amount(money: float) -> str:
    return f"{money:,.2f}" if money >= 0.01 else f"{money:.2g}"
