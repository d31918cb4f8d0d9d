"""A model that was published as one that sees is deployed without a dataset, and exported."""

import io

import httpx
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from PIL import Image

from modelyard.chat.encoder import ChatEncoder
from modelyard.control.export import export
from tests.checkpoints.seeing import greedy, letter_ids, write_for_llama_cpp
from tests.homes import PATIENCE
from tests.seeing import asking, png


@pytest.mark.slow
def test_it_sees_and_so_does_each_export(installation, tmp_path):
    base, picture = write_for_llama_cpp(tmp_path / "base", "idefics3"), png("red", (64, 64))
    model = installation.submit(base_model=base, quantization="none", resolution=64)

    letters = dict.fromkeys(map(str, letter_ids(ChatEncoder.load(base))), 100)
    messages = [asking("What is this?", picture)]
    request = {
        "messages": messages,
        "max_tokens": 1,
        "temperature": 0,
        "logprobs": True,
        "logit_bias": letters,
    }
    with httpx.Client(base_url=model["url"], timeout=PATIENCE, trust_env=False) as http:
        assert http.get("/health").json()["sees"]
        answer = http.post("/v1/chat/completions", json=request).raise_for_status().json()
    served = answer["choices"][0]["logprobs"]["content"][0]["logprob"]

    for format in ("merged", "gguf", "ollama"):
        export(installation.yard, model["id"], tmp_path / format, format)
        assert ModelCard.load(tmp_path / format / "README.md").data.pipeline_tag == "image-text-to-text"
    assert greedy(tmp_path / "merged", messages, 1) == pytest.approx([served], abs=0.02)

    # Someone who has only transformers gets the same prompt and the same resolution.
    parts = [{"type": "image", "image": Image.open(io.BytesIO(picture))}, messages[0]["content"][1]]
    inputs = transformers.AutoProcessor.from_pretrained(tmp_path / "merged").apply_chat_template(
        [{"role": "user", "content": parts}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    with torch.no_grad():
        logits = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")(
            **inputs
        ).logits
    assert logits[0, -1].log_softmax(-1)[list(map(int, letters))].max() == pytest.approx(served, abs=0.02)

    assert "--mmproj mmproj.gguf" in (tmp_path / "gguf" / "README.md").read_text()
    assert {path.name for path in (tmp_path / "gguf").glob("*.gguf")} == {"model.gguf", "mmproj.gguf"}
    assert (
        (tmp_path / "ollama" / "Modelfile").read_text().startswith("FROM ./model.gguf\nFROM ./mmproj.gguf\n")
    )
