"""Converts a model folder and an adapter to a complete checkpoint folder.

`Converter` merges the adapter and writes GGUF, safetensors or compressed-tensors. `UnmergedConverter` writes the
adapter alone, for an engine to apply to a shared base checkpoint.
"""

import re
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import TokenType

from modelyard.chat.config import ChatFormat
from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.vocabulary import sees
from modelyard.checkpoints import gguf_export
from modelyard.checkpoints.config import (
    CHECKPOINT_FILE,
    Checkpoint,
    Engine,
    EngineName,
    ModelInfo,
    Precision,
    Profile,
    has_fp8,
    target_hardware,
)
from modelyard.checkpoints.files import read_json, weight_files, write_json
from modelyard.checkpoints.gguf_export import write_gguf
from modelyard.checkpoints.inspection import inspect_adapter, inspect_model
from modelyard.checkpoints.merging import (
    NeedsPeftError,
    adapter_tensors,
    lora_scale,
    merge,
    qlora_precision,
    rounded,
)
from modelyard.checkpoints.passages import calibration_passages
from modelyard.checkpoints.projector import PROJECTOR_FILE, projector_obstacle, write_projector
from modelyard.checkpoints.tensors import (
    Array,
    Tensor,
    Weights,
    bare,
    is_tower,
    read_safetensors,
    write_safetensors,
)
from modelyard.checkpoints.unpickling import unpickled
from modelyard.checkpoints.vocabulary import (
    UNKNOWN_RULES,
    Vocabulary,
    read_config,
    vocabulary_of,
    write_tokenizer_files,
)
from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.schema import Trust

_GGUF_FILE = "model.gguf"

_PROJECTION = re.compile(r"layers\.\d+\.(self_attn|mlp)\.\w+_proj")
_LORA_ROLES = ("lora_A.weight", "lora_B.weight")
_GGUF_BLOCK = 32
_Updates = dict[str, tuple[Tensor, Tensor]]

_UNCOMPRESSED_LAYERS = ("lm_head", "gate", "router", "shared_expert_gate")


def convert(
    model_folder: Path,
    output: Path,
    profile: Profile = "q8",
    adapter: Path | None = None,
    *,
    engine: Engine = "auto",
    chat_format: ChatFormat | None = None,
    trust: Trust | None = None,
    reporter: Reporter = SILENT,
) -> Checkpoint:
    """Write one checkpoint, without the gate."""
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output, prefix=".scratch-") as scratch:
        converter = Converter(
            model_folder, adapter, Path(scratch), engine, chat_format, trust or Trust(), reporter
        )
        return converter.write(converter.nearest(profile), output)


class Converter:
    """Checks a model and chooses its engine once, then writes it at any number of profiles."""

    base: Path | None = None
    """The folder of the base checkpoint, if this converter writes an unmerged adapter to run on it."""

    def __init__(
        self,
        folder: Path,
        adapter: Path | None,
        scratch: Path,
        engine: Engine,
        chat_format: ChatFormat | None,
        trust: Trust,
        reporter: Reporter,
        hardware: str | None = None,
        *,
        qlora: Precision | None = None,
        dataset: Path | None = None,
        text_only: bool = False,
    ) -> None:
        """`qlora` is the precision of a QLoRA adapter that has no qlora.json. `dataset` is used to calibrate iq4.

        A model that sees keeps its vision tower, unless `text_only` is set.
        """
        self.folder, self.adapter = unpickled(folder, scratch, trust), adapter
        self._dataset = dataset
        self.qlora = (qlora_precision(adapter) or qlora) if adapter else None
        self.scratch, self.trust, self._reporter = scratch, trust, reporter
        self.notes: list[str] = []
        self.info = inspect_model(self.folder, trust)
        if self.info.head != "causal_lm":
            raise InputError(
                f"The {self.info.architecture} model in {folder} is not a causal language model. "
                "Use one that generates text as `base_model`."
            )
        if adapter:
            self.adapter = unpickled(adapter, scratch, trust, is_adapter=True)
            inspect_adapter(self.adapter, self.folder, trust)
        self.is_gguf = self.info.weight_format == "gguf"
        self._config = self._read_config()
        self.encoder = self._load_encoder(chat_format)
        if text_only or self.is_gguf:
            self.encoder = self.encoder.without_sight()
        if self.encoder.sight:
            self.encoder = self.encoder.reading(dataset) if dataset else self.encoder
            self.info = self.info.model_copy(update={"with_tower": True})
        self.engine = self._choose_engine(engine)
        self.hardware = hardware or target_hardware(self.engine)
        for note in self.encoder.notes:
            self.note(note)

    @property
    def profiles(self) -> list[Profile]:
        """The profiles that can be written for this model and engine, smallest first."""
        if self.info.quantized or self.engine == "transformers":
            return ["none"]
        if self.engine == "vllm":
            return ["q4", "q8", "none"] if is_installed() else ["none"]
        return ["q4", "iq4", "q5", "q8", "none"]

    @cached_property
    def trained_model(self) -> Any:
        """The model in transformers, as it was trained. It stays loaded until `unload`."""
        from modelyard.checkpoints.loading import load_model

        model = load_model(self.folder, self.info, self.adapter, qlora=self.qlora, scratch=self.scratch)
        if hasattr(model, "stream"):
            self._reporter.info("The unquantized model does not fit in memory, so it runs a layer at a time.")
        return model

    def unload(self) -> None:
        if vars(self).pop("trained_model", None) is not None:
            from modelyard.checkpoints.loading import release_memory

            release_memory()

    def nearest(self, profile: Profile) -> Profile:
        """Return `profile` if it can be written. If the model or engine is never quantized, warn and return "none"."""
        if profile in self.profiles:
            return profile
        if self.info.quantized:
            self.note("The model came quantized and is taken as it is; `quantization` does not apply.")
        elif self.engine == "transformers":
            self.note(f"The transformers engine runs unquantized weights, so {profile} does not apply.")
        else:
            scheme_for(profile, self.hardware)  # raises an error that says why vLLM cannot have this profile
        return "none"

    def write(self, profile: Profile, output: Path) -> Checkpoint:
        context = self.info.context_length
        if self.is_gguf:
            files = _copy(weight_files(self.folder, self.trust)[1], output)
            self._write_description_files(self._config, output)
        elif self.engine == "llama.cpp":
            context = gguf_export.context_length(self._config, context)
            if context < self.info.context_length:
                self.note(
                    f"llama.cpp runs this model exactly only up to {context} tokens, so that is its context. "
                    f"Another `engine` serves all {self.info.context_length}."
                )
            files = [self._write_gguf(profile, context, output)]
            if sight := self.encoder.sight:
                weights, config = self._merged
                write_projector(output / PROJECTOR_FILE, config, sight, weights, profile)
                files.append(output / PROJECTOR_FILE)
        else:
            files = self._write_safetensors(profile, output)
        checkpoint = Checkpoint(
            engine=self.engine,
            weights=files[0].name if self.engine == "llama.cpp" else ".",
            architecture=self.info.architecture,
            profile=profile,
            context_length=context,
            size_bytes=sum(path.stat().st_size for path in files),
            sees=self.encoder.sight is not None,
        )
        checkpoint.write(output / CHECKPOINT_FILE)
        return checkpoint

    def _write_gguf(self, profile: Profile, context: int, output: Path) -> Path:
        weights, config = self._merged
        inputs = self._calibrate() if profile == "iq4" else {}
        architecture, settings, tensors = gguf_export.to_gguf(config, weights, inputs)
        self._write_description_files(config, output)
        vocabulary = self._gguf_vocabulary(tensors["token_embd.weight"].shape[0], output)
        settings["context_length"] = context
        if architecture == "qwen3vl":  # its first layers also take what the tower's inner blocks give
            settings["n_deepstack_layers"] = len(config["vision_config"].get("deepstack_visual_indexes", ()))
        write_gguf(output / _GGUF_FILE, architecture, settings, tensors, vocabulary, profile, self._reporter)
        return output / _GGUF_FILE

    def _calibrate(self) -> dict[str, Array]:
        advance = partial(self._reporter.progress, "Calibrating")
        advance(0, None)
        model = self.trained_model
        from modelyard.checkpoints.calibration import measure_inputs

        passages = calibration_passages(self.encoder, self._dataset, self.info.context_length)
        return measure_inputs(model, passages, advance)

    def _write_safetensors(self, profile: Profile, output: Path) -> list[Path]:
        weights, config = self._merged
        if profile == "none":
            write_safetensors(weights, output / "model.safetensors", self._reporter)
        else:
            plain = self.scratch / "plain"
            if not plain.exists():
                plain.mkdir()
                self._write_safetensors("none", plain)
            scheme = scheme_for(profile, self.hardware)
            self._reporter.info(f"Compressing to {scheme} for {self.hardware}")
            _compress(plain, inspect_model(plain, self.trust), scheme, output, self.scratch)
            config = read_json(output / "config.json")
        self._write_description_files(config, output)
        return sorted(output.glob("*.safetensors"))

    def _write_description_files(self, config: dict[str, Any], output: Path) -> None:
        _copy(self.folder.glob("generation_config.json"), output)
        if self.info.remote_code:
            _copy(self.folder.glob("*.py"), output)
        write_json(config, output / "config.json")
        self.encoder.save(output)

    @cached_property
    def _merged(self) -> tuple[Weights, dict[str, Any]]:
        """The merged weights and their config. They are merged lazily, unless only peft can merge them."""
        weights = read_safetensors(*weight_files(self.folder, self.trust)[1])
        if not self.adapter:
            return weights, self._config
        if self.qlora:
            from modelyard.checkpoints.loading import linear_layers

            weights = rounded(weights, linear_layers(self.folder, self.info), self.qlora)
        try:
            return merge(weights, self._config, self.adapter)
        except NeedsPeftError as error:
            self._reporter.info(f"The adapter {error}, so peft merges it, which takes longer.")
        from modelyard.checkpoints.loading import merge_with_peft

        return merge_with_peft(self.folder, self.info, self.adapter, self.scratch, self.qlora)

    def _read_config(self) -> dict[str, Any]:
        if self.is_gguf:
            return read_config(weight_files(self.folder, self.trust)[1])
        return read_json(self.folder / "config.json")

    def _load_encoder(self, chat_format: ChatFormat | None) -> ChatEncoder:
        folder = self.folder
        if self.is_gguf and not (folder / "tokenizer.json").exists():
            folder = self.scratch / "tokenizer"
            folder.mkdir()
            write_tokenizer_files(weight_files(self.folder, self.trust)[1][0], folder)
        return ChatEncoder.load(folder, chat_format, self.adapter)

    def _choose_engine(self, engine: Engine) -> EngineName:
        if self.is_gguf and engine not in ("auto", "llama.cpp"):
            raise InputError(f"{self.folder} holds GGUF, which only llama.cpp serves. Set `engine: auto`.")
        if engine in ("transformers", "vllm"):
            return engine
        if self.is_gguf or not (obstacle := self._gguf_obstacle()):
            return "llama.cpp"
        problem = f"This model cannot be converted for llama.cpp, because {obstacle}."
        if engine == "llama.cpp":
            raise InputError(f"{problem} Set `engine` to auto, transformers or vllm.")
        self.note(f"{problem} It is served from safetensors by the slower transformers engine.")
        return "transformers"

    def _gguf_obstacle(self) -> str | None:
        """Why the model cannot be converted for llama.cpp, or None if it can."""
        if self.info.quantized:
            return "it came quantized"
        if obstacle := gguf_export.obstacle(self._config):
            return obstacle
        if obstacle := projector_obstacle(self._config, self.encoder):
            return obstacle
        if self._config["model_type"] == "gemma2" and gguf_export.obstacle(self._merged[1]):
            return "its adapter unties the output head from the embeddings"
        return None if self._vocabulary else "its tokenizer is neither byte-level BPE nor SentencePiece"

    @cached_property
    def _vocabulary(self) -> Vocabulary | None:
        return vocabulary_of(self.encoder.tokenizer)

    def _gguf_vocabulary(self, size: int, saved: Path) -> Vocabulary:
        assert self._vocabulary is not None
        # Gemma 3 1B's own tokenizer has an image token, for which the model has no embedding.
        needed = self.encoder.vocabulary_size
        if size < needed and (
            any(kind != TokenType.CONTROL for kind in self._vocabulary.types[size:])
            or ChatEncoder.load(self.folder).vocabulary_size < needed
        ):
            raise InputError(
                f"The tokenizer of {self.adapter or self.folder} has {needed} tokens, "
                f"but the model has {size} embeddings. Use the tokenizer that it was trained with."
            )
        if self._vocabulary.kind == "gpt2" and self._vocabulary.rules == UNKNOWN_RULES:
            self.note(
                "llama.cpp does not know how this tokenizer cuts text into words. The endpoint sends token "
                "ids and is unaffected, but other programs that load the GGUF file may tokenize differently."
            )
        start = read_json(saved / "tokenizer_config.json").get("bos_token")
        start = start["content"] if isinstance(start, dict) else start
        added = self.encoder.text("")
        return replace(
            self._vocabulary.resized(size),
            start_id=added[0] if added else start and self.encoder.tokenizer.token_to_id(start),
            adds_start=bool(added),
            stop_ids=self.encoder.stop_ids,
            template=self.encoder.template,
        )

    def note(self, message: str) -> None:
        """Warn the user once, and keep the message for the summary."""
        if message not in self.notes:
            self.notes.append(message)
            self._reporter.warn(message)


def _copy(files: Iterable[Path], folder: Path) -> list[Path]:
    return [shutil.copyfile(path, folder / path.name) for path in files]


# Unmerged adapters, which an engine applies to a base checkpoint as it runs.


def sharing_obstacle(adapter: Path, model_type: str) -> str | None:
    """Why the engines cannot apply this adapter unmerged, or None if they can.

    The text completes the sentence "its adapter ...".
    """
    try:
        tensors = adapter_tensors(adapter, model_type)
    except NeedsPeftError as error:
        return str(error)
    if sees(adapter):
        return "sees pictures, and a shared base has no vision tower"
    if qlora_precision(adapter):
        return "was trained by QLoRA, on other weights than the shared ones"
    for module, role in tensors:
        if role == "lora_magnitude_vector":
            return "is a DoRA"
        if bare(module).endswith(("embed_tokens", "wte", "lm_head")):
            return "trains tokens or the output head"
        if role not in _LORA_ROLES or not _PROJECTION.fullmatch(bare(module)):
            return f"changes {module}, which the engines only take merged"
    return None


class UnmergedConverter(Converter):
    """Writes the adapter alone, so its engine and its quantization are those of the base checkpoint."""

    def __init__(self, base: Path, base_key: str, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.base, self._base_key = base, base_key
        self._base_checkpoint = Checkpoint.read(base / CHECKPOINT_FILE)

    @property
    def profiles(self) -> list[Profile]:
        return [self._base_checkpoint.profile]

    def nearest(self, profile: Profile) -> Profile:
        return self._base_checkpoint.profile

    def write(self, profile: Profile, output: Path) -> Checkpoint:
        is_gguf, updates = self._base_checkpoint.engine == "llama.cpp", self._updates()
        file = self._write_lora_gguf(updates, output) if is_gguf else self._write_peft(updates, output)
        self._write_description_files(self._config, output)
        checkpoint = self._base_checkpoint.model_copy(
            update={
                "weights": file.name if is_gguf else ".",
                "size_bytes": self._base_checkpoint.size_bytes + file.stat().st_size,
                "base": self._base_key,
            }
        )
        checkpoint.write(output / CHECKPOINT_FILE)
        return checkpoint

    def _updates(self) -> _Updates:
        """Each module's down and up matrix. The scale is folded into the up matrix, since engines compute it
        differently.
        """
        assert self.adapter is not None
        options = read_json(self.adapter / "adapter_config.json")
        tensors, updates = adapter_tensors(self.adapter, self._config["model_type"]), {}
        for module in dict.fromkeys(module for module, _ in tensors):
            down, up = (tensors[module, role] for role in _LORA_ROLES)
            updates[module] = down, Tensor.of(up.load() * lora_scale(options, module, down.shape[0]))
        return updates

    def _write_lora_gguf(self, updates: _Updates, output: Path) -> Path:
        architecture, tensors = gguf_export.lora_to_gguf(self._config, updates)
        writer = gguf.GGUFWriter(output / "adapter.gguf", architecture)
        try:
            writer.add_type(gguf.GGUFType.ADAPTER)
            writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
            writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)  # with alpha 0, llama.cpp applies no scale
            for name, tensor in tensors.items():
                values = tensor.load()
                # Pad the rank with zeros to a whole block. Otherwise llama.cpp multiplies these rows one number at
                # a time, which is slow.
                padding = [(0, 0), (0, 0)]
                axis = 0 if name.endswith("lora_a") else 1
                padding[axis] = (0, -values.shape[axis] % _GGUF_BLOCK)
                values = np.pad(values, padding)
                is_exact = self._base_checkpoint.profile == "none" or values.shape[1] % _GGUF_BLOCK
                kind = gguf.GGMLQuantizationType.F16 if is_exact else gguf.GGMLQuantizationType.Q8_0
                writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        return output / "adapter.gguf"

    def _write_peft(self, updates: _Updates, output: Path) -> Path:
        ranks = {module: down.shape[0] for module, (down, _) in updates.items()}
        rank = max(ranks.values())
        others = {module: each for module, each in ranks.items() if each != rank}
        options = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": list(updates)}
        scales = {"r": rank, "lora_alpha": rank, "rank_pattern": others, "alpha_pattern": others}
        write_json(options | scales, output / "adapter_config.json")
        weights = {
            f"base_model.model.{module}.{role}": tensor
            for module, pair in updates.items()
            for role, tensor in zip(_LORA_ROLES, pair, strict=True)
        }
        write_safetensors(weights, output / "adapter_model.safetensors", self._reporter)
        return output / "adapter_model.safetensors"


# Quantization for vLLM, with the compressed-tensors library. llm-compressor uses the same library, but it requires
# an older transformers than training does, so it cannot be installed here.


def is_installed() -> bool:
    """Whether compressed-tensors, an optional extra, is installed."""
    return find_spec("compressed_tensors") is not None


def scheme_for(profile: Profile, hardware: str) -> str:
    """The compressed-tensors scheme of a profile. None of them needs calibration data."""
    if profile == "q5":
        raise InputError("vLLM has no 5-bit format. Set `quantization` to q8, q4, none or auto.")
    if profile == "iq4":
        raise InputError("iq4 is llama.cpp's format. For vLLM, set `quantization` to q8, q4, none or auto.")
    if not is_installed():
        raise InputError(
            f"`quantization: {profile}` with `engine: vllm` needs compressed-tensors. "
            "Install it with `pip install 'modelyard[compress]'`, or set `quantization: none`."
        )
    if profile == "q4":
        return "W4A16"
    return "FP8_DYNAMIC" if has_fp8(hardware) else "W8A16"


def _compress(folder: Path, info: ModelInfo, scheme: str, destination: Path, scratch: Path) -> None:
    import torch
    from compressed_tensors.compressors import ModelCompressor, compress_module
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme

    from modelyard.checkpoints.loading import config_of, load_model

    model = load_model(folder, info, scratch=scratch, streamed=True)
    preset = preset_name_to_scheme(scheme, ["Linear"])
    group = (preset.weights and preset.weights.group_size) or 1
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    kept = [
        name
        for name, layer in layers.items()
        if name.rpartition(".")[2] in _UNCOMPRESSED_LAYERS
        or layer.in_features % group
        or (info.with_tower and is_tower(name))
    ]
    # transformers stacks experts into one tensor, which vLLM would expect to be compressed like the rest.
    if len(kept) == len(layers) or any(".experts." in name for name, _ in model.named_parameters()):
        raise InputError(
            f"The layers of this {info.architecture} cannot be compressed to {scheme} for vLLM. "
            "Set `quantization: none`, or give a `base_model` that comes quantized."
        )
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": preset}, ignore=kept))
    compressor = ModelCompressor.from_pretrained_model(model)
    chosen = {layers[name] for name in layers.keys() - kept}

    def compress(module: Any) -> None:
        if module in chosen:
            _set_scale(module, preset.weights)
            compress_module(module)

    write_safetensors(model.stream.written(model, compress), destination / "model.safetensors")
    # Every layer is compressed by now, so this only records the formats.
    compressor.compress_model(model, skip_compressed=True)
    write_json(config_of(model), destination / "config.json")
    compressor.update_config(str(destination))


def _set_scale(layer: Any, arguments: Any) -> None:
    """Set a layer's scales from the range of each row, or of each group within a row."""
    from compressed_tensors.quantization.utils import calculate_qparams

    groups = layer.weight.detach().unflatten(1, (layer.weight_scale.shape[1], -1))
    scale, _ = calculate_qparams(groups.amin(dim=2), groups.amax(dim=2), arguments)
    layer.weight_scale.data.copy_(scale)
