"""Faster versions of the LoRA layers and the output head, which take the most time after the base model's matmuls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor
from transformers import PreTrainedModel
from trl.trainer.utils import FusedCausalLMOutput

from modelyard.training.batches import IGNORED
from modelyard.training.plan import HEAD_CHUNK_TOKENS

UNMEASURED = ("entropy", "logits/chosen", "logits/rejected", "mean_token_accuracy")
"""TRL's metrics that would each take another pass over the logits."""


# LoRA layers.


def enable_lean_layers(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, lora.Linear) and not module.lora_variant and not any(module.lora_bias.values()):
            module.forward = partial(_lora_forward, module, module.forward)  # type: ignore[method-assign]


def _lora_forward(layer: Any, stock: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Add LoRA's update in place. PEFT copies the input to float32, and takes three more passes."""
    if layer.disable_adapters:
        return stock(inputs)
    (adapter,) = layer.active_adapters
    rows = inputs.reshape(-1, inputs.shape[-1])
    output: Tensor = layer.base_layer(rows)
    down, up = (factor[adapter].weight.to(output.dtype) for factor in (layer.lora_A, layer.lora_B))
    low = layer.lora_dropout[adapter](rows.to(output.dtype)) @ down.T
    return output.addmm_(low * layer.scaling[adapter], up.T).view(*inputs.shape[:-1], -1)


# The output head. This replaces TRL's fused head where the head is a plain linear layer that is frozen, apart from
# a few rows. TRL computes the logits again in the backward pass, and without CUDA it also computes them for prompts
# and padding.


def enable_fast_head(model: PreTrainedModel) -> bool:
    """Replace the head that TRL has added, unless all of it trains or its logits are scaled or capped."""
    head = model.get_output_embeddings()
    tokens = getattr(head, "token_adapter", None)
    plain = tokens.get_base_layer() if tokens else head
    if tokens:
        head.bias = plain.bias  # TRL reads it, and PEFT's wrapper for trained rows does not pass it on
    if type(plain) is not torch.nn.Linear or plain.weight.requires_grad or plain.bias is not None:
        return False
    if not _is_all_that_follows(model, head):
        return False

    def forward(input_ids: Tensor, attention_mask: Tensor, labels: Tensor, **_: Any) -> FusedCausalLMOutput:
        hidden = model.base_model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)[0]
        labelled = labels[:, 1:] != IGNORED
        places = torch.nn.functional.pad(labelled, (0, 1)).flatten().nonzero()[:, 0]
        hidden = hidden.flatten(0, 1).index_select(0, places).to(plain.weight.dtype)
        ids, own_logits = None, None
        if tokens and not tokens.disable_adapters:
            (adapter,) = tokens.active_adapters
            ids = tokens.token_indices[adapter]
            own_logits = hidden @ tokens.trainable_tokens_delta[adapter].to(hidden.dtype).T
        wanted = labels[:, 1:][labelled]
        scores, is_likeliest = _LabelLogProbabilities.apply(hidden, plain.weight, wanted, ids, own_logits)
        zeros = scores.new_zeros(labelled.shape)
        return FusedCausalLMOutput(
            log_probs=zeros.masked_scatter(labelled, scores),
            label_mask=labelled,
            entropy=zeros,
            mean_logits=zeros,
            is_top1=zeros.bool().masked_scatter(labelled, is_likeliest),
        )

    model.forward = forward
    return True


@torch.no_grad()
def _is_all_that_follows(model: PreTrainedModel, head: torch.nn.Linear) -> bool:
    """Whether the model's logits are exactly its head applied to its last hidden state."""
    ids = torch.arange(40, 44, device=model.device)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    with torch.autocast(model.device.type, model.dtype, enabled=model.dtype != torch.float32):
        return torch.equal(model(**inputs).logits.float(), head(model.base_model(**inputs)[0]).float())


class _LabelLogProbabilities(torch.autograd.Function):
    """The log probability of each label, from logits that are never stored and never computed twice.

    The gradient for each token is a vector that is known in the forward pass, times one incoming number. So the
    forward pass saves that vector instead of the logits. `own_logits` replace the logits of the tokens `ids`, whose
    rows are being trained. Where no gradient is needed, it also finds whether each label is the likeliest token.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        ids: list[int] | None,
        own_logits: Tensor,
    ) -> tuple[Tensor, Tensor]:
        scores, is_likeliest, directions, own_errors = [], [], [], []
        chunks = -(-len(hidden) // HEAD_CHUNK_TOKENS) or 1
        for at, states in enumerate(hidden.chunk(chunks)):
            wanted, logits = labels[:, None].chunk(chunks)[at], (states @ weight.T).float()
            if ids:
                logits[:, ids] = own_logits.chunk(chunks)[at].float()
            torch.log_softmax(logits, dim=1, out=logits)
            scores.append(logits.gather(1, wanted)[:, 0])
            if context.needs_input_grad[0]:
                errors = logits.exp_().scatter_(1, wanted, scores[-1].expm1()[:, None])
                if ids:
                    own_errors.append(errors[:, ids].to(weight.dtype))
                    errors[:, ids] = 0
                directions.append(errors.to(weight.dtype) @ weight)
            else:
                is_likeliest.append(scores[-1] == logits.amax(1))
        context.save_for_backward(*(torch.cat(each) for each in (directions, own_errors) if each))
        return torch.cat(scores), torch.cat(is_likeliest or [torch.zeros_like(labels, dtype=torch.bool)])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, *own = ((each * -gradients[0][:, None]).to(each.dtype) for each in context.saved_tensors)
        return hidden, None, None, None, own[0] if own else None
