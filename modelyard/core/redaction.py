"""Makes text safe to log, store or show: removes secrets, and keeps spreadsheets from running it as a formula."""

import errno
import os
import re
import unicodedata

from modelyard.core.errors import ModelyardError

_HIDDEN = "[redacted]"
_SECRET_VARIABLE = re.compile(r"(TOKEN|SECRET|PASSWORD|_KEY)$")
_PATTERNS = (
    re.compile(r"(https?://[^\s?'\"]+\?)[^\s'\")]+"),  # signed addresses keep their secret in the query
    re.compile(r"((?<![^\s'\"])/[^\s?'\"]*\?)[\w.-]+=[^\s'\")]+"),  # urllib3 quotes them without the host
    re.compile(r"(\b[a-z][a-z0-9+]*://[^\s/:@]*:)[^\s/@]+(?=@)"),
    re.compile(r"(?i)(\b(?:authorization|(?:set-)?cookie|x-api-key)['\"]?\s*[:=]\s*['\"]?)[^\r\n'\"]+"),
    re.compile(r"(\bBearer )[\w.~+/=-]{8,}"),
    re.compile(r"()\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|AKIA[A-Z0-9]{16})"),
)


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_VARIABLE.search(name):
            text = text.replace(value, _HIDDEN)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{_HIDDEN}", text)
    return text


def holds_secret(text: str) -> bool:
    """Whether the text contains something that looks like a secret.

    Unlike `redact`, this ignores the values of environment variables: a password may equal a bucket's name.
    """
    return any(pattern.search(text) for pattern in _PATTERNS)


def describe(error: BaseException) -> str:
    """Describe an error in a message that is redacted and never empty."""
    message = str(error).strip()
    if isinstance(error, ModelyardError) and message:
        return redact(message)
    # Match the text, since shutil and libraries in other languages wrap the error and lose its errno.
    if any(os.strerror(number) in message for number in (errno.ENOSPC, errno.EDQUOT)):
        return redact(f"The disk is full: {message}. Make room, as with `modelyard gc`, and retry.")
    return redact(f"{type(error).__name__}: {message}".removesuffix(": "))


def not_a_formula(cell: object) -> object:
    """The cell, with an apostrophe before it if a spreadsheet would take it for a formula."""
    if isinstance(cell, str) and unicodedata.normalize("NFKC", cell).lstrip().startswith(tuple("=+-@")):
        return f"'{cell}"
    return cell
