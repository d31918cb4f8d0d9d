"""Exports a model as a folder that peft, transformers, llama.cpp, Ollama or ONNX Runtime loads.

Every export has a README, and one for Ollama also has a Modelfile.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import yaml

from modelyard.chat.classifier import CLASSIFIER_FILE
from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.messages import Message
from modelyard.chat.vocabulary import sees
from modelyard.checkpoints.config import CHECKPOINT_FILE, ONLY_WITH_VISION, Checkpoint, Engine, Profile
from modelyard.checkpoints.conversion import Converter
from modelyard.checkpoints.files import read_json, write_json
from modelyard.checkpoints.merging import mark_qlora, qlora_precision
from modelyard.checkpoints.projector import PROJECTOR_FILE
from modelyard.control.card import hub_id, model_card
from modelyard.control.export_formats import ExportFormat
from modelyard.core.errors import ConflictError, DamagedError, InputError
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.schema import suggest
from modelyard.installation.endpoints import generation_of, verified_folder
from modelyard.installation.snapshots import Scratch, scratch_space
from modelyard.installation.spec import WeightsSpec, spec_of, weights_spec_of
from modelyard.installation.stages import ADAPTER, BASE_MODEL, CHECKPOINT, ENDPOINT
from modelyard.installation.yard import Yard
from modelyard.registry.records import Submission
from modelyard.serving.config import GenerationConfig
from modelyard.stages.checkpoint import trained_in_four_bits
from modelyard.stages.step import Step, model_folder
from modelyard.stages.workers import NO_RUN

if TYPE_CHECKING:
    from modelyard.checkpoints.onnx_export import ClassifierConverter

_LIBRARIES = {"merged": "transformers", "adapter": "peft", "gguf": "gguf", "ollama": "gguf"}
_RELATIONS = {"merged": "finetune", "adapter": "adapter"}
_USAGE_EXAMPLES = {
    "merged": """```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(".")
tokenizer = AutoTokenizer.from_pretrained(".")
```""",
    "adapter": """```python
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

model = AutoPeftModelForCausalLM.from_pretrained(".")
tokenizer = AutoTokenizer.from_pretrained(".")
```""",
    "gguf": """```sh
llama-server --model *.gguf
```""",
    "ollama": """```sh
ollama create {id} && ollama run {id}
```""",
}
_ADAPTER_WITH_VISION = """```python
from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoTokenizer

config = PeftConfig.from_pretrained(".")
base = AutoModelForImageTextToText.from_pretrained(config.base_model_name_or_path, revision=config.revision)
model = PeftModel.from_pretrained(base, ".")
tokenizer = AutoTokenizer.from_pretrained(".")
```"""

_GGUF_WITH_PROJECTOR = f"""```sh
llama-server --model model.gguf --mmproj {PROJECTOR_FILE}
```"""

_CLASSIFIER_LIBRARIES = {"merged": "sentence-transformers", "adapter": "peft", "onnx": "onnx"}
_CLASSIFIER_EXAMPLES = {
    "merged": """from sentence_transformers import SentenceTransformer

logits = SentenceTransformer(".").encode(text)""",
    "adapter": """import torch
from peft import PeftConfig, PeftModel
from transformers import AutoModel, AutoTokenizer

adapter = PeftConfig.from_pretrained(".")
base = AutoModel.from_pretrained(adapter.base_model_name_or_path, revision=adapter.revision)
base.classifier = torch.nn.Linear(base.config.hidden_size, len(config["labels"]))
model = PeftModel.from_pretrained(base, ".").eval()
tokenizer = AutoTokenizer.from_pretrained(adapter.base_model_name_or_path, revision=adapter.revision)
states = model(input_ids=torch.tensor([tokenizer.encode(text)])).last_hidden_state[0]
pooled = states[0] if config["embedding"]["pooling"] == "cls" else states.mean(dim=0)
logits = model.classifier(pooled / pooled.norm())""",
    "onnx": """from onnxruntime import InferenceSession
from tokenizers import Tokenizer

ids = Tokenizer.from_file("tokenizer.json").encode(text).ids
logits = InferenceSession("model.onnx").run(None, {"input_ids": [ids]})[0][0]""",
}
_CLASSIFIER_USAGE = f"""```python
import json

config = json.load(open("{CLASSIFIER_FILE}"))
text = config["embedding"]["prefix"] + "The text to classify."

{{}}
label = config["labels"][int(logits.argmax())]["text"]
```"""

# Rendering these messages shows what a chat template writes around each of them.
_SYSTEM: Message = {"role": "system", "content": "probe0system"}
_QUESTION: Message = {"role": "user", "content": "probe0question"}
_ANSWER: Message = {"role": "assistant", "content": "probe0answer"}
_PROBES = re.compile("probe0(?:system|question|answer)")

_SAMPLING_FIELDS = {"do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"}
_UNSCORED = "The scores above are those of the served checkpoint, not of these files."
_FOUR_BITS = (
    " It was trained by QLoRA, so pass `quantization_config=BitsAndBytesConfig(load_in_4bit=True, "
    'bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)`: on unquantized weights it behaves differently.'
)


def _readme(
    yard: Yard, submission: Submission, format: ExportFormat, contents: str, takes_pictures: bool
) -> str:
    """The model card, with the Hub's metadata above it and instructions for loading the files below it."""
    base = BASE_MODEL.result(yard.journal.stages(submission.id))
    if base and base.is_encoder:
        header = {"library_name": _CLASSIFIER_LIBRARIES[format], "pipeline_tag": "text-classification"}
        use = _CLASSIFIER_USAGE.format(_CLASSIFIER_EXAMPLES[format])
    else:
        header = {"library_name": _LIBRARIES[format], "pipeline_tag": "text-generation"}
        use = _USAGE_EXAMPLES[format].format(id=submission.id)
    if base_model := hub_id(weights_spec_of(submission).base_model):
        header |= {"base_model": base_model, "base_model_relation": _RELATIONS.get(format, "quantized")}
    if (base and base.architecture in ONLY_WITH_VISION) or takes_pictures:
        use = (
            _ADAPTER_WITH_VISION if format == "adapter" else use.replace("ForCausalLM", "ForImageTextToText")
        )
    if takes_pictures:
        header["pipeline_tag"] = "image-text-to-text"
        use = use.replace("tokenizer = ", "processor = ").replace("AutoTokenizer", "AutoProcessor")
        use = _GGUF_WITH_PROJECTOR if format == "gguf" else use
    return (
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n{model_card(yard, submission.id)}\n"
        f"## These files\n\n{contents} The base model's licence applies. In this folder:\n\n{use}\n"
    )


def modelfile(
    weights: str, encoder: ChatEncoder, generation: GenerationConfig, context_length: int
) -> tuple[str, list[str]]:
    """Ollama's Modelfile, and warnings about where Ollama will behave differently from the endpoint."""
    template, notes = _template(encoder)
    longest_prompt = generation.max_input_tokens or context_length
    parameters: list[tuple[str, object]] = [
        ("num_ctx", min(context_length, longest_prompt + generation.max_output_tokens)),
        ("num_predict", generation.max_output_tokens),
        ("repeat_penalty", 1.0),  # Ollama's default is 1.1, and the endpoint has none
        *generation.model_dump(
            include={
                "temperature",
                "top_p",
                "top_k",
                "min_p",
                "presence_penalty",
                "frequency_penalty",
                "seed",
            },
            exclude_none=True,
        ).items(),
    ]
    tokens = [str(encoder.tokenizer.id_to_token(id)) for id in encoder.stop_ids]
    for stop in dict.fromkeys([*tokens, *encoder.stop_texts, *generation.stop]):
        if '"' in stop:
            notes.append(f"The stop word {stop!r} is left out, since a Modelfile cannot escape its quote.")
        else:
            parameters.append(("stop", f'"{stop}"'))
    files = [weights, PROJECTOR_FILE] if encoder.sight else [weights]
    lines = [*(f"FROM ./{file}" for file in files), f'TEMPLATE """{template}"""']
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in parameters), ""]), notes


def _template(encoder: ChatEncoder) -> tuple[str, list[str]]:
    """Translate the chat template into a Go template, since Ollama does not read Jinja.

    The result is built from the text that the model's template writes around each message. The notes that are
    returned with it say where the two templates differ.
    """
    start = "".join(str(encoder.tokenizer.id_to_token(id)) for id in encoder.text(""))

    def around(*messages: Message) -> list[str]:
        return _PROBES.split(encoder.prompt_text(messages).removeprefix(start))  # Ollama adds that token

    opening, before_answer, after_answer, *_, ending = around(_QUESTION, _ANSWER, _QUESTION)
    *with_system, _ = around(_SYSTEM, _QUESTION)
    notes = []
    longer = around(_SYSTEM, *[_QUESTION, _ANSWER] * 2, _QUESTION)
    if longer != [*with_system, *[before_answer, after_answer] * 2, ending]:
        notes.append(
            "This chat format moves the system prompt, or rewrites earlier turns, as a chat grows. "
            "Ollama's template does not, so its prompts differ from the endpoint's after the first reply."
        )
    template = (
        f"{{{{ if .System }}}}{'{{ .System }}'.join(map(_go_string, with_system))}"
        f"{{{{ else }}}}{_go_string(opening)}{{{{ end }}}}"
        '\n{{- range .Messages }}\n{{- if eq .Role "assistant" }}'
        f"{_go_string(before_answer)}{{{{ .Content }}}}{_go_string(after_answer)}"
        '\n{{- else if ne .Role "system" }}{{ .Content }}{{ end }}\n{{- end }}'
    )
    return template + _go_string(ending), notes


def _go_string(text: str) -> str:
    """Quote text as a Go string, so that its braces and quotes cannot end the template."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""


def export(
    yard: Yard, id: str, folder: Path, format: ExportFormat = "merged", reporter: Reporter = SILENT
) -> list[Path]:
    """Export a model, even a retired one. `folder` must be new or empty, and stays empty if the export fails."""
    if format not in get_args(ExportFormat):
        raise InputError(
            f"{format!r} is not an export format. {suggest(str(format), get_args(ExportFormat))}"
        )
    with scratch_space(yard) as scratch:
        model = _Model(yard, id, scratch, reporter)
        write = model.writer(format)
        with _all_or_nothing(folder) as draft:
            contents = write(draft)
            takes_pictures = sees(draft) or (draft / PROJECTOR_FILE).exists()
            readme = _readme(yard, model.submission, format, contents, takes_pictures)
            (draft / "README.md").write_text(readme, "utf-8")
    return sorted(folder.iterdir())


class _Model:
    """A submission's model. Each `write_` method fills a folder, and returns a description for the README."""

    def __init__(self, yard: Yard, id: str, scratch: Scratch, reporter: Reporter) -> None:
        self._yard, self._scratch, self._reporter = yard, scratch, reporter
        self.submission, self._stages = yard.submissions.get(id), yard.journal.stages(id)
        if not isinstance(spec := spec_of(self.submission), WeightsSpec):
            raise InputError(f"{id} is {spec.origin}, so it has no weights to export.")
        self._spec = spec
        if ADAPTER.name not in self._stages:
            raise ConflictError(
                f"{id} is {self.submission.status}, and has nothing to export yet. See `modelyard status {id}`."
            )
        self._qlora = trained_in_four_bits(self._spec, self._stages)
        self._base = BASE_MODEL.parse(self._stages[BASE_MODEL.name].summary)

    def writer(self, format: ExportFormat) -> Callable[[Path], str]:
        if self._base.is_encoder:
            kind, writers = "a classifier", {"merged": self.write_merged_classifier, "onnx": self.write_onnx}
        else:
            kind = "a chat model"
            writers = {"merged": self.write_merged, "gguf": self.write_gguf, "ollama": self.write_ollama}
        if format not in (writers := writers | {"adapter": self.write_adapter}):
            raise InputError(f"{self.submission.id} is {kind}. Export it as one of {', '.join(writers)}.")
        return writers[format]

    def write_merged_classifier(self, output: Path) -> str:
        self._classifier_converter().write_sentence_transformer(output)
        return f"The whole classifier, not quantized. The softmax of its output is calibrated. {_UNSCORED}"

    def write_onnx(self, output: Path) -> str:
        with suppress(DamagedError):  # a teardown has freed it
            if (stage := self._stages.get(CHECKPOINT.name)) and stage.key:
                _copy(
                    (path for path in self._held(stage.key).iterdir() if path.name != CHECKPOINT_FILE), output
                )
                return "The checkpoint that is described above. The softmax of its output is calibrated."
        self._classifier_converter().write("none", output)
        (output / CHECKPOINT_FILE).unlink()
        return f"The whole classifier, not quantized. The softmax of its output is calibrated. {_UNSCORED}"

    def _classifier_converter(self) -> "ClassifierConverter":
        from modelyard.checkpoints.onnx_export import ClassifierConverter

        adapter, trust = self._adapter(), self._yard.settings.trust
        assert adapter is not None
        return ClassifierConverter(
            self._base_folder(), adapter, self._scratch.new_folder(), trust, self._reporter
        )

    def write_adapter(self, output: Path) -> str:
        adapter = self._adapter()
        if adapter is None:
            raise InputError(
                f"{self.submission.id} is an unchanged base model, with no adapter. Export it as merged or gguf."
            )
        _copy((path for path in adapter.iterdir() if path.is_file()), output)
        address = self._spec.base_model
        base = {"base_model_name_or_path": hub_id(address) or address, "revision": None}
        if hub_id(address):
            base["revision"] = self._base.revision
        write_json(read_json(output / "adapter_config.json") | base, output / "adapter_config.json")
        contents = "The adapter and its tokenizer. peft loads the base model that it names."
        if precision := qlora_precision(output) or self._qlora:
            mark_qlora(output, precision)
            contents += _FOUR_BITS
        return f"{contents} {_UNSCORED}"

    def write_merged(self, output: Path) -> str:
        if self._base.weight_format == "gguf":
            raise InputError(
                f"{self.submission.id} came as GGUF, and has no other weights. Export it as gguf."
            )
        converter = self._converter("transformers")
        converter.write("none", output)
        (output / CHECKPOINT_FILE).unlink()
        # The chat format may end a turn with a token that the base model never stopped at.
        generation = output / "generation_config.json"
        own = read_json(generation) if generation.exists() else {}
        kept = {name: value for name, value in own.items() if name not in _SAMPLING_FIELDS}
        write_json(kept | {"eos_token_id": converter.encoder.stop_ids} | self._sampling(), generation)
        return f"The whole model, not quantized, with its tokenizer, chat template and sampling defaults. {_UNSCORED}"

    def write_gguf(self, output: Path) -> str:
        folder, contents = self._gguf_checkpoint()
        _copy(folder.glob("*.gguf"), output)
        return contents

    def write_ollama(self, output: Path) -> str:
        folder, contents = self._gguf_checkpoint()
        checkpoint = Checkpoint.read(folder / CHECKPOINT_FILE)
        _copy(folder.glob("*.gguf"), output)
        text, notes = modelfile(
            checkpoint.weights, ChatEncoder.load(folder), self._generation(), checkpoint.context_length
        )
        (output / "Modelfile").write_text(text, "utf-8")
        for note in notes:
            self._reporter.warn(note)
        return f"{contents} The Modelfile has the endpoint's chat format, stop words and sampling defaults."

    def _generation(self) -> GenerationConfig:
        """The generation settings that the model is served with, or would be if it were deployed."""
        endpoint = ENDPOINT.result(self._stages)
        if endpoint and endpoint.generation:
            return GenerationConfig.model_validate(endpoint.generation)
        return generation_of(self._yard, self.submission)

    def _sampling(self) -> dict[str, object]:
        """The generation settings, under the names that transformers uses."""
        settings = self._generation()
        if not settings.temperature:
            return {"do_sample": False}
        return {"do_sample": True} | settings.model_dump(include=_SAMPLING_FIELDS)

    def _gguf_checkpoint(self) -> tuple[Path, str]:
        """The folder of the stored GGUF checkpoint or of a newly converted one, and its description for the README."""
        converted = CHECKPOINT.result(self._stages)
        profile: Profile = "q8" if self._spec.quantization == "auto" else self._spec.quantization
        if converted and converted.checkpoint.engine == "llama.cpp":
            profile = converted.checkpoint.profile
            if not converted.checkpoint.base:  # one that has a shared base is only an adapter
                with suppress(DamagedError):  # a teardown has freed it
                    folder = self._held(str(self._stages[CHECKPOINT.name].key))
                    return folder, "The checkpoint that is described above, with its chat template."
        converter = self._converter("auto", self._dataset() if profile == "iq4" else None)
        if converter.engine != "llama.cpp":
            raise InputError(f"{self.submission.id}: {converter.notes[0]} Export it as merged.")
        folder = self._scratch.new_folder()
        converter.write(converter.nearest(profile), folder)
        return (
            folder,
            f"The model at the quantization {profile}, converted for this export and not put through the gate.",
        )

    def _converter(self, engine: Engine, dataset: Path | None = None) -> Converter:
        return Converter(
            self._base_folder(),
            self._adapter(),
            self._scratch.new_folder(),
            engine,
            self._spec.chat_format,
            self._yard.settings.trust,
            self._reporter,
            qlora=self._qlora,
            dataset=dataset,
        )

    def _base_folder(self) -> Path:
        step = Step(self._yard, self.submission, self._reporter, lambda: nullcontext(NO_RUN))
        return model_folder(step, self._spec.base_model)

    def _dataset(self) -> Path | None:
        """The prepared rows, unless they have been freed."""
        with suppress(DamagedError):
            if (stage := self._stages.get("dataset")) and stage.key:
                return self._held(stage.key)
        return None

    def _adapter(self) -> Path | None:
        key, id = self._stages[ADAPTER.name].key, self.submission.id
        try:
            return self._held(key) if key else None
        except DamagedError as error:
            raise DamagedError(f"{error} Submit a spec with `from: {id}` to build it again.") from None

    def _held(self, key: str) -> Path:
        self._yard.holds.add(key, self._scratch.holder)
        return verified_folder(self._yard, key)


@contextmanager
def _all_or_nothing(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, whose files are moved into `folder` only if the block succeeds."""
    is_new = not folder.exists()
    if not is_new and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Name a new one.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder, prefix=".draft-"))
    except OSError as error:
        raise InputError(f"{folder}: cannot be written ({error.strerror}). Name another folder.") from None
    try:
        yield draft
        for path in list(draft.iterdir()):
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(draft)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _copy(files: Iterable[Path], folder: Path) -> None:
    for path in files:
        shutil.copyfile(path, folder / path.name)
