"""Runs a chat template as transformers does, in Jinja's sandbox and with limits on its time and memory.

A template is untrusted code, and Jinja's sandbox bounds neither time nor memory. So every loop, call, filter and
operator is charged to a budget for the render. One that can multiply its input, such as `*` or `replace`, is charged
before it runs.
"""

import json
import re
import time
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Sequence, ValuesView
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache, wraps
from itertools import islice
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from modelyard.chat.messages import Tool
from modelyard.core.errors import InputError

_SECONDS, _SECONDS_PER_MESSAGE = 0.5, 0.005
_SECONDS_PER_PAIR = 0.00002  # Gemma 4's template looks at every other message for each one
_ONE_VALUE, _ALL_VALUES = 1_000_000, 40_000_000
"""The limits in characters on one value and on all values. A multiple of the conversation's size is added to each."""
_ITEM = 32  # the characters that each item of a list is charged as
_DEEPEST = 50
_WIDEST_INTEGER = 4096  # bits

# Operations whose result or running time can be far larger than their input, grouped by how that is estimated.
_PADS = {"center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"}
_FORMATS = {"%", "format", "format_map", "strftime_now"}
_PER_ITEM = {"join", "expandtabs", "translate", "wordwrap"}
_QUADRATIC = {"urlize", "striptags", "pprint", "encode", "sum"}
_STRIPS = {"strip", "lstrip", "rstrip", "trim"}
_OTHERS = {"*", "**", "replace", "indent", "tojson", "list", "sort"}
_MULTIPLYING = _PADS | _FORMATS | _PER_ITEM | _QUADRATIC | _STRIPS | _OTHERS

_MOST_TOKENS = 12_000  # compiling takes time too; the longest of TRL's templates has 3,000
_LONGEST_SOURCE = 201_000  # the longest that a spec allows, plus room for a start token before it


# The budget of a render


class _OverBudgetError(Exception):
    """A render has passed one of its limits, which the message names."""


class _Budget:
    def __init__(self, messages: int, size: int) -> None:
        self.one_value = _ONE_VALUE + 8 * size
        self._all_values = self._left = _ALL_VALUES + 32 * size
        self._seconds = _SECONDS + _SECONDS_PER_MESSAGE * messages + _SECONDS_PER_PAIR * messages**2
        self._began = self._checked = time.thread_time()
        self._steps = 0
        self._longest_pause = 0.0

    def charge(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            raise _OverBudgetError(f"makes more than its limit of {self._all_values:,} characters")
        self._steps += 1
        if self._steps % 16 == 0 or characters > 10_000:
            now = time.thread_time()
            # The longest pause is not counted: in a process with torch, one garbage collection can exceed the limit.
            self._longest_pause, self._checked = max(self._longest_pause, now - self._checked), now
            if now - self._began - self._longest_pause > self._seconds:
                raise _OverBudgetError(f"runs for more than its limit of {self._seconds:.1f} s of CPU time")


_budget: ContextVar[_Budget] = ContextVar("budget")


@contextmanager
def _budget_for(messages: Sequence[Any], *other_inputs: Any) -> Iterator[None]:
    """Opens the budget of one render. It grows with the conversation."""
    token = _budget.set(_Budget(len(messages), _size([messages, *other_inputs], _ALL_VALUES)))
    try:
        yield
    finally:
        _budget.reset(token)


class _BoundedEnvironment(ImmutableSandboxedEnvironment):
    """A sandbox whose templates must be compiled by `bounded` and rendered inside `_budget_for`."""

    intercepted_binops = frozenset(("+", "-", "*", "//", "**", "%"))

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)  # the optimizer would run filters while compiling
        del self.globals["lipsum"]
        self.filters = {
            name: _charged_filter(name, each) for name, each in {**self.filters, **filters}.items()
        }
        self.filters["made"] = pass_context(lambda _, value: _made(value))
        self.filters["copied"] = pass_context(lambda _, value: _copied(value))

    def bounded(self, tree: nodes.Template) -> nodes.Template:
        charged: nodes.Template = _Charges().visit(tree)
        charged.set_environment(self)
        return charged

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _charge_ahead(operator, left, [right])
        return _made(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        name, owner = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        args = tuple(list(each) if name == "join" and isinstance(each, Iterator) else each for each in args)
        given = [*args, *(value for key, value in kwargs.items() if not key.endswith("_vars"))]
        if given and name in ("join", "strftime_now"):
            _charge_ahead(name, given[0], [owner])
        else:
            _charge_ahead(name, owner, given)
        return _made(super().call(context, function, *args, **kwargs))


class _Charges(NodeTransformer):
    """Adds a charge to each node that the environment has no hook for."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        match node:
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_with_filter("copied", nodes.Const(None))))
                node.test = node.test and _with_filter("copied", node.test)
            case nodes.Output() | nodes.Concat():
                node.nodes = [_with_filter("made", each) for each in node.nodes]
            case (
                nodes.Test(args=[], kwargs=[], dyn_args=None)
                | nodes.Compare(ops=[nodes.Operand(op="eq" | "ne", expr=nodes.Const())])
            ):
                return node  # these are most of a template, and quick whatever they are given
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _with_filter("made", node)
        if isinstance(node, nodes.Concat):
            return _with_filter("made", node)
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        return (
            _with_filter("copied", node) if is_slice or isinstance(node, nodes.Compare | nodes.Test) else node
        )


def _with_filter(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno or 1)


def _charged_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    at = int(hasattr(function, "jinja_pass_arg"))  # such a filter gets Jinja's context before its value

    @wraps(function)
    def charged(*args: Any, **kwargs: Any) -> Any:
        value = list(args[at]) if isinstance(args[at], Iterator) and name in ("join", "sum") else args[at]
        named = (kwargs[key] for key in sorted(kwargs, reverse=True))  # `old` before `new`, for `replace`
        _charge_ahead(name, value, [*args[at + 1 :], *named])
        return _made(function(*args[:at], value, *args[at + 1 :], **kwargs))

    return charged


def _charge_ahead(name: str, subject: Any, arguments: list[Any]) -> None:
    """Charges in advance for the largest possible result of an operation that can multiply its input."""
    if name not in _MULTIPLYING:
        return
    budget = _budget.get()

    def size(value: Any) -> int:
        return _size(value, budget.one_value)

    def widest() -> int:
        flat = [item for each in arguments for item in (each if isinstance(each, tuple) else [each])]
        flat += [item for each in arguments if isinstance(each, dict) for item in each.values()]
        return max((abs(each) if isinstance(each, int) else size(each) for each in flat), default=0)

    most = 0
    if name == "*":
        for count, repeated in ((subject, arguments[0]), (arguments[0], subject)):
            most += max(count, 0) * size(repeated) if isinstance(count, int) else 0
    elif name == "**":
        most = _ALL_VALUES**2 if abs(arguments[0]) > _WIDEST_INTEGER // 16 else 0
    elif name in _PADS:
        most = widest() * (
            _ITEM if name in ("batch", "slice") else _ALL_VALUES // 100 if name == "round" else 1
        )
    elif name in _FORMATS and isinstance(subject, str):
        widths = (int(digits[:12]) for digits in re.findall(r"[1-9]\d*", subject))
        most = (subject.count("%") + subject.count("{")) * (widest() + max(widths, default=0))
    elif name == "replace" and arguments:
        most = str(subject).count(str(arguments[0])) * widest()
    elif name in ("list", "sort") and isinstance(subject, str):
        most = len(subject) * _ITEM
    elif name == "indent":
        most = len(str(subject).splitlines() or "-") * widest()
    elif name == "tojson" and arguments:
        most = size(subject) // 4 * widest()
    elif name in _STRIPS and arguments:
        most = size(subject) // 1000 * widest()  # a measure of time: each character is looked up
    elif name in _PER_ITEM and hasattr(subject, "__len__"):
        most = len(subject) * widest()
    elif name in _QUADRATIC:
        most = (size(subject) // 8) ** 2
    if most:
        budget.charge(most)


def _made(value: Any) -> Any:
    """Charges the size of a newly built value, and returns the value."""
    budget = _budget.get()
    size = len(value) if type(value) is str else _size(value, budget.one_value)
    if size > budget.one_value:
        raise _OverBudgetError(f"makes a value larger than its limit of {budget.one_value:,} characters")
    budget.charge(size)
    return value


def _copied(value: Any) -> Any:
    """Charges a step, and the copy that a slice is. Its items are shared with the original."""
    _budget.get().charge(len(value) if isinstance(value, str | bytes | list | tuple) else 0)
    return value


def _size(value: Any, enough: int, depth: int = 0) -> int:
    """About how many characters the value has when written out. The count stops once it is over `enough`."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, int) and value.bit_length() > _WIDEST_INTEGER:
        raise _OverBudgetError(f"makes a number larger than its limit of {_WIDEST_INTEGER} bits")
    if not isinstance(value, list | tuple | dict | set | ItemsView | KeysView | ValuesView):
        return 0
    if depth > _DEEPEST:
        raise _OverBudgetError(f"meets a value nested deeper than its limit of {_DEEPEST} levels")
    total = 0
    for item in (*value, *value.values()) if isinstance(value, dict) else value:
        total += _ITEM + _size(item, enough - total, depth + 1)
        if total > enough:
            break
    return total


# Compiling and rendering a template


class TemplateLimitError(InputError):
    """A template has exceeded a limit on its work. Unlike a refusal, this does not mean that the chat is invalid."""


class ChatTemplate:
    """A compiled template. `tokens` are the tokenizer's named ones, and `variables` the user's."""

    def __init__(
        self, source: str, tokens: Mapping[str, str], origin: str, variables: Mapping[str, Any] | None = None
    ) -> None:
        self.source = source
        self.origin = origin
        self.variables = dict(variables or {})
        self.needs_parts = False
        """Whether it takes a message's content only as a list of parts, as some models that see do."""
        self._tokens = tokens
        try:
            self._template, self.names_read = _compile(source)
        except jinja2.TemplateSyntaxError as error:
            problem = f"is not valid Jinja, at its line {error.lineno}: {error.message}"
        except (RecursionError, SyntaxError, MemoryError):
            problem = "is nested deeper than Python's limit."
        except (_OverBudgetError, ValueError) as error:
            problem = f"{str(error)[:200]}."
        else:
            return
        raise InputError(f"{origin} {problem} Fix it, or set 'template' to chatml or alpaca.")

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: list[Tool] | None = None,
        *,
        open_reply: bool,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The text of a conversation. `variables` are a request's, and override the template's own."""
        given = {**self.variables, **(variables or {})}
        if self.needs_parts:
            messages = [
                {**turn, "content": [{"type": "text", "text": turn["content"]}]}
                if isinstance(turn["content"], str)
                else turn
                for turn in messages
            ]
        try:
            with _budget_for(messages, tools, given):
                return self._template.render(
                    {**given, **self._tokens},
                    messages=messages,
                    tools=tools or None,
                    documents=None,
                    add_generation_prompt=open_reply,
                )
        except _OverBudgetError as error:
            raise TemplateLimitError(
                f"{self.origin} {error} on this conversation. Simplify the one or the other."
            ) from None
        except Exception as error:  # a template can fail in any way that Python can
            raise InputError(
                f"{self.origin} refuses this conversation: {str(error)[:300].rstrip('.')}. "
                "Change the conversation, or set 'template' to another one."
            ) from None


@lru_cache(maxsize=8)
def _compile(source: str) -> tuple[jinja2.Template, frozenset[str]]:
    """The template, and the names of the variables that it reads."""
    if len(source) > _LONGEST_SOURCE:
        raise _OverBudgetError("is over the limit of 200,000 characters")
    environment = _environment()
    tokens = (kind for _, kind, _ in environment.lex(source) if kind != "whitespace")
    if any(islice(tokens, _MOST_TOKENS, None)):
        raise _OverBudgetError(f"is over the limit of {_MOST_TOKENS:,} Jinja tokens")
    tree = environment.parse(source)
    names = frozenset(node.name for node in tree.find_all(nodes.Name) if node.ctx == "load")
    return environment.from_string(environment.bounded(tree)), names


class _GenerationBlocks(Extension):
    """Accepts `{% generation %}`, which shows transformers where the replies are, and ignores it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """A namespace without names such as `__html__`, which filters call without asking the sandbox."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold {name!r}")
        super().__setitem__(name, value)

    def __repr__(self) -> str:
        return "<Namespace>"  # what it holds is not counted in its size


class _Dict:
    """Stands in for `dict`, so that a template never holds a class."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


def _environment() -> _BoundedEnvironment:
    environment = _BoundedEnvironment(
        {"tojson": _to_json},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_GenerationBlocks, loopcontrols],
    )
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=strftime_now,
        namespace=lambda *args, **kwargs: _Namespace(*args, **kwargs),
        dict=_Dict(),
    )
    return environment


def strftime_now(layout: str) -> str:
    return datetime.now().strftime(layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter as transformers defines it. Jinja's own escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
