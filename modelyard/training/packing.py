"""Runs a padded batch as one sequence without padding, computing each shared prefix only once.

The model still takes and returns padded tensors, so every TRL loss works on it unchanged. Sorted rows form a prefix
tree: a row adds only the tokens after those that it shares with the row before it, such as a system prompt, or the
prompt of a chosen and a rejected reply.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from modelyard.training.pictures import pictures_need_padding

_BLOCK_TOKENS = 128
# Blockwise attention keeps its attention weights for the backward pass, which takes too much memory for longer
# rows.
_MAX_BLOCKWISE_TOKENS = 1024

_ATTENTION_NAME = "modelyard_packed"
# A shorter prefix is not shared: sharing needs an attention mask, which costs more than a few tokens save.
_MIN_SHARED_TOKENS = 8
# The packed length is rounded up to this, because matmul libraries build and keep a kernel for each shape.
_LENGTH_MULTIPLE = 32


# Attention over packed rows. It is computed row by row, so rows cannot see each other.


@dataclass(frozen=True)
class Layout:
    shared: list[int]
    """For each row, how many leading tokens it shares with the row before."""
    lengths: list[int]
    """For each row, how many tokens it adds."""


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """A transformers attention function, from (1, heads, tokens, size) to (1, tokens, heads, size)."""
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError
    query, key = query.to(value.dtype), key.to(value.dtype)
    longest = max(map(sum, zip(layout.shared, layout.lengths, strict=True)))
    if query.is_cpu and query.dtype == torch.bfloat16 and longest <= _MAX_BLOCKWISE_TOKENS and not dropout:
        return _in_blocks(query, key, value, layout, scaling or query.shape[-1] ** -0.5), None
    outputs = [
        scaled_dot_product_attention(
            queries,
            keys,
            values,
            attn_mask=causal_lower_right(queries.shape[2], keys.shape[2]) if shared else None,
            is_causal=not shared,
            dropout_p=dropout,
            scale=scaling,
            enable_gqa=query.shape[1] != key.shape[1],
        ).transpose(1, 2)
        for shared, queries, keys, values in zip(
            layout.shared,
            query.split(layout.lengths, 2),
            _rows(key, layout),
            _rows(value, layout),
            strict=True,
        )
    ]
    return torch.cat(outputs, dim=1), None


def _rows(packed: Tensor, layout: Layout) -> Iterator[Tensor]:
    """Each row's keys or values, with those that it shares."""
    row = packed
    for shared, own in zip(layout.shared, packed.split(layout.lengths, -2), strict=True):
        row = torch.cat([row[..., :shared, :], own], dim=-2) if shared else own
        yield row


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scaling: float) -> Tensor:
    """Attend by plain matmuls, which gain from bfloat16 where torch's fused CPU kernel does not."""
    _, heads, tokens, _ = query.shape
    key_heads = key.shape[1]
    group = heads // key_heads
    # Heads that share a key head become further rows of its matrix.
    grouped = query.reshape(key_heads, group, tokens, -1).transpose(1, 2).flatten(1, 2)
    segments = grouped.split([group * length for length in layout.lengths], dim=1)
    mask, outputs = _future_mask(group), []
    rows = zip(layout.shared, segments, _rows(key[0], layout), _rows(value[0], layout), strict=True)
    for end, queries, keys, values in rows:
        # Softmax ignores a shift common to all keys, and smaller scores lose less to rounding.
        keys = keys - keys.detach().mean(1, keepdim=True)
        for block in queries.split(group * _BLOCK_TOKENS, dim=1):
            end += block.shape[1] // group
            scores = torch.baddbmm(mask[-block.shape[1] :, -end:], block, keys[:, :end].mT, alpha=scaling)
            outputs.append(scores.softmax(-1) @ values[:, :end])
    output = torch.cat(outputs, dim=1).view(key_heads, tokens, group, -1)
    return output.transpose(0, 1).reshape(1, tokens, heads, -1)


@cache
def _future_mask(group: int) -> Tensor:
    """The causal mask of the longest row. Any block's mask is its lower right corner."""
    mask = torch.full((_BLOCK_TOKENS, _MAX_BLOCKWISE_TOKENS), -torch.inf, dtype=torch.bfloat16)
    return mask.triu(_MAX_BLOCKWISE_TOKENS - _BLOCK_TOKENS + 1).repeat_interleave(group, dim=0)


# Packing and unpacking a batch.


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of two rows' common prefix, or 0 if it is too short to be worth sharing."""
    length = next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)
    length = min(len(first), len(second)) if length is None else length
    return length if length >= _MIN_SHARED_TOKENS else 0


def enable_packing(model: PreTrainedModel, longest: int) -> bool:
    """Make the model pack its rows, if its architecture gives the same results that way."""
    config, backbone = model.config.get_text_config(), model.base_model
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    if (
        config._attn_implementation != "sdpa"
        or not model.is_backend_compatible()
        or pictures_need_padding(model)
        or any(window and window < longest for window in windows)
        # Recurrent and convolutional layers carry state from one row into the next.
        or set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}
    ):
        return False
    plain, packed = backbone.forward, partial(_packed_forward, backbone.forward)
    expected = _probe(model, plain)
    AttentionInterface.register(_ATTENTION_NAME, _attend)
    config._attn_implementation = _ATTENTION_NAME
    try:
        actual, with_other_neighbour = _probe(model, packed), _probe(model, packed, neighbour=3)
        rounding = 1e-3 if model.dtype == torch.float32 else 0.1
        safe = (
            _relative_error(actual, expected) < rounding
            and _relative_error(with_other_neighbour, actual) < 1e-4
        )
    except (NotImplementedError, RuntimeError, TypeError, ValueError):
        safe = False
    if safe:
        backbone.forward = packed
    else:
        config._attn_implementation = "sdpa"
    return safe


@torch.no_grad()
def _probe(model: PreTrainedModel, forward: Callable[..., Any], neighbour: int = 5) -> Tensor:
    """The hidden states of two rows that share a prefix, packed behind a third."""
    prefix = list(range(40, 40 + _MIN_SHARED_TOKENS))
    rows = [list(range(neighbour, neighbour + 11)), [*prefix, 60, 61, 62], [*prefix, 70, 71, 72]]
    ids = torch.tensor(rows, device=model.device)
    with torch.autocast(model.device.type, model.dtype, enabled=model.dtype != torch.float32):
        hidden: Tensor = forward(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)[0]
    return hidden[1:].float()


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def _packed_forward(
    forward: Callable[..., Any], input_ids: Tensor, attention_mask: Tensor, **options: Any
) -> Any:
    """Call `forward` on the packed rows, and unpack its output. Rows must be padded on the right."""
    rows = [row[:size] for row, size in zip(input_ids.tolist(), attention_mask.sum(1).tolist(), strict=True)]
    places = torch.zeros(input_ids.shape, dtype=torch.long)
    ids: list[int] = []
    positions: list[int] = []
    layout = Layout([], [])
    previous = None
    for index in sorted(range(len(rows)), key=rows.__getitem__):
        row = rows[index]
        shared = 0 if previous is None else shared_length(rows[previous], row)
        places[index, :shared] = places[previous or 0, :shared]
        places[index, shared : len(row)] = torch.arange(len(ids), len(ids) + len(row) - shared)
        previous = index
        if shared < len(row):
            ids += row[shared:]
            positions += range(shared, len(row))
            layout.shared.append(shared)
            layout.lengths.append(len(row) - shared)
    if filler := -len(ids) % _LENGTH_MULTIPLE:
        ids += ids[:1] * filler
        positions += [0] * filler
        layout.shared.append(0)
        layout.lengths.append(filler)

    options["position_ids"] = input_ids.new_tensor([positions])
    output = forward(input_ids=input_ids.new_tensor([ids]), layout=layout, **options)
    hidden = output.last_hidden_state[0].index_select(0, places.flatten().to(input_ids.device))
    output.last_hidden_state = hidden.view(*input_ids.shape, -1)
    return output
