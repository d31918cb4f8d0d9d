"""The tiny models that see, in forms that llama.cpp can run, and what transformers predicts for a picture."""

import json

import torch
import transformers

from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.pictures import picture_urls
from modelyard.chat.sight import Patches, Square
from modelyard.checkpoints.vision import picture_tensors
from tests import seeing


def write_for_llama_cpp(folder, family):
    """llama.cpp has Gemma's full attention in every sixth layer, and needs SmolVLM's token for an empty line."""
    layers = {"layer_types": ["sliding_attention"] * 2} if family == "gemma3" else {}
    seeing.write_seeing_model(folder, family, **layers)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    words, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    words["ĊĊ"] = words.pop("".join(merges[-1]))
    merges[-1] = ["Ċ", "Ċ"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def greedy(folder, messages, tokens):
    """The log probability of each token of the greedy reply, from the pixels and without any cache."""
    model, encoder = (
        transformers.AutoModelForImageTextToText.from_pretrained(folder),
        ChatEncoder.load(folder),
    )
    sight, ids, found = encoder.sight, encoder.prompt(messages), []
    pictures = [picture_tensors(sight, encoder.picture(url)) for url in picture_urls(messages)]
    axis = 0 if isinstance(sight, Patches | Square) else 1
    inputs = {name: torch.cat([each[name] for each in pictures], axis) for name in (pictures or [()])[0]}
    for _ in range(tokens):
        batch = torch.tensor([ids])
        if pictures and not axis:
            name = "token_type_ids" if isinstance(sight, Square) else "mm_token_type_ids"
            inputs[name] = (batch == sight.token_id).long()
        with torch.no_grad():
            scores = model(input_ids=batch, **inputs).logits[0, -1].log_softmax(-1)
        ids.append(max(letter_ids(encoder), key=scores.__getitem__))
        found.append(float(scores[ids[-1]]))
    return found


def letter_ids(encoder):
    """A random model is held to these, so that it neither ends its reply nor writes half a character."""
    return [encoder.tokenizer.token_to_id(letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
