"""Detects a record's layout from its columns, and finds which column holds which feature."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from modelyard.datasets.config import Columns, Layout
from modelyard.datasets.content import ONLY_PICTURES, PICTURE_COLUMNS
from modelyard.datasets.records import column_key
from modelyard.datasets.rows import Kind
from modelyard.datasets.services import is_tree
from modelyard.datasets.values import BadRecordError, is_blank, looks_like_list

_LISTS_OF_REPLIES = ("responses", "replies", "outputs", "completions")
_SINGULAR_SCORE_NAMES = ("score", "rating", "reward", "rank")
# In order of preference: a label's name, then its number, then a column that may only describe the row.
_CLASS_TIERS = (
    ("label_text", "label_name"),
    ("label", "labels"),
    ("category", "class", "intent", "sentiment", "topic"),
)
CLASS_COLUMNS = tuple(name for tier in _CLASS_TIERS for name in tier)
_METADATA = re.compile(
    r"(?:.*_)?(?:(?:uu)?id|idx|index|unnamed.*|ur[il]|link|title|source|author|license|date|time|timestamp|year"
    r"|created|added|updated|version|meta|metadata|lang|language|path|file|filename|dump|count|length|split)"
    r"(?:[_.].*)?"
)
_USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation", "dialogue", "dialog", "chat"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history", "chat_history"),
    "prompt": ("instruction", "prompt", "question", "query", "user", "human", "q", "问题", "指令"),
    "input": ("input", "context"),
    "completion": (
        *("output", "completion", "response", "answer", "reply", "assistant", "a", "回答", "答案"),
        *_LISTS_OF_REPLIES,
    ),
    "expected": (
        *("expected", "expected_output", "expected_answer", "expected_response"),
        *("ideal", "ground_truth", "correct_answer"),
    ),
    "text": ("text", "content"),
    "chosen": ("chosen", "chosen_response", "response_chosen", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "non_preferred_output"),
    "scores": ("scores", "ratings", "rewards", "score", "rating", "reward"),
    "ranks": ("ranks", "rank"),
    "winner": (
        "winner",
        "label",
        "preference",
        "preferred",
        "better",
        "choice",
        "chosen",
        "better_response_id",
    ),
    "label": ("label", "kto_tag", "desirable", "is_good"),
    "tools": ("tools", "functions"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
}
GOOD_LABELS = ("true", "1", "+1", "yes", "y", "good", "positive", "desirable", "thumbs_up", "up", "👍")
BAD_LABELS = ("false", "0", "-1", "no", "n", "bad", "negative", "undesirable", "thumbs_down", "down", "👎")
_THUMB_COLUMNS = ("up", "thumb", "thumbs", "thumbs_up", "thumb_up", "liked", "good", "is_desirable")
_FEEDBACK_COLUMNS = ("feedback", "rating", "vote")
_ALL_USUAL_NAMES = {name for names in _USUAL_NAMES.values() for name in names} | set(CLASS_COLUMNS)
_NUMBERED_REPLY = re.compile(r"(?:output|response|reply|answer|completion|conversation)_?([0-9ab])")

_CONTEXT = ("system", "history", "messages", "prompt", "input", "tools")
_EXCHANGE = ("system", "history", "prompt", "input", "completion", "tools", "reasoning")
_REPLY_FEATURES = ("completion", "expected", "chosen", "rejected", "reply_a", "label")
_FEATURES: dict[Layout, tuple[str, ...]] = {
    "alpaca": _EXCHANGE,
    "prompt_completion": _EXCHANGE,
    "question_answer": _EXCHANGE,
    "classification": ("system", "prompt", "input", "text", "label"),
    "sharegpt": ("system", "messages", "completion", "tools", "reasoning"),
    "openai": ("system", "messages", "completion", "tools", "reasoning"),
    "text": ("text",),
    "chosen_rejected": (*_CONTEXT, "chosen", "rejected"),
    "ranked": (*_CONTEXT, "completion", "scores", "ranks"),
    "comparison": (*_CONTEXT, "reply_a", "reply_b", "winner"),
    "labelled": (*_CONTEXT, "completion", "label", "reasoning"),
    "message_tree": ("prompt",),
}
_KINDS: dict[Layout, Kind] = {
    "text": "text",
    "chosen_rejected": "preference",
    "ranked": "preference",
    "comparison": "preference",
    "labelled": "labelled",
    "message_tree": "preference",
}


def kind_of(layout: Layout) -> Kind:
    return _KINDS.get(layout, "chat")


def is_metadata(column: str) -> bool:
    """Whether a column's name shows that it only describes its row, and holds nothing to train on."""
    return len(column) < 200 and _METADATA.fullmatch(column_key(column)) is not None


class ColumnFinder:
    """Finds the columns for each feature: the one that the spec names, or else those with a usual name."""

    def __init__(self, columns: Columns) -> None:
        given = columns.model_dump(exclude={"images"})  # pictures go with any layout
        self.named = {feature: column_key(name) for feature, name in given.items() if name}
        self._picture_columns = (*PICTURE_COLUMNS, column_key(columns.images or "images"))
        self._found: dict[tuple[str, ...], dict[str, list[str]]] = {}

    def is_known(self, cell: str) -> bool:
        key = column_key(cell)
        usual = len(key) > 1 and (key in _ALL_USUAL_NAMES or _NUMBERED_REPLY.fullmatch(key))
        return bool(usual) or key in self.named.values() or key in self._picture_columns

    def find(self, fields: Mapping[str, Any]) -> dict[str, list[str]]:
        keys = tuple(fields)
        if keys not in self._found:
            if len(self._found) > 1000:
                self._found.clear()
            self._found[keys] = self._match(keys)
        found = self._found[keys]
        for feature in ("scores", "ranks"):
            if feature in found and feature not in self.named:
                # A single number rates the whole row, and does not rank its replies.
                lists = [
                    key
                    for key in found[feature]
                    if key not in _SINGULAR_SCORE_NAMES or not _is_number(fields[key])
                ]
                found = {name: columns for name, columns in (found | {feature: lists}).items() if columns}
        if "thumb" in found and "label" not in found:
            # Only the value shows whether this is a thumb, or a count of votes, a star rating or a comment.
            thumbs = [key for key in found["thumb"] if _is_thumb(key, fields[key])]
            found = found | {"label": thumbs} if thumbs else found
        return found

    def _match(self, keys: tuple[str, ...]) -> dict[str, list[str]]:
        free = {key: column_key(key) for key in keys if column_key(key) not in self.named.values()}
        found = {
            feature: [key for key in free if free[key] in names] for feature, names in _USUAL_NAMES.items()
        }
        found["thumb"] = [key for key in free if free[key] in (*_THUMB_COLUMNS, *_FEEDBACK_COLUMNS)]
        numbered = sorted((match[1], key) for key in free if (match := _NUMBERED_REPLY.fullmatch(free[key])))
        found["reply_a"] = [key for _, key in numbered[:1]]
        found["reply_b"] = [key for _, key in numbered[1:]]
        tiers = ([key for key in free if free[key] in tier] for tier in _CLASS_TIERS)
        found["class"] = next(filter(None, tiers), [])
        for feature, name in self.named.items():
            found[feature] = [key for key in keys if column_key(key) == name]
        if "label" in self.named:
            found["class"] = found["label"]
        if "completion" in self.named:
            found["expected"] = []
        elif not found["completion"]:
            found["completion"], found["expected"] = found["expected"], []
        # Columns `a` and `b` are two replies. If there is also a `c`, they are multiple-choice options.
        if found["winner"] and not found["reply_b"] and free.keys() & {"a", "b", "c"} == {"a", "b"}:
            found["reply_a"], found["reply_b"] = ["a"], ["b"]
        if "prompt" not in self.named and "input" not in self.named:
            inputs = sorted(found["input"], key=lambda key: free[key] != "input")
            # If there is an `input` column, `user` may hold the asker's name, so either could be the prompt.
            if not found["prompt"] or ("input" in inputs and set(found["prompt"]) <= {"user", "human"}):
                found["prompt"], found["input"] = inputs[:1] + found["prompt"], inputs[1:]
        # A text that has a reply is a prompt, unless the spec names it as plain text and names no reply.
        is_plain = "text" in self.named and "completion" not in self.named
        if found["completion"] and not (found["prompt"] or found["messages"] or is_plain):
            found["prompt"], found["text"] = found["text"], []
        return {feature: columns for feature, columns in found.items() if columns}

    def layout_of(self, fields: Mapping[str, Any]) -> Layout | None:
        found = self.find(fields)
        if self.named:
            # The columns that the spec names take priority over any others in the file.
            named = {
                "prompt" if feature == "text" and "text" not in found else feature for feature in self.named
            }
            if named == {"text"}:
                return "text"
            layouts = _layouts_of(found, fields, named)
            return next((layout for layout in layouts if named <= set(_FEATURES[layout])), None)
        return next(iter(_layouts_of(found, fields, ())), None)

    def has(self, feature: str, fields: Mapping[str, Any]) -> bool:
        """Whether a record has the column that the spec names for this feature."""
        return self.named[feature] in map(column_key, fields)

    def with_picture_as_prompt(self, fields: dict[str, Any], *, needs_reply: bool) -> dict[str, Any]:
        """Give a record that has no prompt, such as a scan with its transcript, its pictures alone as one."""
        found = self.find(fields)
        if found.keys() & {"prompt", "messages", "chosen"} or found.keys() >= {"text", "class"}:
            return fields
        if "text" in found and not needs_reply:
            return fields
        reply = None if found.keys() & {"completion", "class"} else found.get("text", ["caption"])[0]
        return {"completion" if key == reply else key: value for key, value in fields.items()} | {
            "prompt": ONLY_PICTURES
        }

    def prompt_columns(self, fields: Mapping[str, Any]) -> dict[str, str] | None:
        """The columns of a record's prompt, or None if another column holds its reply."""
        found = self.find(fields)
        replies = [key for feature in _REPLY_FEATURES for key in found.get(feature, ())]
        # Beside a prompt, `category` only groups the rows.
        replies += [key for key in found.get("class", ()) if "text" in found or key != "category"]
        if not all(is_blank(fields[key]) for key in replies):
            return None
        columns = self.columns_for("labelled", fields)
        if "text" in found:
            columns.setdefault("input" if "prompt" in columns else "prompt", found["text"][0])
        return columns

    def columns_for(self, layout: Layout, fields: Mapping[str, Any]) -> dict[str, str]:
        found, chosen = self.find(fields), {}
        for feature in _FEATURES[layout]:
            columns = found.get(feature)
            if layout == "classification" and feature == "label":
                columns = found.get("class") or found.get("completion")
            elif feature == "completion" and "expected" in found and _FEATURES[layout] is _EXCHANGE:
                # If there is also an expected answer, the reply may be an old model's mistake.
                columns = found[feature] + found["expected"]
            if columns and len(columns) > 1:
                columns = [column for column in columns if not is_blank(fields[column])] or columns[:1]
            if columns and len(columns) > 1:
                raise BadRecordError(
                    f"both {columns[0]!r} and {columns[1]!r} could be the {feature}. Say which, as in "
                    f"`columns: {{{feature}: {columns[0]}}}`."
                )
            if columns:
                chosen[feature] = columns[0]
        return chosen


def _layouts_of(
    found: dict[str, list[str]], fields: Mapping[str, Any], named: Collection[str]
) -> list[Layout]:
    """List every layout that fits a record, the most specific first."""
    if "prompt" in found and is_tree(fields[found["prompt"][0]]):
        return ["message_tree"]
    layouts: list[Layout] = []
    exchange = "prompt" in found and "completion" in found
    if "reply_b" in found and "rejected" not in found:
        layouts.append("comparison")
    if "chosen" in found or "rejected" in found:
        layouts.append("chosen_rejected")
    if "completion" in found and (exchange or "messages" in found):
        column = found["completion"][0]
        # Under another name, such as `answer`, a list is as likely to hold several right answers.
        listed = fields[column] if column == "output" or "completion" in named else None
        is_list = isinstance(listed, list) and len(listed) > 1 and isinstance(listed[0], str)
        score_columns = (*found.get("scores", ()), *found.get("ranks", ()))
        has_scores = any(
            key not in _SINGULAR_SCORE_NAMES or looks_like_list(fields[key]) for key in score_columns
        )
        if is_list or column in _LISTS_OF_REPLIES or (has_scores and looks_like_list(fields[column])):
            layouts.append("ranked")
    if "label" in found and (exchange or "messages" in found):
        layouts.append("labelled")
    if "messages" in found:
        turns = fields[found["messages"][0]]
        layouts.append("sharegpt" if _is_sharegpt(turns) else "openai")
    if exchange:
        names = {found["prompt"][0], found["completion"][0]}
        if "instruction" in names:
            layouts.append("alpaca")
        else:
            layouts.append("question_answer" if names & {"question", "answer"} else "prompt_completion")
    if "class" in found and _is_classified(found, fields, named):
        layouts.append("classification")
    if "text" in found:
        layouts.append("text")
    return layouts


def _is_classified(found: dict[str, list[str]], fields: Mapping[str, Any], named: Collection[str]) -> bool:
    if "prompt" not in found or "label" in named:
        return "text" in found or "prompt" in found
    if "text" in found:  # the text may be the prompt's reply, and the label a verdict on it
        return "text" in named
    # A column with an unknown name may also be the reply, so all columns must be known.
    known = {
        key for feature in ("system", "prompt", "input", "class", "label") for key in found.get(feature, ())
    }
    return all(key in known or is_metadata(key) for key in fields)


def _is_thumb(column: str, value: Any) -> bool:
    word = str(value).strip().lower().replace(" ", "_")
    is_verdict = word in GOOD_LABELS or word in BAD_LABELS
    return is_verdict and (column_key(column) in _THUMB_COLUMNS or not _is_number(word))


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def _is_sharegpt(turns: object) -> bool:
    if isinstance(turns, list) and turns:
        return isinstance(turns[0], dict) and "from" in turns[0]
    return isinstance(turns, str) and re.match(r"""\s*\[\s*\{\s*["'](from|value)\b""", turns) is not None
