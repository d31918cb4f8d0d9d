"""The spec, which describes one model. Most of its blocks are defined beside the code that they configure."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticCustomError

from modelyard.chat.config import (
    THINKING_SWITCH,
    ChatFormat,
    Formatter,
    PromptPart,
    Resolution,
    TemplateVariables,
)
from modelyard.checkpoints.config import Engine, GateLimits, Quantization
from modelyard.core.cron import Cron
from modelyard.core.errors import InputError
from modelyard.core.redaction import holds_secret
from modelyard.core.schema import Name, Section
from modelyard.datasets.config import DatasetConfig, DatasetSummary
from modelyard.evaluation.config import EvaluationConfig, ProfileConfig, SafetyConfig, StressConfig
from modelyard.installation.addresses import as_list
from modelyard.registry.records import Submission
from modelyard.serving.config import GenerationConfig
from modelyard.training.config import TrainingConfig

# The names that Axolotl, LLaMA-Factory and TRL use for our fields, so that an error can suggest ours.
_NAMES_IN_OTHER_TOOLS = {
    "base_model": "model model_name model_name_or_path model_id",
    "dataset": "datasets dataset_name train_file train_dataset dataset_dir data_files",
    "name": "output_dir run_name hub_model_id",
    "template": "chat_template chat_template_jinja chat_template_path",
    "adapter": "adapter_name_or_path lora_model_dir",
    "held_out": "val_set_size val_size test_size",
    "training.method": "stage rl",
    "training.epochs": "num_epochs num_train_epochs n_epochs",
    "training.batch_size": "micro_batch_size per_device_train_batch_size",
    "training.gradient_accumulation": "gradient_accumulation_steps",
    "training.learning_rate": "lr",
    "training.max_length": "sequence_len cutoff_len max_seq_length max_seq_len",
    "training.lora_type": "finetuning_type use_dora peft_use_dora load_in_4bit quantization_bit use_peft",
    "training.lora_rank": "lora_r r rank",
    "training.target_modules": "lora_target lora_target_modules lora_target_linear",
    "training.train_embeddings": "lora_modules_to_save modules_to_save additional_target",
    "training.added_tokens": "tokens special_tokens add_tokens add_special_tokens",
    "training.scheduler": "lr_scheduler lr_scheduler_type",
    "training.warmup_ratio": "warmup_steps",
    "training.beta": "pref_beta rl_beta dpo_beta",
    "training.precision": "bf16 fp16 torch_dtype dtype",
    "training.keep_best": "load_best_model_at_end",
    "training.checkpoint_seconds": "save_steps",
    "generation.max_output_tokens": "max_new_tokens",
}
_OTHER_NAMES = {theirs: ours for ours, names in _NAMES_IN_OTHER_TOOLS.items() for theirs in names.split()}
MAX_SWEEP = 256

Address = Annotated[str, Field(min_length=1, max_length=4096)]


def _check_setting_name(name: str) -> str:
    # The value is not quoted back: it may hold a key.
    if not re.fullmatch(r"\w[\w.-]{0,63}", name) or holds_secret(name):
        raise ValueError(
            "must be a name from the settings. Addresses, keys and code belong in modelyard.yaml."
        )
    return name


SettingName = Annotated[str, AfterValidator(_check_setting_name)]


class RewardTraining(DatasetConfig):
    """A reward model to train on chosen and rejected replies."""

    base_model: Address | None = None
    """The model that it starts from. Left out, the spec's own."""
    training: TrainingConfig = Field(default_factory=lambda: TrainingConfig(method="reward"))
    """The same fields as the spec's `training`. The method is always `reward`."""

    @field_validator("training", mode="before")
    @classmethod
    def _train_for_reward(cls, block: object) -> object:
        return {"method": "reward"} | block if isinstance(block, dict) else block

    @model_validator(mode="after")
    def _check_trainable(self) -> Self:
        if self.dataset is None:
            raise ValueError("needs a 'dataset' to train on. For a ready model, write `reward_model: ID`.")
        if self.training.method != "reward" or self.training.continue_from:
            raise ValueError(
                "trains from its base model by the method 'reward'. Remove method and continue_from."
            )
        return self


class Sweep(Section):
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(min_length=1)
    """For each field, as in `training.learning_rate`, the values to try. These may also stand directly in `sweep`."""
    deploy_best: bool = False
    """Deploy the one with the best held-out accuracy, or else loss, once all have finished."""

    @model_validator(mode="before")
    @classmethod
    def _gather_grid(cls, block: object) -> object:
        if not isinstance(block, dict) or "grid" in block:
            return block
        grid = {
            name: values
            for name, values in block.items()
            if isinstance(values, list | dict) or "." in str(name)
        }
        return {"grid": grid} | {name: value for name, value in block.items() if name not in grid}

    @field_validator("grid", mode="before")
    @classmethod
    def _flatten(cls, grid: object) -> object:
        if not isinstance(grid, dict):
            return grid
        flat: dict[str, object] = {}
        for name, values in grid.items():
            inner = cls._flatten(values)
            if isinstance(inner, dict):
                flat |= {f"{name}.{field}": choices for field, choices in inner.items()}
            elif isinstance(values, list):
                flat[name] = values
            else:
                raise ValueError(f"'{name}' needs a list of values to try, as in [{values}].")
        return flat


class Resubmit(Section):
    """When to submit a new version of this spec. Only the newest version of a name is resubmitted."""

    on_change: bool = False
    """When the dataset's files, or the revision of a remote dataset or base model, change."""
    cron: Cron | None = None
    """On this schedule, in UTC, such as `0 3 * * 1`."""


class Takeover(Section):
    """Shadow the alias, and take it over once agreement with the incumbent is proven."""

    min_agreement: float = Field(gt=0, lt=1)
    """The share of the alias's replies that must agree with the incumbent's, on all requests and on new ones."""
    cascade: bool = False
    """Answer only the requests that it is sure enough of, and leave the rest to the incumbent."""
    audit: float = Field(0.05, ge=0, le=1)
    """The share of its replies that the incumbent checks after the takeover."""
    scorer: SettingName | None = None
    """The scorer that may accept a reply which differs from the incumbent's: `judge`, or a function under
    `scorers`. Left out, the replies must be equal."""


class _AnyKind(Section):
    """The fields that every kind of spec has."""

    kind: ClassVar[str]
    has_weights: ClassVar = False

    name: Name
    """Every submission of a name is a new version: NAME-v1, NAME-v2, ..."""
    description: str = Field(default="", max_length=4000)
    """What this version is for, in your own words."""
    tags: list[Annotated[str, Field(min_length=1, max_length=200)]] = Field(
        default_factory=list, max_length=64
    )
    """Labels by which `status --tag` finds it."""
    from_: str | None = Field(default=None, alias="from")
    """An earlier submission to start from. What this spec leaves out is taken from that one."""
    generation: GenerationConfig = Field(default_factory=GenerationConfig)
    """The endpoint's defaults, which a request may override."""
    stress: StressConfig = Field(default_factory=StressConfig)
    """The check that a new endpoint must pass."""
    profile: ProfileConfig = Field(default_factory=ProfileConfig)
    """The speed profile that follows deployment."""
    safety: SafetyConfig = Field(default_factory=SafetyConfig)
    """The safety score that follows deployment."""
    evaluation: EvaluationConfig | None = None
    """A comparison with the base model or the promoted version."""
    takeover: Takeover | None = None
    """Replace the promoted version of this name, on the evidence of its own traffic."""
    arena: Name | None = None
    """The arena in which it competes with other models. Left out, it joins none."""
    compute: str | None = None
    """The compute profile that trains and converts it. Left out, the default in the settings."""
    grace_seconds: float | None = Field(default=None, ge=0)
    """How long it keeps its endpoint once it is inactive. Left out, as the settings say."""
    resubmit: Resubmit = Field(default_factory=Resubmit)
    """When to submit a new version without being asked."""

    @property
    def continues_from(self) -> str | None:
        """The submission whose adapter this one trains further."""
        return None

    @property
    def members(self) -> Mapping[str, float]:
        """The submissions that answer in this one's place, with their weights."""
        return {}

    @property
    def datasets(self) -> list[str]:
        """The addresses of the rows that it is trained on."""
        return []

    def generation_for(self, exact_share: float) -> GenerationConfig:
        """The generation settings, given the share of the dataset's replies that have one right answer."""
        return self.generation

    @property
    def may_be_billed(self) -> bool:
        """Whether each reply may cost money. For a blend, that depends on its members."""
        return False

    @field_validator("tags", mode="before")
    @classmethod
    def _one_or_many_tags(cls, tags: object) -> object:
        listed = tags if isinstance(tags, list) else [] if tags is None else [tags]
        return [str(tag) if isinstance(tag, int | float) else tag for tag in listed]


class ExternalSpec(_AnyKind):
    kind: ClassVar = "external"

    external: SettingName

    @property
    def origin(self) -> str:
        return f"the external API '{self.external}'"

    @property
    def may_be_billed(self) -> bool:
        return True


class BlendSpec(_AnyKind):
    kind: ClassVar = "blend"

    blend: dict[str, float]

    @property
    def members(self) -> Mapping[str, float]:
        return self.blend

    @property
    def origin(self) -> str:
        total = sum(self.blend.values())
        return "a blend of " + ", ".join(f"{id} ({weight / total:.0%})" for id, weight in self.blend.items())


class FunctionSpec(_AnyKind):
    kind: ClassVar = "function"

    function: SettingName

    @property
    def origin(self) -> str:
        return f"the function '{self.function}'"

    @property
    def may_be_billed(self) -> bool:
        return True  # nobody can tell which APIs it calls


class WeightsSpec(DatasetConfig, _AnyKind):
    """A model that is trained, converted and served here."""

    kind: ClassVar = "weights"
    has_weights: ClassVar = True

    base_model: str
    adapter: Address | None = None
    """A PEFT folder trained elsewhere. It is deployed as it is, or trained further if there is a dataset."""
    teacher: str | None = Field(default=None, min_length=1, max_length=200)
    """A deployed model, by its id or its alias, that writes the reply for each row that has only a prompt."""
    training: TrainingConfig = Field(default_factory=TrainingConfig)
    """How the adapter is trained."""
    template: str = Field(default="auto", max_length=200_000)
    """`auto` (the model's own, or a plain one), `chatml`, `alpaca`, Jinja text, or the path of a Jinja file."""
    formatter: Formatter | None = None
    """Plain templates to use in place of a chat template."""
    template_variables: TemplateVariables = Field(default_factory=dict)
    """Passed to the chat template, in training and serving alike. `enable_thinking` is off unless the data reasons."""
    omit: list[PromptPart] = Field(default_factory=list)
    """`system`, `tools` or both. What every row shares is left out, in training and for requests that carry that very
    text."""
    resolution: Resolution | None = None
    """The size in pixels at which a model sees pictures, in training and serving alike. Left out: that of the largest
    training picture, up to 1024."""
    quantization: Quantization = "q8"
    """`auto` takes the smallest profile that passes the gate."""
    engine: Engine = "auto"
    """`auto` is llama.cpp where it knows the architecture, and otherwise transformers."""
    shared_base: bool = False
    """Serve the adapter unmerged, on one engine with the others of its base model, quantization and profile."""
    speculate: bool = False
    """Use speculative decoding in llama.cpp, with drafts from its earlier replies. Repetitive replies come sooner,
    but `logprobs` is refused."""
    constrain: bool = False  # a spec that was stored without this field has no constraints
    gate: GateLimits = Field(default_factory=GateLimits)
    """How far the checkpoint may stray from the unquantized model."""
    reward_model: Address | RewardTraining | None = None
    """The model that ranks `best_of` replies: a Hub id, a folder, or a block that trains one."""
    serving: str | None = None
    """The serving profile that runs its endpoint. Left out, the default in the settings."""
    sweep: Sweep | None = None
    """Train one version for each combination of values, and stop each at its adapter."""

    @property
    def origin(self) -> str:
        """Where the model comes from, as messages and tables show it."""
        return self.base_model

    @property
    def continues_from(self) -> str | None:
        return self.training.continue_from

    @property
    def datasets(self) -> list[str]:
        return as_list(self.dataset)

    def generation_for(self, exact_share: float) -> GenerationConfig:
        return self.generation.fitted_to(exact_share)

    @property
    def is_fine_tuned(self) -> bool:
        """Whether an adapter goes on its base model."""
        return bool(self.dataset or self.adapter or self.continues_from)

    @property
    def chat_format(self) -> ChatFormat:
        """The format to serve with. What depends on the data is saved with the adapter, and is not repeated here."""
        return ChatFormat(
            template=self.template,
            formatter=self.formatter,
            template_variables=self.template_variables,
            resolution=self.resolution,
        )

    def chat_format_for(self, data: DatasetSummary) -> ChatFormat:
        """The format to train with: thinking is on if the data reasons, unless the spec says otherwise."""
        thinking = {THINKING_SWITCH: True} if data.reasoning_rows else {}
        omitted = {part: digest for part, digest in data.shared.digests.items() if part in self.omit}
        return self.chat_format.model_copy(
            update={"template_variables": thinking | self.template_variables, "omitted": omitted}
        )

    @field_validator("omit", mode="before")
    @classmethod
    def _one_or_many_parts(cls, parts: object) -> object:
        return [parts] if isinstance(parts, str) else parts

    @model_validator(mode="after")
    def _check_fields_agree(self) -> Self:
        if self.training.method == "reward":
            raise ValueError(
                "training.method 'reward' makes no chat model. Move it into a `reward_model:` block."
            )
        if self.teacher and not self.dataset:
            raise ValueError(
                "a `teacher` replies to the prompts of a `dataset`. Add one, or remove `teacher`."
            )
        if self.omit and not self.dataset:
            raise ValueError(
                "`omit` leaves out what the rows of a `dataset` share. Add one, or remove `omit`."
            )
        if self.engine == "vllm" and self.quantization == "q5":
            raise ValueError("vLLM has no 5-bit format. Set `quantization` to q8, q4, none or auto.")
        if self.speculate and self.engine in ("vllm", "transformers"):
            raise ValueError(f"`speculate` is for llama.cpp. Remove it, or `engine: {self.engine}`.")
        if self.speculate and self.takeover and self.takeover.cascade:
            raise ValueError(
                "A cascade needs log probabilities, and `speculate` gives none. Remove one of them."
            )
        if self.generation.best_of > 1 and not self.reward_model:
            raise ValueError(
                "generation.best_of above 1 needs a `reward_model` to choose. Add one, or set it to 1."
            )
        if self.evaluation and self.evaluation.scorer == "reward_model" and not self.reward_model:
            raise ValueError(
                "evaluation.scorer is 'reward_model', but the spec has no `reward_model`. Add one."
            )
        if self.sweep and self.sweep.deploy_best and not (self.dataset and self.held_out):
            raise ValueError(
                "sweep.deploy_best goes by the held-out rows. Give a `dataset`, and `held_out` above 0."
            )
        return self


WeightlessSpec = ExternalSpec | BlendSpec | FunctionSpec
ModelSpec = WeightsSpec | WeightlessSpec
WEIGHTLESS_KINDS: dict[str, type[WeightlessSpec]] = {
    each.kind: each for each in (ExternalSpec, BlendSpec, FunctionSpec)
}


class _InPlaceOfWeights(Section):
    external: SettingName | None = None
    """In place of `base_model`: a model behind another API, by its name under `external` in the settings."""
    blend: dict[str, Annotated[float, Field(gt=0, le=1e9)]] | None = Field(None, min_length=1, max_length=64)
    """In place of `base_model`: ids with their weights. Each reply comes from a member drawn at random."""
    function: SettingName | None = None
    """In place of `base_model`: a Python function, by its name under `functions` in the settings."""


class Spec(WeightsSpec, _InPlaceOfWeights):
    # A spec as people write it and as it is stored: one form with the fields of every kind, so that all of its
    # mistakes are reported at once. Everything after intake reads it by its kind, through `spec_of`.
    other_names: ClassVar = _OTHER_NAMES

    base_model: str = Field(default="", max_length=4096, validate_default=True)
    """A Hub id[@revision], a folder or an s3:// address. Required unless the spec has `external`, `blend` or
    `function`."""
    constrain: bool = True
    """Hold replies to the labels, keys, closed values and quotes of the training rows, where held-out rows gain by
    that."""

    @field_validator("base_model", mode="before")
    @classmethod
    def _require_a_model(cls, address: object, info: ValidationInfo) -> object:
        # A field that was refused is missing from `info.data`, and has a message of its own.
        if not address and not any(info.data.get(kind, True) for kind in WEIGHTLESS_KINDS):
            advice = " Without weights, give `external`, `blend` or `function`."
            raise PydanticCustomError("missing", "Field required", {"advice": advice})
        return address or ""

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if len(given := [kind for kind in ("base_model", *WEIGHTLESS_KINDS) if getattr(self, kind)]) > 1:
            raise ValueError(f"`{given[0]}` and `{given[1]}` each say what answers. Keep one of them.")
        return self


def spec_in(document: Mapping[str, Any]) -> ModelSpec:
    """Parse a stored spec into the class of its kind, leaving out the fields of the other kinds."""
    kind = next((each for name, each in WEIGHTLESS_KINDS.items() if document.get(name)), WeightsSpec)
    foreign = Spec.model_fields.keys() - kind.model_fields.keys()
    return kind.model_validate({name: value for name, value in document.items() if name not in foreign})


def spec_of(submission: Submission) -> ModelSpec:
    return spec_in(submission.document)


def weights_spec_of(submission: Submission) -> WeightsSpec:
    """The spec of a submission, for work that needs its weights."""
    if not isinstance(spec := spec_of(submission), WeightsSpec):
        raise InputError(f"{submission.id} is {spec.origin}, so it has no weights.")
    return spec
