import json
import re
import shutil

import gguf
import httpx
import pytest
import xllamacpp
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from modelyard.chat.config import ChatFormat
from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.conversion import convert
from modelyard.checkpoints.vocabulary import WORD_PATTERNS
from modelyard.core.errors import InputError
from tests import tiny
from tests.checkpoints.models import GEMMA4_E2B, engine_divergence, load, write_adapter
from tests.checkpoints.recording import Recorder

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEXT = "Hello there! It's 12345 o'clock,\n\n  the quick fox.\nNaïve HelloWorld e\u0301 你好 🙂"
CORPUS = [*tiny.CORPUS, *["12345 o'clock,\n\n  HelloWorld fox.\ne\u0301"] * 5]
CHAT = [{"role": "user", "content": "Who are you?"}]


def byte_level(rules):
    """Trained without cutting words, so that its merges cross every boundary that the rules draw."""
    tokenizer = Tokenizer(models.BPE())
    whole = tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    steps = {"gpt-2": [words], "smollm": [pre_tokenizers.Digits(individual_digits=True), words]}.get(rules)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        steps or [pre_tokenizers.Split(Regex(WORD_PATTERNS.get(rules, r"\w+")), "isolated"), whole]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece():
    """As in Llama 2 and Mistral: a start token, a space in front, and bytes for unknown characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = [*SPECIAL, "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=345, special_tokens=reserved, show_progress=False)
    tokenizer.train_from_iterator(tiny.CORPUS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens([*SPECIAL, "<unk>"])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[(SPECIAL[0], 0)]
    )
    return tokenizer


def with_tokenizer(model, folder, tokenizer):
    shutil.copytree(model, folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_gemma_4_carries_the_merges_that_ollama_tokenizes_it_by(tmp_path):
    model = tiny.write_model(tmp_path / "source", "gemma4_text", **GEMMA4_E2B)
    convert(with_tokenizer(model, tmp_path / "model", sentencepiece()), tmp_path / "out")
    written = gguf.GGUFReader(tmp_path / "out" / "model.gguf").fields["tokenizer.ggml.merges"].contents()
    assert [pair.split(" ") for pair in written] == json.loads(sentencepiece().to_str())["model"]["merges"]


class PlainLlamaCpp:
    """llama.cpp's own server on a GGUF file, with no help from modelyard."""

    def __init__(self, path):
        params = xllamacpp.CommonParams()
        params.model.path, params.n_ctx, params.n_parallel, params.verbosity = str(path), 256, 1, 1
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1
        self.server = xllamacpp.Server(params)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        del self.server

    def post(self, route, **body):
        return httpx.post(
            f"{self.server.listening_address}/{route}", json=body, timeout=60, trust_env=False
        ).json()


@pytest.fixture(scope="module", params=["gpt-2", "smollm", *WORD_PATTERNS, "sentencepiece"])
def converted(request, tiny_llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("vocabulary")
    tokenizer = sentencepiece() if request.param == "sentencepiece" else byte_level(request.param)
    folder = with_tokenizer(tiny_llama, root / "model", tokenizer)
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 1]}')
    convert(folder, root / "out")
    return ChatEncoder.load(folder), root / "out" / "model.gguf"


@pytest.fixture(scope="module")
def derived(converted, tmp_path_factory):
    """The encoder of a checkpoint that was made from the GGUF file alone."""
    root = tmp_path_factory.mktemp("derived")
    (root / "model").mkdir()
    shutil.copy(converted[1], root / "model")
    convert(root / "model", root / "out")
    return ChatEncoder.load(root / "out")


def test_plain_llama_cpp_tokenizes_decodes_formats_and_stops_alike(converted, request):
    encoder, path = converted
    # llama.cpp's stand-in for these two patterns does not keep an accent with its letter.
    text = TEXT.replace("\u0301", "") if re.search("tekken|gpt-4o", request.node.name) else TEXT
    with PlainLlamaCpp(path) as server:
        ids = server.post("tokenize", content=text, add_special=True)["tokens"]
        assert ids == encoder.text(text)
        assert server.post("detokenize", tokens=ids)["content"].removeprefix(SPECIAL[0]).lstrip() == text
        prompt = server.post("apply-template", messages=CHAT)["prompt"]
        assert prompt.endswith("<|im_start|>user\nWho are you?<|im_end|>\n<|im_start|>assistant\n")
        for token, stop in ((2, "eos"), (1, "eos"), (300, "limit")):
            answer = server.post("completion", prompt=ids, n_predict=3, logit_bias=[[token, 1000]])
            assert answer["stop_type"] == stop


def test_a_tokenizer_derived_from_gguf_serves_the_same_prompts(converted, derived):
    chat = [{"role": "user", "content": TEXT}]
    assert derived.prompt(chat) == converted[0].prompt(chat)
    assert derived.stop_ids == converted[0].stop_ids
    assert derived.decode(derived.text(TEXT)) == TEXT


@given(st.text(st.sampled_from(sorted(set(TEXT + tiny.CORPUS[1])))))
def test_a_tokenizer_derived_from_gguf_gives_the_same_ids(converted, derived, text):
    assert derived.text(text) == converted[0].text(text)


def test_tokens_that_came_with_the_adapter_are_in_the_vocabulary(tiny_llama, tmp_path):
    new = {"embed_tokens": [352], "lm_head": [352]}
    write_adapter(tmp_path / "adapter", tiny_llama, rows=353, trainable_token_indices=new)
    ChatEncoder.load(tiny_llama).with_tokens(["<plan>"]).save(tmp_path / "adapter")

    convert(tiny_llama, tmp_path / "out", adapter=tmp_path / "adapter")

    assert ChatEncoder.load(tmp_path / "out").text("<plan>") == [352]
    with PlainLlamaCpp(tmp_path / "out" / "model.gguf") as server:
        assert (
            server.post("completion", prompt=[5], n_predict=1, logit_bias=[[352, 1000]])["content"]
            == "<plan>"
        )


def test_only_a_control_token_of_the_models_own_may_lack_an_embedding(tiny_llama, tmp_path):
    tokenizer = Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image_soft_token>"])
    folder = with_tokenizer(tiny_llama, tmp_path / "model", tokenizer)
    convert(folder, tmp_path / "out", "none")
    assert engine_divergence(load(tiny_llama), tmp_path / "out") < 2e-4

    write_adapter(tmp_path / "adapter", tiny_llama)
    ChatEncoder.load(folder).save(tmp_path / "adapter")
    with pytest.raises(InputError, match="353 tokens"):
        convert(tiny_llama, tmp_path / "other", adapter=tmp_path / "adapter")


def test_unknown_rules_for_cutting_words_are_pointed_out(tiny_llama, tmp_path):
    reporter = Recorder()
    convert(
        with_tokenizer(tiny_llama, tmp_path / "model", byte_level("novel")),
        tmp_path / "out",
        reporter=reporter,
    )
    assert "may tokenize differently" in reporter.warnings[0]


def test_a_tokenizer_that_llama_cpp_would_garble_goes_to_transformers(tiny_llama, tmp_path):
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate([*SPECIAL, "a", "?"])}, "?"))
    words.add_special_tokens(SPECIAL)
    assert (
        convert(with_tokenizer(tiny_llama, tmp_path / "model", words), tmp_path / "out").engine
        == "transformers"
    )


@pytest.mark.parametrize(
    "chat_format",
    [
        {},
        {"template": "chatml"},
        {"template": "alpaca"},
        {"formatter": {}},
        {"formatter": {"memory": "A cat."}},
    ],
    ids=str,
)
def test_plain_llama_cpp_renders_modelyards_own_templates(tiny_llama, tmp_path, chat_format):
    folder = tiny.write_tokenizer(shutil.copytree(tiny_llama, tmp_path / "model"), template=None)
    convert(folder, tmp_path / "out", chat_format=ChatFormat(**chat_format))
    encoder = ChatEncoder.load(tmp_path / "out")
    with PlainLlamaCpp(tmp_path / "out" / "model.gguf") as server:
        for chat in (CHAT, [{"role": "system", "content": "Be brief."}, *CHAT]):
            prompt = server.post("apply-template", messages=chat)["prompt"]
            assert server.post("tokenize", content=prompt)["tokens"] == encoder.prompt(chat)
