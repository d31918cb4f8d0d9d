"""Reads a dataset's files into rows, and reports bad records and anything that is not trained on.

`check` reads a dataset in the same way as a submission does, without writing anything.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from modelyard.chat.config import PromptPart, digest, prompt_parts
from modelyard.chat.messages import message_text
from modelyard.core.errors import InputError
from modelyard.core.schema import Section, suggest
from modelyard.datasets.config import DatasetConfig, Layout, SharedPrompt
from modelyard.datasets.conversion import Features, prompt_of, rows_of
from modelyard.datasets.labels import ReplyTally, classifier_advice
from modelyard.datasets.layouts import ColumnFinder, is_metadata, kind_of
from modelyard.datasets.logs import CallReader
from modelyard.datasets.pictures import PictureColumns, PictureLoader, pictures_of
from modelyard.datasets.previews import PREVIEW_ROWS, thumbnails
from modelyard.datasets.records import GUESS, column_key, place, scan_records, with_paths
from modelyard.datasets.rows import ChatRow, Kind, Row
from modelyard.datasets.services import (
    best_thread,
    in_usual_shape,
    unwrapped,
    with_choices,
    with_other_names,
    with_trees_joined,
)
from modelyard.datasets.turns import is_message
from modelyard.datasets.values import (
    LIST_IN_A_CELL,
    BadRecordError,
    Extras,
    LeftOutError,
    RawRecord,
    is_blank,
    parsed,
)
from modelyard.store.sources.datasets import data_files, is_test_split

_LAYOUT_SAMPLE_RECORDS = 50
_NAMES_SHOWN = 20
_SPLIT_COLUMNS = ("split", "splits", "dataset_split", "data_split", "set", "partition", "ml_use")
_TEST_ROWS = "they are marked as test or validation data. To train on them, remove that mark."

_MAX_PROBLEMS = 1000
_PREVIEWED_RECORDS = 100

Teacher = Callable[[ChatRow], ChatRow | None]
"""Completes a row that has only a prompt. One that only takes note of the prompts returns None."""


class Problem(Section):
    file: str
    row: int
    """Counts the file's records from 1, leaving out the header and blank rows."""
    line: int | None
    message: str

    def __str__(self) -> str:
        return f"{place(self.file, self.row, self.line)}: {self.message}"


class Rejected(NamedTuple):
    problem: Problem
    record: Any


class _Reshaped(NamedTuple):
    raw: RawRecord
    fields: dict[str, Any]
    layout: Layout | None
    """The layout that this record fits, which may not be its file's."""
    extras: Extras
    fault: BadRecordError | None = None
    prompt: ChatRow | None = None
    """The chat to ask a teacher, if there is a teacher and the record has no reply."""
    unused: Mapping[str, Any] = {}
    """The columns that `prompt` leaves out."""
    pictures: list[str] | None = None
    """The addresses in its columns of pictures, or None if it has no such column."""


class _Omissions:
    """Collects what a file holds that is not trained on, so that a misspelt `system` is not silently dropped."""

    def __init__(self) -> None:
        self._columns: dict[str, None] = {}
        self._keys: set[str] = set()
        self._notes: Counter[str] = Counter()
        self._ties = 0
        self.left_out: Counter[str] = Counter()

    def add(self, unused: Mapping[str, Any], extras: Extras, is_tie: bool) -> None:
        self._ties += is_tie
        if unused and len(self._columns) <= _NAMES_SHOWN:
            self._columns |= dict.fromkeys(column[:40] for column in unused)
        if len(self._keys) <= _NAMES_SHOWN:
            self._keys |= extras.ignored_keys
        for note in extras.notes:
            self._notes[note] += 1

    def notes(self, name: str, layout: Layout | None) -> Iterator[str]:
        yield from (
            f"{name}: {count:,} rows are left out, since {why}" for why, count in self.left_out.items()
        )
        if self._ties:
            tie = f"{name}: {self._ties:,} rows give no pair, since their replies tie or are the same."
            yield tie + " `layout: openai` trains on each tree's best thread." * (layout == "message_tree")
        if self._columns:
            yield f"{name}: these columns are not used: {_listed(list(self._columns))}."
        if self._keys:
            yield f"{name}: these keys inside its turns are not used: {_listed(sorted(self._keys))}."
        yield from (f"{name}: in {count:,} rows, {note}" for note, count in sorted(self._notes.items()))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + " and more" * (len(names) > _NAMES_SHOWN)


class _SharedParts:
    """Finds the system prompt and the tools that all rows have in common."""

    def __init__(self) -> None:
        self._parts: dict[PromptPart, str] = {}
        self._tools: Any = None
        self._tools_length = self._rows = self._characters = 0

    def add(self, row: Mapping[str, Any]) -> None:
        if self._rows and not self._parts:
            return
        messages, tools = row.get("messages") or row.get("prompt", ()), row.get("tools")
        # Comparing the tools with the last row's is much quicker than writing them out again.
        same_tools = self._rows and tools == self._tools
        parts = prompt_parts(messages, None if same_tools else tools)
        if not same_tools:
            self._tools, self._tools_length = tools, len(parts.get("tools", ""))
        elif "tools" in self._parts:
            parts["tools"] = self._parts["tools"]
        self._parts = {
            part: text for part, text in parts.items() if not self._rows or text == self._parts.get(part)
        }
        self._rows += 1
        self._characters += self._tools_length + sum(
            len(message_text(turn))
            + sum(len(call["function"]["arguments"]) for call in turn.get("tool_calls", ()))
            for turn in (*messages, *row.get("chosen", ()), *row.get("completion", ()))
        )

    def summary(self) -> SharedPrompt:
        if not self._parts:
            return SharedPrompt()
        return SharedPrompt(
            digests={part: digest(text) for part, text in self._parts.items()},
            characters={part: len(text) for part, text in self._parts.items()},
            row_characters=self._characters // self._rows,
        )


class DatasetReader:
    """Yields each record's rows, or its rejection. Iterate over it only once, which also fills in its attributes."""

    def __init__(
        self,
        files: Mapping[str, Path],
        config: DatasetConfig,
        teacher: Teacher | None = None,
        loader: PictureLoader | None = None,
    ) -> None:
        self._files, self._config, self._teacher = files, config, teacher
        self.loader = loader or PictureLoader()
        self.pictures: set[str] = set()
        self._calls = CallReader(lambda: (each.value for each in self._read_ahead() if not each.fault))
        self._finder = ColumnFinder(config.columns)
        self._is_plain_text = config.layout == "text" or self._finder.named.keys() == {"text"}
        self._layouts: dict[str, Layout] = {}
        self._shared, self._replies = _SharedParts(), ReplyTally()
        self.records = 0
        self.notes: list[str] = []

    @property
    def layout(self) -> str:
        return ", ".join(dict.fromkeys(self._layouts.values())) or "unknown"

    @property
    def kind(self) -> Kind | None:
        return next(map(kind_of, self._layouts.values()), None)

    @property
    def labels(self) -> int | None:
        """How many replies there are, if a text classifier could learn them."""
        return None if self.pictures else self._replies.labels

    @property
    def shared(self) -> SharedPrompt:
        return self._shared.summary()

    def __iter__(self) -> Iterator[list[Row] | Rejected]:
        for name, path in self._files.items():
            yield from self._read(name, path)

    def raw_records(self) -> Iterator[RawRecord]:
        """The files' records with all of their columns, whether or not they can be trained on."""
        for name, path in self._files.items():
            yield from self._scan(name, path)

    def _read(self, name: str, path: Path) -> Iterator[list[Row] | Rejected]:
        scanned = self._scan(name, path)
        ahead = DatasetReader({name: path}, self._config).raw_records
        columns = PictureColumns(
            path,
            self.loader,
            self._config.columns.images,
            lambda: (each.value for each in ahead() if not each.fault),
        )
        records = (
            self._reshaped(raw, columns)
            for raw in scanned
            if raw.fault or not self._calls.is_joined(raw.value)
        )
        first = list(itertools.islice(records, _LAYOUT_SAMPLE_RECORDS))
        if not first and not any(DatasetReader({name: path}, self._config).raw_records()):
            raise InputError(f"{name} has no rows. Add some, or leave the file out.")
        layout, omissions = None, _Omissions()
        for row, record in enumerate(itertools.chain(first, records), start=1):
            self.records += 1
            try:
                if _is_test_row(record.raw) and self._has_training_rows:
                    raise LeftOutError(_TEST_ROWS)
                if record.fault:
                    raise record.fault
                sample = first if row <= len(first) else [record]
                if name not in self._layouts:
                    self._require_named_columns(name, sample)
                if record.prompt:
                    self._layouts.setdefault(name, "openai")
                    [prompt] = self.loader.load([record.prompt], record.pictures, path.parent)
                    rows = self._taught(prompt, record.extras)
                    omissions.add(record.unused, record.extras, is_tie=False)
                else:
                    layout = layout or self._decide_layout(name, sample)
                    rows = self._convert(layout, record, omissions)
                    rows = self.loader.load(rows, record.pictures if layout != "text" else None, path.parent)
            except LeftOutError as why:
                omissions.left_out[str(why)] += 1
                yield []
            except BadRecordError as fault:
                problem = Problem(file=name, row=row, line=record.raw.line, message=str(fault))
                yield Rejected(problem, record.raw.value)
            else:
                for each in rows:
                    self._shared.add(each)
                    self._replies.add(each)
                    self.pictures.update(pictures_of(each) if self.loader.latest else ())
                yield rows
        self.notes += omissions.notes(name, layout)

    @cached_property
    def _has_training_rows(self) -> bool:
        """Whether any row is not marked as test data. Someone who names only test data means to read it."""
        return any(not record.fault and not _is_test_row(record) for record in self._read_ahead())

    def _read_ahead(self) -> Iterator[RawRecord]:
        """All the records, from a reader of their own, so that no note is made twice."""
        return DatasetReader(self._files, self._config).raw_records()

    def _scan(self, name: str, path: Path) -> Iterator[RawRecord]:
        layout, suffix = self._config.layout, PurePath(name.lower().removesuffix(".gz")).suffix
        is_text = suffix in (".txt", ".text", ".md") if layout == "auto" else layout == "text"
        may_be_prose = is_text and suffix not in (".csv", ".tsv") and not self._finder.named
        encoding = None if self._config.encoding == "auto" else self._config.encoding or GUESS
        records = scan_records(path, name, self._finder.is_known, encoding, self.notes, may_be_prose)
        return records if layout == "text" or self._finder.named else with_trees_joined(records)

    def _reshaped(self, raw: RawRecord, picture_columns: PictureColumns) -> _Reshaped:
        """Give a record the usual column names, apart from the columns that the spec names."""
        fields, extras = raw.value, Extras()
        if raw.fault:
            return _Reshaped(raw, {}, None, extras, BadRecordError(raw.fault))
        try:
            if names := self._finder.named:
                fields = with_paths(fields, names.values())
                named = {f: key for key in fields for f, name in names.items() if column_key(key) == name}
                fields = unwrapped(fields, named.values())
            else:
                named, fields = {}, self._calls.chat_in(fields) or in_usual_shape(unwrapped(fields), extras)
            fields, pictures = (fields, None) if self._is_plain_text else picture_columns.take(fields)
            if not names.keys() & {"input", "chosen", "reply_a"}:
                fields = with_choices(
                    fields, named.get("prompt"), named.get("completion", named.get("label"))
                )
            layout = self._finder.layout_of(fields)
            if layout is None or (layout == "text" and len(fields) > 1 and self._may_guess()):
                kept = {key: fields[key] for key in named.values() if key in fields}
                other = with_other_names({key: fields[key] for key in fields if key not in kept}) | kept
                if fitting := self._finder.layout_of(other):
                    layout, fields = fitting, other
            if pictures and layout in (None, "text"):
                fields = self._finder.with_picture_as_prompt(fields, needs_reply=not self._teacher)
                layout = self._finder.layout_of(fields)
            if layout == "message_tree" and self._config.layout in ("openai", "sharegpt"):
                fields = {"messages": best_thread(fields[self._finder.find(fields)["prompt"][0]])}
            if self._teacher and (columns := self._finder.prompt_columns(fields)):
                features = Features(fields, columns, extras, bool(pictures))
                if prompt := prompt_of(features):
                    return _Reshaped(
                        raw, fields, None, extras, prompt=prompt, unused=features.unused(), pictures=pictures
                    )
        except BadRecordError as fault:
            return _Reshaped(raw, {}, None, extras, fault)
        return _Reshaped(raw, fields, layout, extras, pictures=pictures)

    def _taught(self, prompt: ChatRow, extras: Extras) -> list[Row]:
        if not (self._teacher and (row := self._teacher(prompt))):
            return []
        extras.notes.add(f"the reply is model-labelled, by {row['model_labelled_by']}.")
        return [row]

    def _may_guess(self) -> bool:
        """Whether a file with a `text` column may be more than plain text, since the spec does not say."""
        return self._config.layout != "text" and "text" not in self._finder.named

    def _convert(self, layout: Layout, record: _Reshaped, omissions: _Omissions) -> list[Row]:
        fields, own = record.fields, record.layout
        if self._config.layout == "auto":
            if own and own != "text" and kind_of(own) != kind_of(layout):
                raise BadRecordError(f"it is in the {own} layout, but the file is {layout}. Move it out.")
            if own in ("openai", "sharegpt") and layout != "text":
                layout = own
            elif layout == "alpaca" and self._finder.find(fields).get("prompt") == ["input"]:
                raise BadRecordError("it has no 'instruction', unlike the other rows. Add one.")
        features = Features(
            fields, self._finder.columns_for(layout, fields), record.extras, bool(record.pictures)
        )
        rows = rows_of(layout, features)
        if (unused := features.unused()) and layout != "text":
            features.refuse_media()
        omissions.add(unused if rows else {}, record.extras, is_tie=not rows)
        return rows

    def _require_named_columns(self, name: str, records: Sequence[_Reshaped]) -> None:
        sample = [record.fields for record in records if not record.fault]
        if (column := self._config.columns.images) and all(record.pictures is None for record in records):
            if self._is_plain_text:
                raise InputError(
                    f"{name} is read as plain text, which cannot have pictures. Name the text's column as the "
                    f"`completion`, as in `columns: {{images: {column}, completion: NAME}}`."
                )
            columns = list(dict.fromkeys(key for fields in sample for key in fields))
            raise InputError(f"{name} has no column {column!r} for the images. {suggest(column, columns)}")
        for feature, column in self._finder.named.items():
            if not any(self._finder.has(feature, fields) for fields in sample):
                columns = list(dict.fromkeys(key for fields in sample for key in fields))
                raise InputError(
                    f"{name} has no column {column!r} for the {feature}. {suggest(column, columns)}"
                )

    def _decide_layout(self, name: str, records: Sequence[_Reshaped]) -> Layout:
        sample = [record.fields for record in records if not record.fault and not record.prompt]
        layout = self._config.layout
        if layout == "auto":
            votes = Counter(record.layout for record in records if record.layout)
            if (
                set(votes) <= {"text", "classification"}
                and not self._finder.named
                and any(map(is_message, sample))
            ):
                raise InputError(
                    f"{name}: each row is one message, not a conversation. Put each conversation's messages "
                    "in one row, as a list under `messages`, or set `layout: text` to train on them as plain "
                    "text."
                )
            if not votes:
                columns = list(dict.fromkeys(key for fields in sample for key in fields))
                shown = ", ".join(repr(column[:40]) for column in columns[:20]) or "none"
                raise InputError(
                    f"{name}: no layout fits its columns ({shown}). If that is not the header, add one. "
                    "Otherwise say which column is which: `columns: {prompt: NAME, completion: NAME}` in the "
                    "spec, or --column prompt=NAME. If it has only prompts, set `teacher: MODEL`."
                )
            layout = votes.most_common(1)[0][0]
            if layout == "text" and self._may_guess():
                self._refuse_possible_labels(name, [each.fields for each in records if each.layout == "text"])
        if self._teacher and kind_of(layout) != "chat":
            raise InputError(
                f"{name} holds {kind_of(layout)} rows, but a teacher writes chats. Remove `teacher`."
            )
        for other, theirs in self._layouts.items():
            if kind_of(theirs) != kind_of(layout):
                raise InputError(
                    f"{name} holds {kind_of(layout)} rows, but {other} holds {kind_of(theirs)} rows. "
                    "One dataset takes one kind: train on them one after the other."
                )
        self._layouts[name] = layout
        if self._config.layout == "auto" and kind_of(layout) == "chat":
            self._note_listed_replies(name, sample)
        return layout

    def _refuse_possible_labels(self, name: str, sample: list[dict[str, Any]]) -> None:
        others = [
            key[:40]
            for fields in sample
            for key, value in fields.items()
            if key not in self._finder.find(fields)["text"] and not is_metadata(key) and not is_blank(value)
        ]
        if others:
            raise InputError(
                f"{name}: beside its text it has {_listed(list(dict.fromkeys(others)))}, which may be what the "
                f"model should reply. If so, say which: `columns: {{label: {others[0]}}}` in the spec, or "
                f"--column label={others[0]}. To train on the text alone, set `layout: text`."
            )

    def _note_listed_replies(self, name: str, sample: list[dict[str, Any]]) -> None:
        replies = [
            fields[column] for fields in sample for column in self._finder.find(fields).get("completion", [])
        ]
        if replies and all(isinstance(reply, str) and LIST_IN_A_CELL.match(reply) for reply in replies):
            self.notes.append(
                f"{name}: each reply is text that looks like a list, and is trained as that text. If they are "
                "ranked replies, set `layout: ranked`; to train on the first, name `COLUMN.0` as the completion."
            )


def _is_test_row(record: RawRecord) -> bool:
    """Whether a `split` column, or such a key in the row's metadata, marks it as test or validation data."""
    if record.fault:
        return False
    for key, value in record.value.items():
        if key == "metadata" and isinstance(inner := parsed(value), dict):
            if _is_test_row(RawRecord(None, inner)):
                return True
        elif column_key(key) in _SPLIT_COLUMNS:
            names = parsed(value)
            if any(is_test_split(str(one)) for one in (names if isinstance(names, list) else [names])):
                return True
    return False


# Checking a dataset


class CheckReport(Section):
    layout: str
    kind: Kind | None
    rows: int
    """Records read, good and bad."""
    bad_rows: int
    problems: list[Problem]
    """The first thousand problems."""
    shared: SharedPrompt
    labels: int | None
    """How many different replies there are, if they are a closed set."""
    pictures: int
    """How many different pictures the good rows have."""
    advice: list[str]
    """What would make a model of these rows faster."""
    files: list[str]
    notes: list[str]


def check(
    path: Path, config: DatasetConfig, limit: int | None = None, loader: PictureLoader | None = None
) -> CheckReport:
    """Check a file or a folder, or just its first `limit` records."""
    return check_files({str(file): file for file in data_files(path)}, config, limit, loader=loader)


def check_files(
    files: Mapping[str, Path],
    config: DatasetConfig,
    limit: int | None = None,
    teacher: Teacher | None = None,
    loader: PictureLoader | None = None,
) -> CheckReport:
    reader = DatasetReader(files, config, teacher, loader)
    problems: list[Problem] = []
    bad_rows = 0
    for outcome in itertools.islice(reader, limit):
        if isinstance(outcome, Rejected):
            bad_rows += 1
            if bad_rows <= _MAX_PROBLEMS:
                problems.append(outcome.problem)
    return CheckReport(
        layout=reader.layout,
        kind=reader.kind,
        rows=reader.records,
        bad_rows=bad_rows,
        problems=problems,
        shared=reader.shared,
        labels=reader.labels,
        pictures=len(reader.pictures),
        advice=list(filter(None, (classifier_advice(reader.labels), reader.shared.advice()))),
        files=list(files),
        notes=reader.notes,
    )


def first_rows(
    files: Mapping[str, Path], config: DatasetConfig, loader: PictureLoader
) -> list[tuple[Row, list[bytes]]]:
    """The first good rows, each with the thumbnails of its pictures."""
    outcomes = itertools.islice(DatasetReader(files, config, loader=loader), _PREVIEWED_RECORDS)
    rows = (row for outcome in outcomes if not isinstance(outcome, Rejected) for row in outcome)
    return [(row, thumbnails(row, loader.latest.__getitem__)) for row in itertools.islice(rows, PREVIEW_ROWS)]
