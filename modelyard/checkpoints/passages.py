"""Chooses the text that the gate compares two models on, and the separate text that calibrates 4-bit weights.

The gate reads held-out rows, and calibration reads training rows. Each fills up with its own bundled, model-written
paragraphs. A model that sees is also compared on a few replies to pictures.
"""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from modelyard.chat.classifier import TextRule
from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.messages import Message, Tool
from modelyard.chat.pictures import data_url, picture_part, picture_urls
from modelyard.checkpoints.prompt_pictures import PromptPictures
from modelyard.datasets.labels import last_prompt
from modelyard.datasets.rows import HELD_OUT_FILE, TRAIN_FILE, read_rows
from modelyard.datasets.turns import is_trained

_BUNDLED = Path(__file__).with_name("passages.txt")
_COMPARED_EACH = 32
_LONGEST = 128
_MOST_ROWS = 4096
_LEAD_IN = 16
_COMPARED_EACH_PICTURE = 64
_CALIBRATION = Path(__file__).with_name("calibration.txt")
_CALIBRATION_PASSAGES = 24
_CALIBRATION_LENGTH = 96


@dataclass(frozen=True)
class Passage:
    ids: list[int]
    compared: int
    """The predictions that follow each of the last `compared` ids are compared."""
    pictures: PromptPictures | None = None


def choose_passages(
    encoder: ChatEncoder, dataset: Path | None, tokens: int, context_length: int
) -> tuple[list[Passage], str]:
    """Return passages with up to `tokens` predictions in all, and a description of their source for the report."""
    bundled = ((encoder.text(text), _LEAD_IN) for text in _BUNDLED.read_text("utf-8").split("\n\n"))
    candidates = chain(
        (("held-out", *row) for row in _rows(encoder, dataset, HELD_OUT_FILE)),
        (("bundled", *text) for text in bundled),
    )
    with_pictures, pictures = _picture_passages(encoder, dataset, tokens, context_length)
    tokens -= min(tokens // 2, sum(passage.compared for passage in with_pictures))
    passages: dict[tuple[int, ...], Passage] = {}
    sources: dict[str, None] = {}
    for source, ids, reply_start in candidates:
        ids = _shortened(ids[: reply_start + _COMPARED_EACH], min(_LONGEST, context_length - 2))
        if ids and tuple(ids) not in passages:
            passages[tuple(ids)] = passage = Passage(ids, min(_COMPARED_EACH, len(ids), tokens))
            sources[source] = None
            tokens -= passage.compared
        if not tokens:
            break
    return [*passages.values(), *with_pictures], f"{' and '.join(sources)} text{pictures}"


def _picture_passages(
    encoder: ChatEncoder, dataset: Path | None, tokens: int, context_length: int
) -> tuple[list[Passage], str]:
    """Replies to pictures, and what to add to the description. They are few, since a vision tower is slow."""
    if not encoder.sight:
        return [], ""

    def passages(turns: Iterable[tuple[list[Message], Message, list[Tool] | None]]) -> Iterator[Passage]:
        for prompt, reply, tools in turns:
            example = encoder.reply(prompt, [reply], tools)
            start = example.trained.index(True)
            ids = example.ids[:-1][: start + _COMPARED_EACH_PICTURE - 1]
            if len(ids) + 2 <= context_length:
                yield Passage(ids, len(ids) - start + 1, PromptPictures.of(encoder, prompt, tools, start))

    count = max(1, tokens // _COMPARED_EACH_PICTURE)
    if held_out := list(islice(passages(_replies_to_pictures(dataset)), count)):
        return held_out, ", and held-out pictures"
    drawn = list(passages([_drawn_picture()]))
    return drawn, ", and a drawn picture" if drawn else ""


def _replies_to_pictures(dataset: Path | None) -> Iterator[tuple[list[Message], Message, list[Tool] | None]]:
    """Yield each held-out row's first reply that follows a picture, with its prompt and its tools."""
    for row in _read(dataset, HELD_OUT_FILE):
        messages = _messages_of(row)
        for at, message in enumerate(messages):
            if is_trained(message) and picture_urls(messages[:at]):
                yield messages[:at], message, row.get("tools")
                break


def _drawn_picture() -> tuple[list[Message], Message, None]:
    """A question about a small sign, and its answer, which cannot be predicted without reading the sign."""
    from PIL import Image, ImageDraw

    lines = ["Harbour Ferry", "Boats leave at 9:40 and 16:15", "Adults 7.50, bicycles free"]
    picture = Image.new("RGB", (640, 256), "ivory")
    draw = ImageDraw.Draw(picture)
    draw.ellipse((520, 20, 610, 110), "red")
    draw.rectangle((0, 216, 640, 256), "blue")
    draw.multiline_text((24, 24), "\n".join(lines), "black", font_size=36, spacing=24)
    picture.save(file := io.BytesIO(), "PNG")
    question: Message = {
        "role": "user",
        "content": [
            picture_part(data_url(file.getvalue())),
            {"type": "text", "text": "What does this show?"},
        ],
    }
    answer = f'A sign that reads "{". ".join(lines)}". It has a red circle at the top right, and a blue band below.'
    return [question], {"role": "assistant", "content": answer}, None


def choose_texts(rule: TextRule, dataset: Path | None, count: int) -> tuple[list[str], str]:
    """Return up to `count` texts for a classifier, and a description of their source for the report."""
    if dataset is None:
        return _BUNDLED.read_text("utf-8").split("\n\n")[:count], "bundled text"
    rows: list[Any] = [
        row for file in (HELD_OUT_FILE, TRAIN_FILE) for row in islice(read_rows(dataset / file), _MOST_ROWS)
    ]
    return [rule.text(last_prompt(row["messages"])) for row in rows[:count]], "the dataset's text"


def calibration_passages(encoder: ChatEncoder, dataset: Path | None, context_length: int) -> list[list[int]]:
    """Choose the calibration passages.

    Up to half are training rows. The rest are bundled text, so that a narrow dataset does not skew the calibration.
    """
    length = min(_CALIBRATION_LENGTH, context_length)
    rows = _rows(encoder, dataset, TRAIN_FILE, _CALIBRATION_PASSAGES // 2)
    own = (_shortened(ids[: reply_start + length * 2 // 3], length) for ids, reply_start in rows)
    bundled = (encoder.text(text)[:length] for text in _CALIBRATION.read_text("utf-8").split("\n\n"))
    return list(islice(filter(None, chain(own, bundled)), _CALIBRATION_PASSAGES))


def _shortened(ids: list[int], length: int) -> list[int]:
    """Shorten the ids by cutting out the middle: models rely on their first tokens, and the reply is at the end."""
    start = length // 16
    return ids if len(ids) <= length else ids[:start] + ids[start - length :]


def _rows(
    encoder: ChatEncoder, dataset: Path | None, file: str, sample: int | None = None
) -> Iterator[tuple[list[int], int]]:
    """Yield each row's ids and the index at which its reply starts. `sample` takes that many rows, evenly spaced.

    Rows with pictures are left out.
    """
    rows: Iterable[Any] = (row for row in _read(dataset, file) if not picture_urls(_messages_of(row)))
    if sample:
        rows = list(rows)
        rows = rows[:: max(1, len(rows) // sample)][:sample]
    for row in rows:
        if "text" in row:
            yield encoder.text(row["text"][: 32 * _LONGEST]), _LEAD_IN
            continue
        for example in islice(encoder.examples(_messages_of(row), row.get("tools")), 1):
            yield example.ids, example.trained.index(True)


def _read(dataset: Path | None, file: str) -> Iterable[Any]:
    return islice(read_rows(dataset / file), _MOST_ROWS) if dataset and (dataset / file).exists() else ()


def _messages_of(row: Any) -> list[Message]:
    if "text" in row:
        return []
    return list(row.get("messages") or row["prompt"] + (row.get("chosen") or row["completion"]))
