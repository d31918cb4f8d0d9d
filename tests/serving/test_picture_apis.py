"""Pictures keep their place and their type when a request is converted from one API to another."""

import pytest

from modelyard.chat.pictures import data_url, picture_part
from modelyard.serving.messages_api import MESSAGES_API
from modelyard.serving.responses_api import RESPONSES_API, continuing
from tests.seeing import asking, png


def test_a_continued_response_keeps_each_picture_beside_its_text():
    first, second = asking("This is the old one.", png("red")), asking("This is the new one.", png("blue"))
    history = [{"role": "user", "content": first["content"] + second["content"]}]
    body = continuing({"input": "What changed?", "previous_response_id": "resp_1"}, history)
    assert RESPONSES_API.read_request(body)["messages"][:1] == history


@pytest.mark.parametrize(
    "header", ["image/png", "image/jpg", "application/octet-stream", "image/png;name=a.png"]
)
def test_anthropic_is_told_the_type_that_a_picture_really_has(header):
    data = data_url(png()).partition(",")[2]
    chat = {"messages": [{"role": "user", "content": [picture_part(f"data:{header};base64,{data}")]}]}
    [block] = MESSAGES_API.write_request(chat)["messages"][0]["content"]
    assert block["source"] == {"type": "base64", "media_type": "image/png", "data": data}
