"""What every method's trainer shares, and how one is built."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor
from transformers import PreTrainedTokenizerFast, PrinterCallback, Trainer

from modelyard.training.batches import Batch, pad, sequences
from modelyard.training.config import HeldOutScore, TrainingConfig
from modelyard.training.layers import UNMEASURED, enable_fast_head, enable_lean_layers
from modelyard.training.models import restore_weights, trained_weights
from modelyard.training.packing import enable_packing
from modelyard.training.plan import TrainingPlan
from modelyard.training.preparation import TokenRecord
from modelyard.training.sharding import adding_adapter, average_gradients, forget_failed_pass

_WEIGHTS_FILE = "trained.safetensors"


class AdapterTrainer(Trainer):
    """A mixin that comes before TRL's trainer, whose data preparation it turns off.

    Each method adds a static `configure(config, good_share, **common)`, which returns TRL's arguments.
    """

    model: Any
    data_collator: Any
    train_dataset: Any
    _metrics: Any
    accuracy_metric: str | None = None
    packed = sharded = False
    tokens_seen: Tensor | int = 0

    @staticmethod
    def collate(records: Sequence[TokenRecord], pad_id: int, plan: TrainingPlan, packed: bool) -> Batch:
        """Pad every chosen sequence, then every rejected one. A method that is not paired replaces this."""
        return pad(sequences(records) + sequences(records, side=1), pad_id)

    def measure(self, held_out: Dataset, report: Callable[[int, int], None]) -> HeldOutScore:
        """Score the held-out rows, in a way that does not depend on the batch size. `report` gets the progress."""
        self.model.eval()
        loss = weights = 0.0
        right: list[bool] = []
        preferred, done = 0.0, 0
        for records in _in_batches(held_out, self.args.per_device_train_batch_size):
            with torch.no_grad(), self.accelerator.autocast():
                mean, weight, replies = self._measure_batch(self._prepare_inputs(self.data_collator(records)))
            loss, weights, done = loss + mean * weight, weights + weight, done + len(records)
            right += replies
            if self.accuracy_metric:
                preferred += self._metrics["eval"][self.accuracy_metric][-1] * weight
            report(done, len(held_out))
        self._metrics["eval"].clear()
        accuracy = fmean(right) if right else preferred / weights if self.accuracy_metric else None
        # Validation is skipped, since the caller explains a loss that is not finite.
        return HeldOutScore.model_construct(loss=loss / weights, accuracy=accuracy, replies=len(right))

    def _measure_batch(self, batch: Batch) -> tuple[float, int, list[bool]]:
        """The batch's mean loss, the number of terms in that mean, and whether each graded reply is right."""
        return float(self.compute_loss(self.model, batch)), len(batch["input_ids"]), []  # type: ignore[arg-type]

    def training_step(self, model: torch.nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        loss = self.accumulate_gradients(model, inputs, num_items_in_batch)
        if self.args.world_size > 1 and self.accelerator.sync_gradients:
            average_gradients(model)
        return loss

    def accumulate_gradients(self, model: torch.nn.Module, inputs: Batch, num_items_in_batch: Any) -> Tensor:
        """Add this batch's gradients to the model's, and return its loss."""
        return super().training_step(model, inputs, num_items_in_batch)

    def _sync_replicated_trainable_parameters(self, model: torch.nn.Module) -> None:
        """Nothing to do: one seed gives every process the same adapter, and `training_step` keeps them alike."""

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Round the warm-up down. Its first step has a learning rate of zero, which would waste a very short run."""
        if self.args.warmup_steps < 1:
            self.args.warmup_steps = int(self.args.warmup_steps * num_training_steps)
        return super().create_scheduler(num_training_steps, optimizer)

    def floating_point_ops(self, inputs: Batch) -> int:
        """Count the batch's tokens instead. The stock method walks all parameters for a figure that is not used."""
        self.tokens_seen += sum(batch["attention_mask"].sum() for batch in inputs.get("passes", [inputs]))
        return 0

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        for name in UNMEASURED:
            self._metrics["train"].pop(name, None)
        super().log(logs, start_time)
        self.state.log_history.clear()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save only the weights that train, so that a resumed run's reference stays as it was loaded."""
        if output_dir and self.args.should_save:
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            save_file(trained_weights(self.model), Path(output_dir, _WEIGHTS_FILE))

    def _save_rng_state(self, output_dir: str) -> None:
        """Have the first process write every process's random state, since the others may be on other machines."""
        with TemporaryDirectory() as folder:
            super()._save_rng_state(folder)
            files = gather_object([(path.name, path.read_bytes()) for path in Path(folder).iterdir()])
        for name, content in files if self.args.should_save else []:
            Path(output_dir, name).write_bytes(content)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: object = None) -> None:
        restore_weights(self.model, load_file(Path(resume_from_checkpoint, _WEIGHTS_FILE)))

    def _prepare_dataset(self, dataset: Dataset, *_: object) -> Dataset:
        return dataset

    def _send_telemetry(self) -> None:
        pass

    def create_model_card(self, *_: object, **__: object) -> None:
        pass


def common_arguments(
    config: TrainingConfig, plan: TrainingPlan, folder: Path, run_name: str
) -> dict[str, Any]:
    """The arguments that transformers' own trainer takes, and so every method's."""
    whole_steps = config.traits.whole_steps
    return {
        "output_dir": str(folder),
        "run_name": run_name,
        "report_to": config.report_to or "none",
        "seed": config.seed,
        "num_train_epochs": config.effective_epochs,
        "max_steps": config.max_steps or -1,
        "per_device_train_batch_size": config.batch_size * (plan.accumulation if whole_steps else 1),
        "gradient_accumulation_steps": 1 if whole_steps else plan.accumulation,
        "learning_rate": plan.learning_rate,
        "lr_scheduler_type": "constant_with_warmup" if config.scheduler == "constant" else config.scheduler,
        "warmup_steps": config.warmup_ratio,
        "weight_decay": config.weight_decay,
        "max_grad_norm": config.max_grad_norm,
        "use_cpu": plan.device.kind == "cpu",
        "bf16": plan.precision == "bfloat16",
        "fp16": plan.precision == "float16",
        "activation_checkpointing": plan.gradient_checkpointing,
        "logging_steps": 1,
        # The filter would log a made-up loss in place of NaN.
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "save_total_limit": 2,
        "disable_tqdm": True,
        "remove_unused_columns": False,
        "dataloader_pin_memory": plan.device.kind == "cuda",
    }


def make_arguments(
    config: TrainingConfig, plan: TrainingPlan, good_share: float, folder: Path, run_name: str
) -> Any:
    common = common_arguments(config, plan, folder, run_name)
    if not config.traits.scores:
        common["router_aux_loss_coef"] = 0.0  # routers stay frozen, so their balancing loss is left out
    return _trainer_class(config).configure(config, good_share, **common)


def make_trainer(
    config: TrainingConfig,
    plan: TrainingPlan,
    arguments: Any,
    model: PeftModel,
    dataset: Dataset,
    pad_id: int,
) -> AdapterTrainer:
    if plan.processes == 1:
        # Otherwise the trainer would spread one process over every GPU.
        arguments._n_gpu = min(arguments.n_gpu, 1)
    base: Any = model.get_base_model()
    # This keeps the trainer from moving the model or wrapping it in DDP, which cannot take shards.
    base._is_distributed_loading_by_transformers = plan.processes > 1
    packed = enable_packing(base, plan.longest)
    forget_failed_pass(base)
    weights = trained_weights(model)
    with adding_adapter(base):  # TRL adds a copy as the reference
        trainer: AdapterTrainer = _trainer_class(config)(
            model=model,
            args=arguments,
            train_dataset=dataset,
            data_collator=partial(_trainer_class(config).collate, pad_id=pad_id, plan=plan, packed=packed),
            processing_class=_only_padding(pad_id),
        )
    trainer.packed, trainer.sharded, trainer.processing_class = packed, plan.shard, None
    trainer.remove_callback(PrinterCallback)
    # TRL keeps KTO's rows in order to pair prompts with mismatched replies. Our collator pairs them within each
    # batch, so the rows can be shuffled.
    arguments.train_sampling_strategy = "random"
    # TRL rounds a quantized model's adapter to 16 bits, and its copy for the reference omits added tokens.
    restore_weights(model, weights | {name.replace(".default", ".ref"): one for name, one in weights.items()})
    enable_lean_layers(model)
    if not config.traits.scores:
        enable_fast_head(base)
    return trainer


def _trainer_class(config: TrainingConfig) -> Any:
    return resolve_name(f"{__package__}.{config.traits.trainer}")


def _in_batches(dataset: Dataset, size: int) -> Iterator[list[Any]]:
    for start in range(0, len(dataset), size):
        yield [dataset[index] for index in range(start, min(start + size, len(dataset)))]


def _only_padding(pad_id: int) -> PreTrainedTokenizerFast:
    """A tokenizer to satisfy TRL. It knows only the pad token, so no other ids can come from it."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(WordLevel({"pad": pad_id}, unk_token="pad")), pad_token="pad"
    )
