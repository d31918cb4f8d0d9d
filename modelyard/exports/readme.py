"""An export's README: the model card, with what the Hub reads above it and how to load the files below."""

import yaml

from modelyard.checkpoints.description import ONLY_WITH_VISION
from modelyard.exports.card import hub_id, model_card
from modelyard.exports.config import ExportFormat
from modelyard.installation.spec import weights_spec_of
from modelyard.installation.stage_table import BASE_MODEL
from modelyard.installation.yard import Yard
from modelyard.registry.records import Submission

_LIBRARIES = {"merged": "transformers", "adapter": "peft", "gguf": "gguf", "ollama": "gguf"}
_RELATIONS = {"merged": "finetune", "adapter": "adapter", "gguf": "quantized", "ollama": "quantized"}
_USES = {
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


def readme(yard: Yard, submission: Submission, format: ExportFormat, contents: str) -> str:
    header = {"library_name": _LIBRARIES[format], "pipeline_tag": "text-generation"}
    if base_model := hub_id(weights_spec_of(submission).base_model):
        header |= {"base_model": base_model, "base_model_relation": _RELATIONS[format]}
    use = _USES[format].format(id=submission.id)
    base = BASE_MODEL.result(yard.journal.stages(submission.id))
    if base and base.architecture in ONLY_WITH_VISION:
        use = (
            _ADAPTER_WITH_VISION if format == "adapter" else use.replace("ForCausalLM", "ForImageTextToText")
        )
    return (
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n{model_card(yard, submission.id)}\n"
        f"## These files\n\n{contents} The base model's licence applies. In this folder:\n\n{use}\n"
    )
