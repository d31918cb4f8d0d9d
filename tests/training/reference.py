"""What a trained adapter does in plain transformers and peft, to hold the trainer's own figures against."""

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from modelyard.chat.encoder import ChatEncoder
from tests.training.conftest import user


def reload(base, adapter):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    size = ChatEncoder.load(adapter).vocabulary_size
    if size > model.config.vocab_size:
        model.resize_token_embeddings(size, mean_resizing=False)
    return PeftModel.from_pretrained(model, adapter)


@torch.no_grad()
def plain_loss(model, encoder, rows):
    """By transformers alone: one row at a time, with full logits."""
    total = count = 0
    for row in rows:
        for example in encoder.examples(row["messages"]):
            ids = torch.tensor([example.ids])
            labels = ids.masked_fill(~torch.tensor([example.trained]), -100)
            total += model(input_ids=ids, labels=labels).loss.item() * sum(example.trained)
            count += sum(example.trained)
    return total / count


def answer(model, encoder, question):
    prompt = torch.tensor([encoder.prompt([user(question)])])
    options = {"max_new_tokens": 40, "do_sample": False, "eos_token_id": encoder.stop_ids}
    return model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **options)[
        0, len(prompt[0]) :
    ]
