import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from modelyard.checkpoints.calibration import _summary
from modelyard.checkpoints.families import Layout
from modelyard.checkpoints.gguf_export import CALIBRATED_TYPES, Rounder
from modelyard.checkpoints.tensors import Tensor

pytestmark = pytest.mark.parametrize("kind", sorted(CALIBRATED_TYPES), ids=lambda kind: kind.name)
WIDTH = 256


def restored(weights, kind, inputs=None):
    return gguf.dequantize(Rounder(kind, weights.shape[1], inputs)(weights), kind)


@pytest.fixture(scope="module")
def layer():
    """Weights, and inputs that are correlated and of unequal size, as a real layer's are."""
    random = np.random.default_rng(0)
    shared = random.normal(size=(4000, 8)) @ random.normal(size=(8, WIDTH))
    inputs = (shared + random.normal(size=(4000, WIDTH))) * random.lognormal(size=WIDTH)
    summary = _summary(torch.tensor(inputs[:2000]))
    return random.normal(size=(64, WIDTH)).astype(np.float32), summary, inputs[2000:]


def output_error(rounded, weights, inputs):
    return np.square(inputs @ (rounded - weights).T).mean()


@given(arrays(np.float32, (2, 64), elements=st.floats(-60000, 60000, width=32)))
def test_gguf_reads_back_any_weights_to_within_a_level(kind, weights):
    blocks = weights.reshape(-1, 32)
    errors = np.abs(restored(weights, kind).reshape(-1, 32) - blocks).max(axis=1)
    assert (errors <= 0.2 * np.abs(blocks).max(axis=1) + 1e-5).all()


def test_the_sizes_of_the_inputs_and_their_correlations_each_lower_the_error_on_new_inputs(kind, layer):
    weights, summary, inputs = layer
    plain = Type.Q4_0 if kind == Type.IQ4_NL else kind
    candidates = [
        gguf.dequantize(gguf.quantize(weights, plain), plain),
        restored(weights, kind),
        restored(weights, kind, np.linalg.norm(summary, axis=0, keepdims=True)),
        restored(weights, kind, summary),
    ]
    nearest, searched, weighted, corrected = (output_error(each, weights, inputs) for each in candidates)
    assert nearest > searched > weighted > corrected / 0.7


def test_reordered_columns_keep_their_inputs(kind, layer):
    weights, summary, inputs = layer
    order = np.arange(WIDTH)[::-1]
    layout = Layout(
        "llama", {}, {"out": Tensor(weights.shape, "F32", lambda: iter([weights]), inputs=summary)}
    )
    layout.reorder("out", order, axis=1)
    tensor = layout.weights["out"]
    errors = [
        output_error(restored(tensor.load(), kind, given), weights[:, order], inputs[:, order])
        for given in (tensor.inputs, summary)
    ]
    assert errors[0] < errors[1] / 2
