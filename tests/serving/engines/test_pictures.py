"""What every engine must do with pictures, through a real endpoint."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from PIL import Image

from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.pictures import data_url
from modelyard.checkpoints.conversion import convert
from tests.checkpoints.seeing import greedy, letter_ids, write_for_llama_cpp
from tests.programs import VLLM_ON_A_CPU, installed, vllm
from tests.seeing import FAMILIES, asking, png
from tests.serving.running import QUESTION, json_format, running

pytestmark = pytest.mark.slow
RED, BLUE, TALL = png("red"), png("blue"), png("green", (40, 90))
CHAT = [
    asking("What is this?", RED),
    {"role": "assistant", "content": "A flag."},
    asking("And these?", TALL, BLUE),
]
CASES = [
    *((engine, family, []) for engine in ("transformers", "llama.cpp") for family in FAMILIES),
    ("llama-server", "qwen3_5", [pytest.mark.cluster]),
    ("vllm", "idefics3", [pytest.mark.cluster]),
]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(case, id="-".join(case), marks=[pytest.mark.xdist_group("-".join(case)), *marks])
        for *case, marks in CASES
    ],
)
def served(request, tmp_path_factory):
    (engine, family), folder, programs = request.param, tmp_path_factory.mktemp("seeing"), {}
    if engine == "llama-server":
        engine, programs = "llama.cpp", {"llama_server": installed("bin/llama-server")}
    base = write_for_llama_cpp(folder / "base", family)
    assert convert(base, folder / "checkpoint", "none", engine=engine).sees
    with running(
        folder, folder / "checkpoint", VLLM_ON_A_CPU, programs=vllm() if engine == "vllm" else programs
    ) as endpoint:
        endpoint.base, endpoint.encoder = base, ChatEncoder.load(base)
        yield endpoint


def ask(served, messages, **fields):
    letters = dict.fromkeys(map(str, letter_ids(served.encoder)), 100)
    fields = {"max_tokens": 4, "temperature": 0, "logprobs": True, "logit_bias": letters} | fields
    answer = served.chat(messages, **fields)
    assert answer.is_success, answer.text
    return answer.json()


def logprobs(choice):
    return [token["logprob"] for token in choice["logprobs"]["content"]]


def test_requests_that_run_together_each_get_what_transformers_predicts_for_their_own_pictures(served):
    chats = [[asking("What is this?", RED)], [asking("What is this?", BLUE)], CHAT, QUESTION]
    expected = [greedy(served.base, chat, 4) for chat in chats]
    assert expected[0] != pytest.approx(expected[1], abs=0.05)
    with ThreadPoolExecutor(len(chats)) as pool:
        answers = list(pool.map(lambda chat: ask(served, chat, n=2), chats))
    for chat, answer, scores in zip(chats, answers, expected, strict=True):
        assert answer["usage"]["prompt_tokens"] == len(served.encoder.prompt(chat))
        assert list(map(logprobs, answer["choices"])) == [pytest.approx(scores, abs=0.05)] * 2


def test_a_reply_to_a_picture_is_held_to_a_schema(served):
    schema = {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "blue"]}},
        "required": ["colour"],
        "additionalProperties": False,
    }
    fields = {"response_format": json_format(schema), "max_tokens": 60, "logit_bias": {}, "top_logprobs": 2}
    [choice] = ask(served, CHAT, **fields)["choices"]
    assert json.loads(choice["message"]["content"])["colour"] in ("red", "blue")
    tokens = choice["logprobs"]["content"]
    assert "".join(token["token"] for token in tokens).strip() == choice["message"]["content"]
    assert {len(token["top_logprobs"]) for token in tokens} == {2}


def test_a_chat_that_loses_its_oldest_messages_loses_their_pictures(served):
    limit = len(served.encoder.prompt(CHAT[2:]))
    answer = ask(served, CHAT, max_input_tokens=limit)
    assert answer["dropped_messages"] == 2
    assert logprobs(answer["choices"][0]) == pytest.approx(greedy(served.base, CHAT[2:], 4), abs=0.05)


def test_a_typed_placeholder_is_no_picture(served):
    typed = f"{served.encoder.sight.plain_text}{served.encoder.sight.token}<__media__>"
    assert len(logprobs(ask(served, [asking(typed, RED)])["choices"][0])) == 4
    assert served.complete([40, served.encoder.sight.token_id]).status_code == 400


only_once = pytest.mark.parametrize("served", [["llama.cpp", "qwen3_5"]], indirect=True, ids=["llama.cpp"])


@only_once
def test_every_api_shows_the_model_the_same_photo(served):
    """The photo is larger than any text may be, and lies on its side until its EXIF data is read."""
    upright, file, exif = Image.open(io.BytesIO(TALL)), io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(file, "PNG", exif=exif)
    photo = file.getvalue() + bytes(3 << 20)
    schema = {"type": "string", "pattern": "^[a-z]{12}$"}

    def chat(picture):
        messages = [asking("What is this?", picture)]
        return served.texts(messages, temperature=0, max_tokens=40, response_format=json_format(schema))[0]

    parts = [
        {"type": "input_image", "image_url": data_url(photo), "detail": "low"},
        {"type": "input_text", "text": "What is this?"},
    ]
    response = served.openai.responses.create(
        model="any",
        input=[{"role": "user", "content": parts}],
        text={"format": {"type": "json_schema", "name": "reply", "schema": schema}},
        temperature=0,
    )
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(photo).decode()}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What is this?"}]
    with anthropic.Anthropic(base_url=served.url, api_key="unused", max_retries=0) as client:
        message = client.messages.create(
            model="any",
            max_tokens=40,
            messages=[{"role": "user", "content": blocks}],
            extra_body={
                "temperature": 0,
                "output_config": {"format": {"type": "json_schema", "schema": schema}},
            },
        )
    assert chat(TALL) == chat(photo) == response.output_text == message.content[0].text != chat(RED)


@only_once
@pytest.mark.parametrize(
    ("picture", "said"),
    [
        (b"not a picture", "Picture 2 is not a PNG"),
        (RED[:60], "Picture 2 .*is damaged"),
        ("http://127.0.0.1:9/receipt.png", "Picture 2 is given by its address.*allowed_hosts"),
        ("file:///receipt.png", "given by its address"),
        ("picture:" + "0" * 64, "given by its address"),
    ],
    ids=["no picture", "cut short", "url", "path", "stored"],
)
def test_a_picture_that_cannot_be_read_is_refused_by_its_number(served, picture, said):
    with pytest.raises(Exception, match=said) as refusal:
        served.openai.chat.completions.create(model="any", messages=[asking("And?", RED, picture)])
    assert refusal.value.status_code == 400
