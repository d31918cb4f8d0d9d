"""A small client of OpenAI's routes, for our endpoints and for judges."""

import json
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import httpx

from modelyard.chat.messages import Message
from modelyard.core.errors import ModelyardError, TransientError
from modelyard.core.redaction import redact
from modelyard.evaluation.agreement import as_text, has_reasoning

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, 529)
_LONGEST_WAIT = 30.0
_REASONING_TOKENS = 2048


class BusyError(TransientError):
    """The server asked to be tried again later."""

    retry_after: float | None = None


class RefusedError(ModelyardError):
    """The server will not take this request, however often it is sent."""


class ChatTarget(NamedTuple):
    url: str
    key: str | None
    model: str


class Reply(NamedTuple):
    text: str
    reasoned: bool
    cut: bool
    """It ran into a limit on tokens."""


def bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def is_secure(url: str) -> bool:
    """Whether the environment's proxy and certificates apply. They are for the outside world, not for an endpoint."""
    return url.startswith("https://")


def sent_events(response: httpx.Response) -> Iterator[dict[str, Any]]:
    """The JSON events of a streamed answer."""
    pending = b""
    # Not `iter_lines`, which also breaks at the Unicode line separators that a reply may hold.
    for received in response.iter_bytes():
        *lines, pending = (pending + received).split(b"\n")
        yield from (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))


class Client:
    """A client of one server, which messages call `name`. Safe to share between threads."""

    def __init__(self, http: httpx.Client, name: str, secret: str | None = None) -> None:
        self._http = http
        self._name = name
        self._secret = secret

    @classmethod
    def of_endpoint(cls, url: str, timeout: float = 600, key: str | None = None) -> Self:
        http = httpx.Client(
            base_url=url.rstrip("/").removesuffix("/v1") + "/v1",
            headers=bearer(key),
            timeout=timeout,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=is_secure(url),
        )
        return cls(http, "The endpoint", key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def served_model(self) -> str:
        with self.request("GET", "models") as response:
            response.read()
            return str(response.json()["data"][0]["id"])

    def chat(self, messages: Sequence[Message], *, attempts: int = 1, **parameters: Any) -> str:
        """The reply's text. Transient errors are tried again, with backoff, up to `attempts` in all."""
        return self._reply(messages, attempts, parameters).text

    def answer(
        self, messages: Sequence[Message], *, max_tokens: int | None, attempts: int, **parameters: Any
    ) -> Reply:
        """A reply for scoring. `max_tokens` is meant for the answer, so if reasoning used it up, it asks with more.

        Without `max_tokens` the model's own limit applies, as it does for callers.
        """
        reply = self._reply(messages, attempts, parameters | {"max_tokens": max_tokens})
        if max_tokens and reply.reasoned and reply.cut:
            reply = self._reply(
                messages, attempts, parameters | {"max_tokens": max_tokens + _REASONING_TOKENS}
            )
            if not reply.text:
                raise RefusedError(
                    f"The model reasoned, but gave no answer within {_REASONING_TOKENS:,} more tokens."
                )
        return reply

    @contextmanager
    def request(
        self, method: str, route: str, body: Mapping[str, Any] | None = None
    ) -> Iterator[httpx.Response]:
        """A successful response, still to be read. Faults in reading or unpacking it are explained too."""
        try:
            with self._http.stream(method, route, json=body) as response:
                if not response.is_success:
                    response.read()
                    raise self._failure(response)
                yield response
        except httpx.TimeoutException:
            raise TransientError(f"{self._name} gave no answer in {self._http.timeout.read:g} s.") from None
        except httpx.HTTPError as error:
            cause = self._safe(str(error) or type(error).__name__)
            raise TransientError(f"{self._name} at {self._http.base_url} is not answering: {cause}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ModelyardError(f"{self._name}'s answer to /{route} is not in OpenAI's format.") from None

    def _reply(self, messages: Sequence[Message], attempts: int, parameters: Mapping[str, Any]) -> Reply:
        for attempt in range(attempts - 1):
            try:
                return self._reply_once(messages, parameters)
            except TransientError as error:
                asked = error.retry_after if isinstance(error, BusyError) else None
                wait = 0.5 * 2**attempt if asked is None else asked
                time.sleep(min(wait, _LONGEST_WAIT) * random.uniform(1, 1.5))
        return self._reply_once(messages, parameters)

    def _reply_once(self, messages: Sequence[Message], parameters: Mapping[str, Any]) -> Reply:
        given = {name: value for name, value in parameters.items() if value is not None}
        with self.request("POST", "chat/completions", {"messages": messages, **given}) as response:
            response.read()
            completion = response.json()
            choice, usage = completion["choices"][0], completion.get("usage") or {}
            text = as_text(choice["message"], had_tools="tools" in given)
            cut = choice.get("finish_reason") == "length"
            # An API that hides its reasoning may count those tokens, or only return nothing at the limit.
            hidden = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or (
                cut and not text
            )
            return Reply(text, has_reasoning(choice["message"]) or bool(hidden), cut)

    def _failure(self, response: httpx.Response) -> ModelyardError:
        try:
            detail = str(response.json()["error"]["message"])
        except (ValueError, LookupError, TypeError):
            detail = response.text or response.reason_phrase
        message = f"{self._name} answered {response.status_code}: {self._safe(detail)}"
        if response.status_code in (400, 413, 422):
            return RefusedError(message)
        if response.status_code not in _TRANSIENT_STATUSES:
            return ModelyardError(message)
        if response.status_code != 429:
            return TransientError(message)
        busy = BusyError(message)
        if (seconds := response.headers.get("retry-after", "")).isdecimal():
            busy.retry_after = float(seconds)
        return busy

    def _safe(self, text: str) -> str:
        return redact(text.replace(self._secret, "[redacted]") if self._secret else text)[:400].strip()
