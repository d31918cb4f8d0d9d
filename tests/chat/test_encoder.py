import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.chat.config import ChatFormat, Formatter
from modelyard.chat.encoder import ChatEncoder
from modelyard.core.errors import InputError
from tests.chat.families import assistant, shown, system, trained_spans, user

FAMILIES = [
    *("chatml", "bare", "bert", "legacy", "first", "unigram"),
    *("llama3", "llama3_1", "gemma", "gemma3", "phi3", "qwen2_5", "qwen3", "qwen3_5_think"),
    *("deepseek_r1_distill", "glm4moe"),
]
FORMATS = [ChatFormat(), ChatFormat(template="chatml"), ChatFormat(template="alpaca")]
FORMATS.append(ChatFormat(formatter=Formatter(memory="A pebble.", bot_name='P "{x}" \\ 🙂')))
CHAT = [system("Be kind."), user("Who are you?"), assistant("Pebble."), user("Sure?"), assistant("Yes.")]
AWKWARD = [
    "the",
    " ",
    "\n",
    "12",
    "é你🙂",
    ".",
    "<",
    "</s>",
    "<s>",
    "<|im_end|>",
    "[SEP]",
    "\ufdd0",
    "\ud800",
]
texts = st.lists(st.sampled_from(AWKWARD), max_size=5).map("".join)


@pytest.mark.parametrize("family", FAMILIES)
@given(exchanges=st.lists(st.tuples(texts, texts), min_size=1, max_size=3), persona=st.none() | texts)
def test_each_reply_is_trained_after_the_ids_that_are_served(encoder_of, family, exchanges, persona):
    encoder = encoder_of(family)
    messages = [] if persona is None else [system(persona)]
    served = []
    for question, answer in exchanges:
        served.append(encoder.prompt([*messages, user(question)]))
        messages += [user(question), assistant(answer)]

    spans = [span for example in encoder.examples(messages) for span in trained_spans(example)]

    assert [before for before, _ in spans] == served
    for _, written in spans:
        assert [id in encoder.stop_ids for id in written] == [False] * (len(written) - 1) + [True]
    assert trained_spans(encoder.reply(messages[:-1], messages[-1:])) == spans[-1:]


@pytest.mark.parametrize(
    ("family", "replies", "rows"),
    [
        ("chatml", ["Pebble.<|im_end|>", "Yes.<|im_end|>"], 1),
        ("bare", [" Pebble.<|im_end|>", " Yes.<|im_end|>"], 1),
        ("llama3", ["Pebble.<|eot_id|>", "Yes.<|eot_id|>"], 1),
        ("gemma", ["Pebble.<end_of_turn>", "Yes.<end_of_turn>"], 1),
        ("phi3", ["Pebble.<|end|>", "Yes.<|end|>"], 1),
        ("mistral", [" Pebble.</s>", " Yes.</s>"], 1),
        ("qwen3", ["Pebble.<|im_end|>", "Yes.<|im_end|>"], 2),
    ],
)
def test_only_replies_and_their_end_tokens_are_trained(encoder_of, family, replies, rows):
    encoder = encoder_of(family)
    examples = encoder.examples(CHAT)
    assert [shown(encoder, ids) for example in examples for _, ids in trained_spans(example)] == replies
    assert len(examples) == rows


@pytest.mark.parametrize("family", ["chatml", "qwen3"])
def test_a_turn_of_weight_0_is_context_only(encoder_of, family):
    encoder = encoder_of(family)
    (example,) = encoder.examples([*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]])
    assert trained_spans(example) == trained_spans(encoder.examples(CHAT)[-1])[-1:]
    assert encoder.examples([CHAT[1], CHAT[2] | {"weight": 0}]) == []


def test_the_end_token_is_trained_although_it_is_the_pad_token(encoder_of):
    encoder = encoder_of("chatml")
    (example,) = encoder.examples(CHAT)
    assert (example.ids[-1], example.trained[-1]) == (encoder.pad_id, True)


@pytest.mark.parametrize("family", ["chatml", "legacy", "first", "unigram", "llama3_1", "gemma3", "qwen3"])
def test_ids_are_those_of_transformers(folder_of, encoder_of, family):
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast(tokenizer_file=str(folder_of(family) / "tokenizer.json"))
    expected = theirs.apply_chat_template(
        CHAT[:-1],
        chat_template=encoder_of(family).template,
        add_generation_prompt=True,
        bos_token="<s>",
        eos_token="</s>",
    )["input_ids"]
    assert encoder_of(family).prompt(CHAT[:-1]) == expected
    assert encoder_of(family).prompt(CHAT[:-1], max_tokens=len(expected)) == expected


@pytest.mark.parametrize("family", ["chatml", "first", "bert"])
@pytest.mark.parametrize("chat_format", FORMATS)
def test_a_saved_folder_gives_the_same_ids_here_and_in_transformers(folder_of, family, chat_format, tmp_path):
    from transformers import AutoTokenizer

    encoder = ChatEncoder.load(folder_of(family), chat_format).with_tokens(["Pebble"])
    encoder.save(tmp_path)

    for again in (ChatEncoder.load(tmp_path), ChatEncoder.load(tmp_path, chat_format)):
        assert again.examples(CHAT) == encoder.examples(CHAT)
        assert (again.stop_ids, again.stop_texts) == (encoder.stop_ids, encoder.stop_texts)
    theirs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        CHAT[:-1], add_generation_prompt=True
    )
    assert theirs["input_ids"] == encoder.prompt(CHAT[:-1])


@pytest.mark.parametrize("style", ["legacy", "first", "bert"])
@pytest.mark.parametrize(
    "template", ["auto", "alpaca", "{{ bos_token }}{{ messages | join(' ', 'content') }}"]
)
def test_there_is_one_start_token(folder_of, style, template):
    encoder = ChatEncoder.load(folder_of(style), ChatFormat(template=template))
    start = encoder.tokenizer.encode("a").ids[0]
    for ids in (encoder.prompt(CHAT[:-1]), encoder.examples(CHAT)[-1].ids, encoder.text("<s>[CLS] Hello")):
        assert (ids[0], ids.count(start)) == (start, 1)


def test_plain_text_has_no_start_token_unless_the_model_uses_one(encoder_of):
    encoder = encoder_of("chatml")
    assert shown(encoder, encoder.text("Hello", end=True)) == "Hello<|im_end|>"
    assert encoder.decode(encoder.text("Hello", end=True)) == "Hello"


def test_added_tokens_go_into_a_copy(encoder_of):
    encoder = encoder_of("chatml")
    wider = encoder.with_tokens(["<sku>", "<|im_end|>"])
    assert wider.vocabulary_size == encoder.vocabulary_size + 1
    assert wider.text("<sku>") == [encoder.vocabulary_size]
    assert wider.decode(wider.text("<sku>", end=True)) == "<sku>"
    assert len(encoder.text("<sku>")) > 1


def test_a_reply_that_would_merge_with_the_prompt_keeps_the_served_prompt(folder_of):
    encoder = ChatEncoder.load(folder_of("first"), ChatFormat(template="alpaca"))
    ((before, written),) = trained_spans(encoder.reply([user("Hi")], [assistant("\nthe")]))
    assert before == encoder.prompt([user("Hi")])
    assert [encoder.tokenizer.id_to_token(id) for id in written] == ["\n", "the", "</s>"]


def test_a_reply_of_several_turns_trains_only_the_assistants(encoder_of):
    encoder = encoder_of("chatml")
    assert encoder.reply(CHAT[:2], CHAT[2:]) == encoder.examples(CHAT)[0]
    with pytest.raises(InputError, match="from the assistant"):
        encoder.reply(CHAT[:1], CHAT[1:2])


@pytest.mark.parametrize("family", ["chatml", "first", "gemma"])
@given(turns=st.integers(0, 20), limit=st.integers(1, 700))
def test_a_long_chat_keeps_its_system_prompt_and_as_many_new_turns_as_fit(encoder_of, family, turns, limit):
    encoder = encoder_of(family)
    history = [said for n in range(turns) for said in (user(f"q{n}" * (n % 4 + 1)), assistant(f"a{n}"))]
    history.append(user("last"))
    choices = (encoder.prompt([system("Be kind."), *history[at:]]) for at in range(0, len(history), 2))
    expected = next((ids for ids in choices if len(ids) <= limit), None)
    if expected:
        assert encoder.prompt([system("Be kind."), *history], max_tokens=limit) == expected
    else:
        with pytest.raises(InputError, match=f"will not fit in {limit} tokens"):
            encoder.prompt([system("Be kind."), *history], max_tokens=limit)


def test_what_is_dropped_from_a_long_chat_is_never_read(encoder_of):
    unreadable = {"role": "user", "content": [None] * 10_000}
    chat = [unreadable, assistant("no"), *[user("Hello"), assistant("Yes")] * 100, user("Bye")]
    assert encoder_of("gemma3").prompt(chat, max_tokens=50) == encoder_of("gemma3").prompt(chat[2:], None, 50)


def test_threads_share_an_encoder(folder_of):
    chats = [[system(f"{n}"), user("</s>" * (n % 3) + "the" * n), assistant(f"{n}")] for n in range(60)]
    expected = list(map(ChatEncoder.load(folder_of("first")).examples, chats))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ChatEncoder.load(folder_of("first")).examples, chats)) == expected


def test_it_imports_no_torch(folder_of):
    script = (
        "import sys; from modelyard.chat import encoder;"
        "encoder.ChatEncoder.load(sys.argv[1]).prompt([{'role': 'user', 'content': 'Hi'}]);"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, folder_of("chatml")], text=True) == "set()\n"
    )


@pytest.mark.slow
def test_smollm2_gets_the_ids_of_its_own_tokenizer_file(smollm2, tmp_path):
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    chat = [system("Count."), user("\n\n 12345")]
    text = AutoTokenizer.from_pretrained(smollm2).apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True
    )
    encoder = ChatEncoder.load(smollm2)
    assert encoder.prompt(chat) == Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(text).ids

    encoder.save(tmp_path)
    (tmp_path / "config.json").write_bytes((smollm2 / "config.json").read_bytes())
    assert AutoTokenizer.from_pretrained(tmp_path)(text)["input_ids"] == encoder.prompt(chat)


@pytest.mark.slow
def test_distilgpt2_stops_with_a_token_that_it_has(distilgpt2):
    encoder = ChatEncoder.load(distilgpt2)
    (example,) = encoder.examples(CHAT)
    assert (encoder.vocabulary_size, encoder.stop_ids, example.ids[-1]) == (50257, [50256], 50256)
    assert encoder.stop_texts == ["\nUser:"]
    assert 50256 not in encoder.prompt([user("<|endoftext|>")])
