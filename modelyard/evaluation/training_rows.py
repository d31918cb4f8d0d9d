"""Looks into a dataset's rows: which are nearest to a prompt, and which have a corrected or a suspect reply.

A reply is suspect if models that never saw its row are confident of another. To treat labels, JSON and calls alike, a
reply is taken apart into decisions:

- a field with few distinct values, such as a label, an intent or a tool's name, is one decision about the whole text;
- fields that quote the text are one decision for each of its words: which field, if any, that word belongs to.

A row's doubt is the largest margin, over its decisions, between the likeliest other answer and its own. The margin
ranks better than a low probability alone, which mostly finds texts that are unusual and rightly labelled.
"""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from modelyard.chat.classifier import TextRule
from modelyard.chat.messages import Message, Tool, message_text
from modelyard.chat.pictures import PLACEHOLDER, picture_urls
from modelyard.core.errors import InputError
from modelyard.core.reporting import Reporter
from modelyard.core.schema import Section, suggest
from modelyard.datasets.rows import Row
from modelyard.datasets.turns import is_trained
from modelyard.datasets.values import as_json
from modelyard.evaluation.agreement import agrees, as_text, json_or_text
from modelyard.evaluation.reports import ROW_PREFIX, Neighbour

if TYPE_CHECKING:
    from torch import Tensor

_NEAREST_SHOWN = 3
_MAX_SEARCHED_ROWS = 50_000
_COMPARED_CHARACTERS = 1000
_MIN_ROWS, _MAX_ROWS = 20, 200_000
_FOLDS = 5
_VOTERS = 20
_PENALTY = 0.5
_QUOTED_SHARE = 0.8
_BLOCK = 256  # rows at a time, which bounds the memory that a table of similarities takes
_EMPTY: tuple[object, ...] = (None, "", [], {})
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+|\S")

_Path = tuple[str, ...]
"""The keys that lead to a value in a JSON reply. A reply that is a plain label has the empty path."""
_Fields = dict[_Path, Any]
_Probabilities = NDArray[np.float32]


@dataclass(frozen=True)
class Example:
    """One trained reply of a chat, with the turns that came before it."""

    prompt: list[Message]
    reply: Message
    tools: list[Tool]

    @property
    def text(self) -> str:
        return message_text(self.prompt[-1])

    @cached_property
    def label(self) -> str:
        return as_text(self.reply).strip()

    @property
    def id(self) -> str:
        """Names the example by its content, so that a correction finds it in any file and at any place."""
        said = [
            (turn["role"], as_text(turn).strip(), *picture_urls([turn]))
            for turn in (*self.prompt, self.reply)
        ]
        return ROW_PREFIX + hashlib.sha256(json.dumps(said).encode()).hexdigest()[:16]


def examples_in(row: Mapping[str, Any]) -> Iterator[Example]:
    turns = row.get("messages", [])
    for place, turn in enumerate(turns):
        if place and is_trained(turn):
            yield Example(turns[:place], turn, row.get("tools", []))


def with_corrections(row: Row, corrections: Mapping[str, Message]) -> Row:
    """The row with its corrected replies in place of the wrong ones."""
    changed: Any = row
    for each in examples_in(row) if corrections else ():
        if (reply := corrections.get(each.id)) and len(each.prompt) < len(turns := changed["messages"]):
            # What follows a call answers that very call, so the chat ends at a corrected one.
            rest = [] if "tool_calls" in {*reply, *each.reply} else turns[len(each.prompt) + 1 :]
            changed = changed | {"messages": [*turns[: len(each.prompt)], reply, *rest]}
    return cast(Row, changed)


def nearest_rows(texts: Sequence[str], rows: Iterable[Row]) -> list[list[Neighbour]]:
    """The training rows that are most like each text. This compares pieces of words, so it needs no model.

    The words beside a picture say little about it, so such texts and rows have no neighbours.
    """
    texts = ["" if PLACEHOLDER in text else text for text in texts]
    examples = (
        each
        for row in rows
        for each in examples_in(row)
        if each.text.strip() and not picture_urls(each.prompt)
    )
    taught = list(
        dict.fromkeys(
            (each.text, each.label) for each in islice(examples, _MAX_SEARCHED_ROWS if texts else 0)
        )
    )
    if not taught:
        return [[] for _ in texts]
    from sklearn.feature_extraction.text import TfidfVectorizer

    # A template's own words come first, so the end of a long text says most about it.
    vectors = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4), sublinear_tf=True).fit_transform(
        text[-_COMPARED_CHARACTERS:] for text in (*texts, *(text for text, _ in taught))
    )
    asked, known = vectors[: len(texts)], vectors[len(texts) :].T.tocsr()
    return [
        [
            Neighbour(text=taught[at][0], label=taught[at][1], similarity=round(float(similarities[at]), 3))
            for at in np.argsort(-similarities, kind="stable")[:_NEAREST_SHOWN]
            if similarities[at] > 0
        ]
        for start in range(0, len(texts), _BLOCK)
        for similarities in (asked[start : start + _BLOCK] @ known).toarray()
    ]


# Suspect rows.


class Doubt(Section):
    index: int
    """Which of the examples it is about."""
    likelier: str
    doubt: float
    """From 0 to 1: by how much the likelier reply leads."""


class UsualReplies(Section):
    """What a dataset's replies look like, so that a slip in a correction does not become a new label or field."""

    choices: dict[str, list[str]]
    """For each field by its dotted path, the texts that it can have, or none if it is not a closed set."""

    @classmethod
    def of(cls, replies: Sequence[_Fields], closed: Sequence[_Path]) -> Self:
        choices = defaultdict[str, set[str]](set)
        for reply in replies:
            for path, value in reply.items():
                choices[".".join(path)].update([value] if path in closed and isinstance(value, str) else [])
        return cls(choices={name: sorted(values) for name, values in choices.items()})

    def respelled(self, label: str) -> str:
        """The dataset's own spelling of a label that a spreadsheet has changed, as from `007` to `7`."""
        labels = self.choices.get("", [])
        alike = [each for each in labels if _as_in_a_cell(each) == _as_in_a_cell(label)]
        return alike[0] if len(alike) == 1 and label not in labels else label

    def problem(self, reply: str) -> str | None:
        for path, value in _leaves(json_or_text(reply)):
            if (name := ".".join(path)) not in self.choices and value != {}:
                if not name:
                    return "It is not a JSON object, as the dataset's replies are. Are its quotes straight?"
                return f"No reply in the dataset has the field {name!r:.80}. {suggest(name, self.choices)}"
            if (choices := self.choices.get(name)) and isinstance(value, str) and value not in choices:
                return f"No reply in the dataset has the {name or 'label'} {value!r:.80}. {suggest(value, choices)}"
        return None


def _as_in_a_cell(label: str) -> object:
    with suppress(ValueError):
        return float(label)
    return label.casefold()


def find_doubts(
    examples: Sequence[Example], embed: Callable[[list[str]], "Tensor"], reporter: Reporter
) -> tuple[list[Doubt], UsualReplies]:
    """The examples for which another reply is likelier than their own, the most doubtful first."""
    of_text = {index: each for index, each in enumerate(examples) if not picture_urls(each.prompt)}
    if len(of_text) < len(examples):
        reason = "Suspects are found by comparing the rows' texts, so rows with pictures cannot be checked."
        if not of_text:
            raise InputError(reason)
        reporter.warn(f"{reason} This dataset has {len(examples) - len(of_text):,}.")
    rule = TextRule.learn([each.prompt for each in of_text.values()])
    # Copies are judged as one. Otherwise each would vouch for the others from another fold.
    copies: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, each in of_text.items():
        copies[rule.text(each.prompt), each.label].append(index)
    if not _MIN_ROWS <= len(copies) <= _MAX_ROWS:
        raise InputError(
            f"Suspects are found by comparing {_MIN_ROWS} to {_MAX_ROWS:,} distinct prompts and their replies, and "
            f"this dataset has {len(copies):,}."
        )
    texts, replies = [text for text, _ in copies], [dict(_leaves(json_or_text(label))) for _, label in copies]
    closed, quoted = _kinds_of_fields(texts, replies)
    if not closed and not quoted:
        raise InputError(
            "These replies are neither labels that repeat, nor JSON with such fields or with fields that quote the "
            "prompt, so the rows cannot be checked against each other."
        )

    doubts, likelier = np.zeros(len(texts)), [dict(reply) for reply in replies]
    vectors = embed(texts) if closed else None
    for path in closed:
        assert vectors is not None
        classes = [as_json(reply[path]) if path in reply else "" for reply in replies]
        for at, margin, other in _disputed(classes, lambda y, n: _by_meaning(vectors, y, n, reporter)):
            doubts[at] = max(doubts[at], margin)
            likelier[at] = _with(likelier[at], {path: json.loads(other)} if other else {}, without={path})
    for at, margin, quotes in (
        _disputed_quotes(texts, list(likelier), quoted, closed, reporter) if quoted else ()
    ):
        doubts[at] = max(doubts[at], margin)
        likelier[at] = _with(likelier[at], quotes, without=quoted)

    found = [
        Doubt(index=index, likelier=other, doubt=round(float(doubts[at]), 4))
        for at, ((_, label), indices) in enumerate(copies.items())
        if doubts[at] and likelier[at] and not agrees(label, other := _written(likelier[at]))
        for index in indices
    ]
    return sorted(found, key=lambda each: -each.doubt), UsualReplies.of(replies, closed)


def _kinds_of_fields(
    texts: Sequence[str], replies: Sequence[_Fields]
) -> tuple[list[_Path], dict[_Path, float]]:
    """The fields whose values are a closed set, and those that quote the text, each with how often it does."""
    values, quotes = defaultdict[_Path, list[str]](list), Counter[_Path]()
    for text, reply in zip(texts, replies, strict=True):
        for path, value in reply.items():
            if value not in _EMPTY:
                values[path].append(as_json(value))
                quotes[path] += bool(path) and _spans(value, text) is not None
    shares = {path: quotes[path] / len(given) for path, given in values.items()}
    quoted = {path: share for path, share in shares.items() if share >= _QUOTED_SHARE}
    closed = [
        path for path, given in values.items() if path not in quoted and 2 * len(set(given)) <= len(given)
    ]
    return closed, quoted


def _disputed(
    answers: Sequence[Any], out_of_fold: Callable[[NDArray[np.intp], int], _Probabilities]
) -> Iterator[tuple[int, float, Any]]:
    """Each decision for which another answer is likelier, with the margin and that answer."""
    numbers = {answer: number for number, answer in enumerate(dict.fromkeys(answers))}
    if len(numbers) < 2:
        return
    given, names = np.array([numbers[answer] for answer in answers]), list(numbers)
    probabilities = out_of_fold(given, len(numbers))
    margins = probabilities.max(axis=1) - probabilities[np.arange(len(given)), given]
    for at in np.flatnonzero(margins > 0):
        yield int(at), float(margins[at]), names[probabilities[at].argmax()]


def _by_meaning(
    vectors: "Tensor", given: NDArray[np.intp], classes: int, reporter: Reporter
) -> _Probabilities:
    """Average a linear probe with a vote of the nearest texts. They make different mistakes, so a row that both
    dispute is more often wrong than one that the probe alone is sure of.
    """
    import torch

    from modelyard.checkpoints.encoders import fit_probe

    labels, probed = torch.from_numpy(given), torch.zeros(len(given), classes)
    # Dealing the rows out class by class puts even a rare class in several folds.
    folds = labels.argsort(stable=True).argsort() % _FOLDS
    for fold in range(_FOLDS):
        reporter.progress("cross-validating", fold, _FOLDS)
        probe = fit_probe(vectors[folds != fold], labels[folds != fold], classes)
        probed[folds == fold] = probe(vectors[folds == fold]).softmax(dim=1)
    votes = torch.zeros_like(probed)
    for block in torch.arange(len(given)).split(_BLOCK):
        similarities = vectors[block] @ vectors.T
        similarities[torch.arange(len(block)), block] = -torch.inf
        nearest = similarities.topk(min(_VOTERS, len(given) - 1))
        votes[block] = votes[block].scatter_add(
            1, labels[nearest.indices], (10 * nearest.values).softmax(dim=1)
        )
    return ((probed + votes) / 2).numpy()


def _disputed_quotes(
    texts: Sequence[str],
    replies: Sequence[_Fields],
    quoted: Mapping[_Path, float],
    closed: Sequence[_Path],
    reporter: Reporter,
) -> Iterator[tuple[int, float, _Fields]]:
    """Each row whose words are likelier to belong to other fields, with the margin and what the fields would hold."""
    words = [list(_WORD.finditer(text)) for text in texts]
    tags: list[_Path] = []
    features: list[list[str]] = []
    margins: dict[int, float] = {}
    for at, (text, reply) in enumerate(zip(texts, replies, strict=True)):
        spans = {
            path: _spans(value, text)
            for path, value in reply.items()
            if path in quoted and value not in _EMPTY
        }
        if miscopied := [quoted[path] for path, found in spans.items() if found is None]:
            margins[at] = 2 * max(miscopied) - 1
        field_at = {place: path for path, found in spans.items() for span in found or () for place in span}
        tags += (field_at.get(word.start(), ()) for word in words[at])
        features += _word_features(words[at], [as_json(reply.get(path)) for path in closed])
    rows = np.repeat(np.arange(len(texts)), list(map(len, words)))
    for place, margin, other in _disputed(
        tuple(tags), lambda y, n: _by_words(features, rows, y, n, reporter)
    ):
        margins[int(rows[place])] = max(margins.get(int(rows[place]), 0), margin)
        tags[place] = other

    for at, margin in margins.items():
        start = int(np.searchsorted(rows, at))
        tagged = zip(tags[start : start + len(words[at])], words[at], strict=True)
        quotes = defaultdict[_Path, list[str]](list)
        for path, run in groupby(tagged, key=lambda pair: pair[0]):
            found = [word for _, word in run]
            quotes[path].append(texts[at][found[0].start() : found[-1].end()])
        empty = {path: value for path, value in replies[at].items() if path in quoted and value in _EMPTY}
        yield (
            at,
            margin,
            empty | {path: _value(runs, replies[at].get(path)) for path, runs in quotes.items() if path},
        )


def _value(quotes: list[str], own: Any) -> Any:
    """A field's value from the quotes that belong to it. What is unchanged keeps its spelling and its type."""
    known = {str(each).casefold(): each for each in (own if isinstance(own, list) else [own])}
    values = [known.get(quote.casefold(), quote) for quote in quotes]
    return values if isinstance(own, list) else own if own in values else max(quotes, key=len)


def _word_features(words: Sequence[re.Match[str]], classes: Sequence[str]) -> list[list[str]]:
    """What a tagger knows of each word: the word, those around it, and the row's closed fields, such as its intent."""
    lower = ["<", "<", "<", *(word[0].casefold() for word in words), ">", ">", ">"]
    shapes = ["<", *("0" if word[0].isdigit() else "A" if word[0].istitle() else "a" for word in words), ">"]
    features = []
    for at in range(len(words)):
        near = lower[at : at + 7]
        own = [f"{offset} {word}" for offset, word in enumerate(near)]
        own += [f"pair {offset} {near[offset : offset + 2]}" for offset in range(1, 5)]
        own += [f"end {near[3][-3:]}", f"shapes {shapes[at : at + 3]}"]
        features.append([*own, *(f"{name} {each}" for name in classes for each in (*own[2:5], own[-1]))])
    return features


def _by_words(
    features: Sequence[list[str]],
    rows: NDArray[np.intp],
    given: NDArray[np.intp],
    classes: int,
    reporter: Reporter,
) -> _Probabilities:
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.linear_model import SGDClassifier

    inputs = CountVectorizer(analyzer=list, min_df=2, dtype=np.float32).fit_transform(features)
    probabilities = np.zeros((len(given), classes), np.float32)
    for fold in range(_FOLDS):
        reporter.progress("tagging words", fold, _FOLDS)
        held = rows % _FOLDS == fold
        tagger = SGDClassifier("log_loss", alpha=_PENALTY / len(given), max_iter=10, tol=None, random_state=0)
        if len(known := np.unique(given[~held])) > 1 and held.any():
            tagger.fit(inputs[~held], given[~held])
            probabilities[np.ix_(held, known)] = tagger.predict_proba(inputs[held])
        else:  # the other folds have only one kind of word
            probabilities[np.ix_(held, known)] = 1
    return probabilities


def _spans(value: object, text: str) -> list[range] | None:
    """Where the text has a value, or each of a list of values, in any case and as whole words. None if it lacks one."""
    spans = []
    for each in value if isinstance(value, list) else [value]:
        is_quotable = isinstance(each, str | int | float) and not isinstance(each, bool)
        pattern = rf"(?i)(?<![a-z0-9]){re.escape(str(each).strip())}(?![a-z0-9])"
        if not (found := is_quotable and re.search(pattern, text)):
            return None
        spans.append(range(*found.span()))
    return spans


def _leaves(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """A list counts as one value."""
    if not (isinstance(value, dict) and value):
        yield path, value
        return
    for name, inner in value.items():
        yield from _leaves(inner, (*path, name))


def _with(fields: _Fields, changes: _Fields, without: Container[_Path]) -> _Fields:
    return {path: value for path, value in fields.items() if path in changes or path not in without} | changes


def _written(fields: _Fields) -> str:
    """The reply that has these fields."""
    if list(fields) == [()]:
        return fields[()] if isinstance(fields[()], str) else as_json(fields[()])
    whole: dict[str, Any] = {}
    for (*parents, name), value in ((path, value) for path, value in fields.items() if path):
        inner = whole
        for parent in parents:
            inner[parent] = dict(inner[parent]) if isinstance(inner.get(parent), dict) else {}
            inner = inner[parent]
        inner[name] = value
    return as_json(whole)
