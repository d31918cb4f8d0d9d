import json
from contextlib import nullcontext

import pytest

from assets.pipeline import base_model
from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT
from modelyard.stages.step import Step
from modelyard.stages.workers import NO_RUN
from tests.release.conftest import record
from tests.store.sources.conftest import hub, only_loopback  # noqa: F401


@pytest.fixture
def fetch(yard, hub, tiny_llama):  # noqa: F811
    def fetch(config, without=None, **spec):
        hub.files = {path.name: path.read_bytes() for path in tiny_llama.iterdir() if path.name != without}
        hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | config).encode()
        return base_model.work(Step(yard, record(yard, **spec), SILENT, lambda: nullcontext(NO_RUN)))

    fetch.downloads = hub.sent
    return fetch


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"model_type": "qwen2_5_vl"}, {}, "qwen2_5_vl.*Choose a text model"),
        ({"model_type": "novel"}, {}, "Upgrade transformers"),
        ({"model_type": "novel", "auto_map": {"AutoModelForCausalLM": "a.B"}}, {}, "allow_remote_code"),
        ({"architectures": ["LlamaForSequenceClassification"]}, {}, "not a causal language model"),
        ({"quantization_config": {"bits": 4}}, {"dataset": "hf://org/chats"}, "already quantized"),
        ({"hidden_act": "gelu"}, {"engine": "llama.cpp"}, "hidden_act is gelu"),
        ({}, {"without": "tokenizer.json"}, "tokenizer"),
    ],
)
def test_what_cannot_be_used_is_refused_before_its_weights_are_downloaded(fetch, config, options, message):
    with pytest.raises(InputError, match=message):
        fetch(config, **options)
    assert "config.json" in fetch.downloads
    assert "model.safetensors" not in fetch.downloads


@pytest.mark.parametrize("model_type", ["llama", "mistral3", "gemma3", "gpt-sw3"])
def test_what_can_be_loaded_is_downloaded_once(fetch, model_type):
    assert fetch({"model_type": model_type}).summary["architecture"] == model_type
    assert fetch.downloads.count("model.safetensors") == fetch.downloads.count("tokenizer.json") == 1
