"""Runs a classifier's checkpoint in ONNX Runtime. The gate and the endpoint share this, and it needs no torch."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


class OnnxClassifier:
    """Safe to share between threads."""

    def __init__(self, weights: Path, threads: int) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = (
            "1"  # it reports to Microsoft unless this is set before it loads
        )
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])

    def log_probabilities(self, ids: Sequence[int]) -> NDArray[np.float64]:
        """The log probability of each label, for one text."""
        (logits,) = self._session.run(None, {"input_ids": np.array([ids], dtype=np.int64)})
        shifted = logits[0].astype(np.float64) - logits.max()
        return np.asarray(shifted - np.log(np.exp(shifted).sum()))
