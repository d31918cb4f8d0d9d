"""Learns constraints from the training rows, and keeps those under which more held-out replies are right.

No reply has to be generated. A greedy reply is right exactly when each of its tokens is the likeliest of those that
are allowed, so one forward pass over a row serves for every proposal.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from modelyard.chat.config import digest
from modelyard.chat.constraints import (
    CLASSES_FILE,
    ConstraintReport,
    Constraints,
    Expectation,
    Kind,
    Observations,
)
from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.messages import Message, Tool, message_text
from modelyard.chat.pictures import picture_urls
from modelyard.checkpoints.conversion import Converter
from modelyard.checkpoints.gate import from_transformers
from modelyard.checkpoints.passages import Passage
from modelyard.checkpoints.prompt_pictures import PromptPictures
from modelyard.core.reporting import Reporter
from modelyard.datasets.rows import HELD_OUT_FILE, TRAIN_FILE, read_rows
from modelyard.datasets.turns import is_trained

_MOST_TOKENS = 50_000  # of held-out rows, prompts included
_MOST_PICTURES = 64  # each takes a pass of the vision tower
_RIVALS = 32  # a right token that is less likely than this many others counts as missed

_Turn = tuple[list[Message], Message, list[Tool]]
"""A prompt, its reply, and the tools on offer."""


def save_classes(dataset: Path, parent: Path | None, adapter: Path) -> None:
    """Save with an adapter every label that it was taught. Nothing is saved if its parent's are unknown."""
    if (parent and not (parent / CLASSES_FILE).exists()) or not (classes := _observe(dataset).as_classes()):
        return
    labels = {*classes.labels, *(Constraints.read(parent / CLASSES_FILE).labels if parent else ())}
    classes.model_copy(update={"labels": sorted(labels)}).write(adapter / CLASSES_FILE)


def learn_constraints(
    converter: Converter, dataset: Path, reporter: Reporter, *, only_classes: bool
) -> tuple[Constraints, ConstraintReport] | None:
    """The adapter's classes, which held-out rows need not confirm, or else the best that the rows propose."""
    assert converter.adapter is not None
    classes = converter.adapter / CLASSES_FILE
    proposals: list[tuple[list[Kind], Constraints]] = []
    if required := classes.exists():
        proposals = [(["labels"], Constraints.read(classes))]
    elif not only_classes:
        proposals = list(_observe(dataset).proposals())
    if not proposals:
        return None
    attempts = [] if converter.is_gguf else list(_attempts(converter, dataset, reporter))
    before = sum(not attempt.rivals for attempt in attempts)
    right = [sum(attempt.is_right_under(each) for attempt in attempts) for _, each in proposals]
    if not required and max(right) <= before:
        reporter.info(
            f"No constraint on replies is kept, since none helps on {len(attempts):,} held-out replies."
        )
        return None
    kinds, constraints = proposals[right.index(max(right))]
    report = ConstraintReport(
        kinds=kinds, rules=constraints.rules(), replies=len(attempts), right_before=before, right=max(right)
    )
    reporter.info(f"Replies are held to the {', '.join(kinds)} of the training rows: {report.gain}.")
    return constraints, report


def _observe(dataset: Path) -> Observations:
    observations = Observations()
    for turn in _turns(dataset / TRAIN_FILE):
        observations.add(*turn)
    return observations


def _turns(path: Path) -> Iterator[_Turn]:
    row: Any
    for row in read_rows(path) if path.exists() else ():
        messages = row.get("messages", ())
        for at in range(1, len(messages)):
            if is_trained(messages[at]):
                yield messages[:at], messages[at], row.get("tools", [])


@dataclass(frozen=True)
class _Attempt:
    """How the model fares on one held-out reply."""

    encoder: ChatEncoder
    turn: _Turn
    ids: list[int]
    """The right reply."""
    rivals: dict[int, list[int]]
    """For each position at which the right token is not the likeliest, the tokens that are likelier."""

    def is_right_under(self, constraints: Constraints) -> bool:
        prompt, reply, tools = self.turn
        if not (expected := constraints.expect(prompt, tools)):
            return not self.rivals
        if not expected.accepts(reply):
            return False
        if not self.rivals:
            return True
        parts = list(self._constrained_parts(expected))
        return all(
            len(rivals) < _RIVALS and any(self._rules_out(at, rivals, expected, *part) for part in parts)
            for at, rivals in self.rivals.items()
        )

    def _constrained_parts(self, expected: Expectation) -> Iterator[tuple[str | None, int, int]]:
        """The tool's name, or None for the answer, and where its part starts and ends in the reply's text."""
        reply, text, end = self.turn[1], self.encoder.decode(self.ids), 0
        if "tool_calls" not in reply and expected.may_correct(answer := message_text(reply).strip()):
            yield None, text.rfind(answer), len(text)
        for function in (call["function"] for call in reply.get("tool_calls", ())):
            # A template that does not write the arguments as JSON shows no gain, and so gets no constraint.
            for written in (
                function["arguments"],
                json.dumps(json.loads(function["arguments"]), ensure_ascii=False),
            ):
                if function["name"] in expected.calls and (start := text.find(written, end)) >= 0:
                    yield function["name"], start, (end := start + len(written)) - 1
                    break

    def _rules_out(
        self, at: int, rivals: list[int], expected: Expectation, tool: str | None, start: int, end: int
    ) -> bool:
        """Whether the grammar of this part forbids each of the rivals at this position."""
        before = self.encoder.decode(self.ids[:at])
        if start < 0 or len(before) > end or len(self.encoder.decode(self.ids[: at + 1])) <= start:
            return False
        start = min(start, len(before))  # the part's first token may begin with a space
        matcher = LLMatcher(LLTokenizer("byte"), expected.grammar(tool).lark(), log_level=0)
        for rival in rivals:
            text = self.encoder.decode([*self.ids[:at], rival])[start:].rstrip("\N{REPLACEMENT CHARACTER}")
            if not (tool or expected.may_correct(text)):
                return False
            if rival in self.encoder.special_tokens or rival in self.encoder.stop_ids:
                if not tool and expected.accepts_answer(before[start:]):
                    return False
            elif matcher.validate_tokens(list(written := text.encode())) == len(written):
                return False
        return True


def _attempts(converter: Converter, dataset: Path, reporter: Reporter) -> Iterator[_Attempt]:
    rows = list(_held_out_replies(converter, dataset))
    if not rows:
        return
    passages = [
        Passage(
            ids[:-1],
            len(reply),
            PromptPictures.of(converter.encoder, prompt, tools or None, len(ids) - len(reply)),
        )
        for (prompt, _, tools), ids, reply in rows
    ]
    total = sum(passage.compared for passage in passages)

    def advance(done: int) -> None:
        reporter.progress("Trying constraints on held-out tokens", done, total)

    advance(0)
    ranked = map(list, from_transformers(converter.trained_model, passages, _RIVALS, advance))
    for turn, _, reply in rows:
        rivals = {
            at: likeliest[: likeliest.index(right)] if right in likeliest else likeliest
            for at, (right, likeliest) in enumerate(zip(reply, islice(ranked, len(reply)), strict=True))
            if likeliest[0] != right
        }
        yield _Attempt(converter.encoder, turn, reply, rivals)


def _held_out_replies(converter: Converter, dataset: Path) -> Iterator[tuple[_Turn, list[int], list[int]]]:
    """Yield each held-out turn that fits the context, with all its ids and the ids of its reply."""
    turns, tokens, pictures = _turns(dataset / HELD_OUT_FILE), 0, 0
    # The rows are taken in a scrambled order, since the file may be sorted by label and may be too long to finish.
    for turn in sorted(
        turns, key=lambda turn: digest(message_text(turn[0][-1]) + "".join(picture_urls(turn[0])))
    ):
        prompt, reply, tools = turn
        example = converter.encoder.reply(prompt, [reply], tools or None)
        if len(example.ids) > converter.info.context_length:
            continue
        yield turn, example.ids, example.ids[example.trained.index(True) :]
        tokens, pictures = tokens + len(example.ids), pictures + len(example.pictures)
        if tokens > _MOST_TOKENS or pictures >= _MOST_PICTURES:
            return
