import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.errors import TransientError
from modelyard.redaction import describe, redact


@given(
    st.sampled_from(
        [
            "GET https://files.example/model.bin?Expires=1&Signature={} failed",
            "postgresql+psycopg2://yard:{}@db.example/yard",
            "{{'Authorization': 'Basic {}'}}",
            "Set-Cookie: session={}; Secure",
            "sent Bearer {}",
            "the token hf_{} is invalid",
        ]
    ),
    st.text("abcXYZ0189", min_size=24, max_size=40),
)
def test_no_secret_survives(template, secret):
    cleaned = redact(template.format(secret))
    assert secret not in cleaned
    assert redact(cleaned) == cleaned


def test_a_secret_in_the_environment_is_hidden_in_any_form(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "plain-looking")
    assert redact("it was plain-looking") == "it was [redacted]"


def test_other_text_is_left_alone():
    text = "Who are you? See https://example.org/docs, row 7: token ids 1, 2"
    assert redact(text) == text


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (TimeoutError(), "TimeoutError"),
        (TransientError(" "), "TransientError"),
        (TransientError("Late."), "Late."),
    ],
)
def test_an_error_is_never_empty(error, text):
    assert describe(error) == text
