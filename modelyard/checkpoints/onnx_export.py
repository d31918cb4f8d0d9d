"""Converts a classifier for ONNX Runtime, in float32 or int8, and gates the result."""

import json
import shutil
import warnings
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import save_file

from modelyard.chat.classifier import CLASSIFIER_FILE, ClassifierConfig, TextTokenizer
from modelyard.checkpoints.config import (
    CHECKPOINT_FILE,
    Checkpoint,
    GateLimits,
    GateReport,
    Measurement,
    Profile,
    Quantization,
)
from modelyard.checkpoints.encoders import HEAD, load_classifier, outputs_of
from modelyard.checkpoints.files import write_json
from modelyard.checkpoints.gate import Prediction, ProfileGate, kl_divergence, same_top_token
from modelyard.checkpoints.inspection import inspect_model
from modelyard.checkpoints.onnx_session import OnnxClassifier
from modelyard.checkpoints.passages import choose_texts
from modelyard.core.errors import InputError
from modelyard.core.hardware import usable_cpus
from modelyard.core.reporting import Reporter
from modelyard.core.schema import Trust

_ONNX_FILE = "model.onnx"
_LARGEST_FILE_BYTES = 2e9  # protobuf's limit; larger weights go into a second file
# At this divergence about one answer in thirty changes. A chat model's limit would let one in five change.
_HARMLESS_KL_DIVERGENCE = 0.02


class ClassifierConverter:
    """Writes a classifier, with its adapter merged, at any number of profiles."""

    def __init__(self, folder: Path, adapter: Path, scratch: Path, trust: Trust, reporter: Reporter) -> None:
        self._folder, self._adapter, self._scratch = folder, adapter, scratch
        self._trust, self._reporter = trust, reporter
        self.info, self.config = inspect_model(folder, trust), ClassifierConfig.of(adapter)
        self.tokenizer = TextTokenizer(adapter, self.config.embedding)
        self.profiles: list[Profile] = ["q8", "none"]
        self.notes: list[str] = []
        torch.set_num_threads(usable_cpus())

    def load(self) -> Any:
        return load_classifier(self._folder, self._adapter, self._trust)

    def nearest(self, profile: Profile) -> Profile:
        if profile not in self.profiles:
            self.note(f"A classifier is quantized to 8 bits at the least, so {profile} does not apply.")
        return profile if profile in self.profiles else self.profiles[0]

    def note(self, message: str) -> None:
        self.notes.append(message)
        self._reporter.warn(message)

    def write(self, profile: Profile, output: Path) -> Checkpoint:
        model = onnx.load(self._exported)
        if profile == "q8":
            _quantize(model.graph)
        is_large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _LARGEST_FILE_BYTES
        onnx.save(model, output / _ONNX_FILE, save_as_external_data=is_large, location=f"{_ONNX_FILE}_data")
        self._write_description_files(output)
        checkpoint = Checkpoint(
            engine="onnxruntime",
            weights=_ONNX_FILE,
            architecture=self.info.architecture,
            profile=profile,
            context_length=self.config.embedding.max_length,
            size_bytes=sum(path.stat().st_size for path in output.glob(f"{_ONNX_FILE}*")),
        )
        checkpoint.write(output / CHECKPOINT_FILE)
        return checkpoint

    def write_sentence_transformer(self, output: Path) -> None:
        """Write the merged model as four of sentence-transformers' modules. transformers has no such classifier."""
        model, embedding = self.load().merge_and_unload(), self.config.embedding
        head = getattr(model, HEAD)
        delattr(model, HEAD)
        model.save_pretrained(output)
        self._write_description_files(output)
        settings: dict[str, dict[str, Any]] = {
            "1_Pooling": {
                "word_embedding_dimension": head.in_features,
                "pooling_mode_cls_token": embedding.pooling == "cls",
                "pooling_mode_mean_tokens": embedding.pooling == "mean",
            },
            "2_Normalize": {},
            "3_Dense": {
                "in_features": head.in_features,
                "out_features": head.out_features,
                "bias": True,
                "activation_function": "torch.nn.modules.linear.Identity",
            },
        }
        for name, each in settings.items():
            (output / name).mkdir()
            write_json(each, output / name / "config.json")
        save_file(head.state_dict(prefix="linear."), output / "3_Dense" / "model.safetensors")
        modules = [
            {
                "idx": at,
                "name": str(at),
                "path": path,
                "type": f"sentence_transformers.models.{path[2:] or 'Transformer'}",
            }
            for at, path in enumerate(["", *settings])
        ]
        (output / "modules.json").write_text(json.dumps(modules, indent=2))
        write_json({"max_seq_length": embedding.max_length}, output / "sentence_bert_config.json")

    def _write_description_files(self, output: Path) -> None:
        self.tokenizer.save(output)
        shutil.copyfile(self._adapter / CLASSIFIER_FILE, output / CLASSIFIER_FILE)

    @cached_property
    def _exported(self) -> Path:
        """The model in float32. It takes one text at a time, so it needs no padding and no mask."""
        self._reporter.progress("Exporting to ONNX", 0, None)
        (folder := self._scratch / "exported").mkdir()
        # The example is long, since transformers leaves out the mask of a sliding window that a text fits in.
        model, example = self.load().merge_and_unload(), torch.tensor([self.tokenizer.ids("a " * 500)])
        # The tracer warns of every branch that it follows. The gate tries other lengths, and so would notice one
        # that matters. torch's newer exporter takes ten times as long, and needs another library.
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            try:
                torch.onnx.export(
                    model,
                    (example,),
                    str(folder / _ONNX_FILE),
                    input_names=["input_ids"],
                    output_names=["logits"],
                    dynamic_axes={"input_ids": {1: "tokens"}},
                    opset_version=20,
                    dynamo=False,
                )
            except torch.onnx.OnnxExporterError as error:
                raise InputError(
                    f"This {self.info.architecture} encoder cannot be exported to ONNX ({str(error)[:200]}). "
                    "Choose another `base_model`."
                ) from None
        return folder / _ONNX_FILE


# Quantization to 8 bits. ONNX Runtime's own tool gives all of a text's activations one scale, so a single outlier,
# which encoders such as RoBERTa have in a few tokens, coarsens the rest. Here each token has its own.


def _quantize(graph: onnx.GraphProto) -> None:
    """Rewrite the encoder's linear layers and embedding tables. The head is a Gemm, and stays in float32."""
    matrices = {
        tensor.name: tensor
        for tensor in graph.initializer
        if len(tensor.dims) == 2 and tensor.data_type == TensorProto.FLOAT
    }
    builder = _GraphBuilder()
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in matrices:
            builder.linear(node.input[0], numpy_helper.to_array(matrices[node.input[1]]), node.output[0])
        elif node.op_type == "Gather" and node.input[0] in matrices and not any(a.i for a in node.attribute):
            builder.lookup(numpy_helper.to_array(matrices[node.input[0]]), node.input[1], node.output[0])
        else:
            builder.nodes.append(node)
    used = {name for node in builder.nodes for name in node.input}
    constants = [*(tensor for tensor in graph.initializer if tensor.name in used), *builder.constants]
    graph.CopyFrom(helper.make_graph(builder.nodes, graph.name, graph.input, graph.output, constants))


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self._activations: dict[str, tuple[str, str]] = {}
        self._zero, self._step = self._constant(np.uint8(128)), self._constant(np.float32(1 / 127))

    def linear(self, inputs: str, weights: Any, output: str) -> None:
        # The weights take 7 bits, because on a CPU without VNNI the sum of two full products overflows.
        rounded, scales = _rounded(weights, axis=0, largest=63)
        if inputs not in self._activations:
            peak = self._node("ReduceMax", self._node("Abs", inputs), self._constant(np.array([-1])))
            peak = self._node("Max", peak, self._constant(np.float32(1e-12)))
            scaled = self._node("Div", inputs, peak)
            self._activations[inputs] = self._node("QuantizeLinear", scaled, self._step, self._zero), peak
        activations, peak = self._activations[inputs]
        sums = self._node("MatMulInteger", activations, self._constant(rounded), self._zero)
        scaled = self._node("Mul", self._as_float(sums), self._constant(scales[0] / 127))
        self._node("Mul", scaled, peak, output=output)

    def lookup(self, table: Any, ids: str, output: str) -> None:
        rows, scales = (self._node("Gather", self._constant(part), ids) for part in _rounded(table, 1, 127))
        self._node("Mul", self._as_float(rows), scales, output=output)

    def _as_float(self, name: str) -> str:
        return self._node("Cast", name, to=TensorProto.FLOAT)

    def _node(self, kind: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"int8/{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"int8.{len(self.constants)}"))
        return self.constants[-1].name


def _rounded(weights: Any, axis: int, largest: int) -> tuple[Any, Any]:
    scales = np.abs(weights).max(axis=axis, keepdims=True).clip(min=1e-12) / largest
    return np.round(weights / scales).astype(np.int8), scales


class ClassifierGate(ProfileGate):
    """Compares the probabilities of the labels, where a chat model's gate compares those of the next token."""

    def __init__(
        self, converter: ClassifierConverter, limits: GateLimits, dataset: Path | None, reporter: Reporter
    ) -> None:
        texts, source = choose_texts(converter.config.rule, dataset, limits.tokens)
        super().__init__(converter, limits, reporter, source)
        self._converter, self._rows = converter, [converter.tokenizer.ids(text) for text in texts]

    def select(
        self, quantization: Quantization, output: Path, scratch: Path
    ) -> tuple[Checkpoint, GateReport]:
        """Serve float32 where 8 bits pass the spec's limits, but would still cost accuracy."""
        checkpoint, report = super().select(quantization, output, scratch)
        if (
            report.passed
            and (report.kl_divergence or 0) > _HARMLESS_KL_DIVERGENCE
            and not self._limits.max_size_gb
        ):
            self._converter.note(
                f"At 8 bits this classifier changes ({report.figures()}), so it is not quantized."
            )
            return super().select("none", output, scratch)
        return checkpoint, report

    def measure(self, folder: Path, checkpoint: Checkpoint) -> Measurement:
        engine, pairs = OnnxClassifier(folder / checkpoint.weights, usable_cpus()), []
        for ids, reference in zip(self._rows, self._reference, strict=True):
            pairs.append((reference, dict(enumerate(engine.log_probabilities(ids).tolist()))))
            self._reporter.progress(f"Checking {checkpoint.profile}", len(pairs), len(self._rows))
        return Measurement(
            profile=checkpoint.profile,
            size_bytes=checkpoint.size_bytes,
            kl_divergence=fmean(kl_divergence(*pair) for pair in pairs),
            top_token_agreement=fmean(same_top_token(*pair) for pair in pairs),
            tokens=len(pairs),
        )

    @cached_property
    def _reference(self) -> list[Prediction]:
        """The predictions of the model as trained. Its adapter is not merged, so a wrong merge cannot pass."""
        logits = outputs_of(
            self._converter.load(),
            self._rows,
            lambda done: self._reporter.progress("Running the unquantized model", done, len(self._rows)),
        )
        return [dict(enumerate(row)) for row in logits.log_softmax(dim=1).tolist()]
