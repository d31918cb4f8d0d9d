"""A dataset whose replies are a closed set: how to recognize one, and its rows as texts with labels."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from modelyard.chat.classifier import DEFAULT_ENCODER, Label, TextRule, label_key, label_text
from modelyard.chat.messages import Message
from modelyard.chat.pictures import picture_urls
from modelyard.core.errors import InputError
from modelyard.datasets.rows import HELD_OUT_FILE, TRAIN_FILE, read_rows
from modelyard.datasets.turns import is_trained

_MOST_LABELS = 5000
_MOST_UNSEEN_SHARE = 0.05
_LEAST_ROWS_A_LABEL = 3


class ReplyTally:
    """Counts a dataset's distinct replies, until there are too many for them to be labels."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, row: Mapping[str, Any]) -> None:
        if len(self._counts) <= _MOST_LABELS:
            self._counts.update(
                hash(label_key(reply)) for reply in filter(is_trained, row.get("messages", ()))
            )

    @property
    def labels(self) -> int | None:
        """How many replies there are, if they are a closed set.

        By Good and Turing's estimate, a new row has an unseen reply as often as a row has a reply of its own.
        """
        distinct, total = len(self._counts), self._counts.total()
        singles = sum(count == 1 for count in self._counts.values())
        is_closed = singles <= _MOST_UNSEEN_SHARE * total and total >= _LEAST_ROWS_A_LABEL * distinct
        return distinct if is_closed and 2 <= distinct <= _MOST_LABELS else None


def classifier_advice(labels: int | None) -> str | None:
    if not labels:
        return None
    return (
        f"The replies are a closed set of {labels:,} labels. With `base_model: {DEFAULT_ENCODER}`, or another text "
        "encoder, the model is a classifier, which trains and answers many times faster than a chat model."
    )


@dataclass(frozen=True)
class Examples:
    texts: list[str]
    labels: list[int]


@dataclass(frozen=True)
class LabelledTexts:
    """A prepared dataset, as a classifier learns it."""

    labels: list[Label]
    rule: TextRule
    train: Examples
    held_out: Examples

    @classmethod
    def read(cls, folder: Path) -> Self:
        sides = [[_chat(row) for row in read_rows(folder / name)] for name in (TRAIN_FILE, HELD_OUT_FILE)]
        rule = TextRule.learn([last_prompt(chat) for chat in sides[0]])
        train, held_out = (list(_exchanges(chats, rule)) for chats in sides)
        labels = _labels(reply for _, reply in train + held_out)
        numbers = {key: number for number, key in enumerate(labels)}

        def examples(side: list[tuple[str, Message]]) -> Examples:
            return Examples([text for text, _ in side], [numbers[label_key(reply)] for _, reply in side])

        return cls(list(labels.values()), rule, examples(train), examples(held_out))

    def check(self, layout: str) -> None:
        """Refuse replies that are not labels. A label column is taken at its word, however few rows a label has."""
        counts = Counter(self.train.labels + self.held_out.labels)
        singles = sum(count == 1 for count in counts.values())
        if len(counts) < 2:
            raise InputError(
                "Every row has the same reply, so there is nothing to tell apart. Add other labels."
            )
        if len(counts) > _MOST_LABELS or (2 * singles > counts.total() and layout != "classification"):
            raise InputError(
                f"The dataset has {len(counts):,} different replies in {counts.total():,} rows, and a text encoder "
                f"can only choose among replies that recur, of which there may be {_MOST_LABELS:,}. "
                "To write new replies, give a chat model as `base_model`."
            )


def last_prompt(chat: Sequence[Message]) -> Sequence[Message]:
    return chat[: max(at for at, turn in enumerate(chat) if is_trained(turn))]


def _chat(row: Any) -> list[Message]:
    if "messages" not in row:
        raise InputError(
            "A text encoder learns to classify, so each row needs a text and its label or reply. "
            "Name the columns, as in `columns: {text: NAME, label: NAME}`, or give a chat model as `base_model`."
        )
    if picture_urls(row["messages"]):
        raise InputError(
            "The dataset has pictures, which a text encoder cannot see. Give a model that sees as `base_model`."
        )
    return list(row["messages"])


def _exchanges(chats: Iterable[list[Message]], rule: TextRule) -> Iterator[tuple[str, Message]]:
    """Each trained reply with its text. Worked examples that all rows share have no text, and are left out."""
    for chat in chats:
        *earlier, last = (at for at, turn in enumerate(chat) if is_trained(turn))
        yield from ((text, chat[at]) for at in earlier if (text := rule.text(chat[:at])))
        yield rule.text(chat[:last]), chat[last]


def _labels(replies: Iterable[Message]) -> dict[str, Label]:
    spellings: defaultdict[str, Counter[tuple[str, bool]]] = defaultdict(Counter)
    for reply in replies:
        spellings[label_key(reply)][label_text(reply), "tool_calls" in reply] += 1
    commonest = {key: spellings[key].most_common(1)[0][0] for key in sorted(spellings)}
    return {key: Label(text=text, is_call=is_call) for key, (text, is_call) in commonest.items()}
