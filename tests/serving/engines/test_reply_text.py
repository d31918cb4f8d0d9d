from hypothesis import given
from hypothesis import strategies as st

from modelyard.serving.engines.decoding import ReplyText, StopWords


def decode(tokens):
    return bytes(tokens).decode(errors="replace")


@given(st.text("ab é你", min_size=1), st.lists(st.text("ab你", min_size=1, max_size=3), max_size=2))
def test_pieces_add_up_to_the_text_before_the_first_stop_word(text, stop_words):
    tokens = list(text.encode())
    text_of, reply, sent = ReplyText(decode, list("你ab你你".encode())), StopWords(stop_words), ""
    for count in range(1, len(tokens) + 1):
        last = count == len(tokens)
        sent += reply.advance(text_of.advance(tokens[:count], last=last), last=last)
        if reply.stopped:
            break
    seen = decode(tokens[:count])
    assert reply.stopped == any(word in text for word in stop_words)
    assert sent == text[: min((seen.find(word) for word in stop_words if word in seen), default=None)]
