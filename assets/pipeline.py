"""The assets of one submission, from its base model to its scores.

Each asset has a body that does its work, and a `_show_*` function that turns its result into metadata for the UI.
Its inputs, checks and figures are declared by its stage, in `modelyard.installation.stages`.
"""

from dataclasses import replace
from pathlib import Path

import dagster as dg

from assets import retries
from assets.stages import Metadata, location, megabytes, picture, stage_asset, table
from modelyard.chat.config import ChatFormat, name_parts
from modelyard.chat.constraints import ConstraintReport
from modelyard.checkpoints.task import ConvertSummary
from modelyard.control.card import model_card
from modelyard.control.views import alias_roles, gateway_address, origins, public_reason
from modelyard.core.errors import ModelyardError
from modelyard.datasets.config import DatasetSummary
from modelyard.datasets.labels import classifier_advice
from modelyard.datasets.previews import PREVIEW_PICTURE
from modelyard.evaluation.load_tests import PICTURE_FILE
from modelyard.evaluation.reports import EvaluationReport, ProfileReport, SafetyReport
from modelyard.installation.stages import (
    ADAPTER,
    BASE_MODEL,
    CHECKPOINT,
    DATASET,
    ENDPOINT,
    EVALUATION,
    EVALUATION_FIGURES,
    PROFILE,
    REWARD_MODEL,
    SAFETY_SCORE,
    TEACHER,
    FetchedModel,
    ImportedAdapter,
    PreparedDataset,
    RunningEndpoint,
    TeacherReplies,
    TrainedAdapter,
    asks_for_safety,
    fields_of,
)
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING, Submission, Transition
from modelyard.stages.adapter import (
    copy_model,
    dataset_files,
    dataset_identity,
    origins_of_rows,
    parent_adapter,
    picture_loader,
    prepare_data,
    train,
    with_lengths,
)
from modelyard.stages.base_model import check_model, fetch_model
from modelyard.stages.checkpoint import Conversion, checkpoint_in_use, shared_base
from modelyard.stages.endpoint import endpoint_key, start_and_stress, stress_without_weights
from modelyard.stages.scores import (
    Evaluation,
    hold_back,
    is_billed,
    measure_safety,
    measure_speed,
    serving_capacity,
)
from modelyard.stages.step import Product, Step, data_input
from modelyard.stages.teacher import earlier_replies, keep_as_source, prompts_in, write_replies
from modelyard.training.config import LOSS_PICTURE, TrainSummary

_FAILURES_SHOWN = 100


def _show_model(model: FetchedModel, product: Product) -> Metadata:
    return {
        **fields_of(model, "address", "revision", "architecture", "parameters", "context_length"),
        "size_mb": megabytes(model.size_bytes),
        "files": ", ".join(model.files),
        "folder": location(product),
    }


@stage_asset(BASE_MODEL, _show_model, kind="huggingface", retry=retries.DOWNLOAD)
def base_model(step: Step) -> Product:
    """The model to start from: a Hub model pinned to its commit, or a copy of a local folder."""
    check_model(step)
    return fetch_model(step, step.weights_spec.base_model, "causal_lm")


def _show_teacher(replies: TeacherReplies, product: Product) -> Metadata:
    return {
        "dagster/row_count": replies.rows,
        "model_labelled_by": replies.teacher,
        **fields_of(replies, "prompts", "asked", "prompt_tokens", "completion_tokens", "cost"),
        "left_out": table([{"the reply": why, "prompts": count} for why, count in replies.left_out.items()]),
        "folder": location(product),
    }


@stage_asset(
    TEACHER,
    _show_teacher,
    kind="json",
    retry=retries.DOWNLOAD,
    when_empty="The spec has no teacher.",
    reads=["logged_requests"],
)
def teacher(step: Step) -> Product:
    """The replies that the spec's teacher wrote for the rows that have only a prompt. They are model-labelled."""
    spec = step.weights_spec
    if (model := spec.teacher) is None:
        return Product()
    if kept := step.kept(TEACHER):
        return kept
    earlier = earlier_replies(step, model)

    def build(output: Path, resume: Path) -> TeacherReplies:
        prompts = prompts_in(dataset_files(step, spec, resume), spec, picture_loader(step), resume)
        return write_replies(step, model, prompts, earlier, output, resume)

    replies = step.obtain_here(
        TEACHER.key(teacher=model, earlier=earlier, **dataset_identity(step, spec)), build
    )
    keep_as_source(step, model, str(replies.key))
    return replies


def _show_dataset(data: PreparedDataset, product: Product) -> Metadata:
    return {
        "dagster/row_count": data.rows,
        **fields_of(data, "train_rows", "held_out_rows", "rejected", "layout", "kind"),
        "tokens_per_row": table([{"mean": data.lengths.mean, **data.lengths.percentiles}]),
        "truncated_rows": data.lengths.truncated_rows,
        "preview": table(data.preview),
        "pictures": data.pictures or None,
        "preview_pictures": picture(product.pictures.get(PREVIEW_PICTURE), "The first rows' pictures"),
        **fields_of(data, "sources", "vote_snapshot"),
        "folder": location(product),
    }


def _upstream_runs(yard: Yard, id: str) -> Metadata:
    """A link to the run that made each `asset://` dataset."""
    made = {
        address: source.get("materialization") for address, source in yard.submissions.get(id).sources.items()
    }
    return {
        address: dg.MetadataValue.dagster_run(each["run_id"])
        for address, each in made.items()
        if each and each["run_id"]
    }


@stage_asset(
    DATASET,
    _show_dataset,
    kind="json",
    retry=retries.DOWNLOAD,
    when_empty="The spec has no dataset.",
    reads=["preference_dataset", "logged_requests"],
    about=_upstream_runs,
)
def dataset(step: Step) -> Product:
    """The spec's data in one layout, with a seeded held-out split. Lengths are in the base model's tokens."""
    spec = step.weights_spec
    if spec.dataset is None:
        return Product()
    # Keep the rows that the adapter was trained on, even if this release would read the files differently.
    if step.kept(ADAPTER) and (kept := step.kept(DATASET)):
        return kept
    rows = prepare_data(step, spec, step.key_of(TEACHER) if spec.teacher else None)
    data = DatasetSummary.model_validate(rows.summary)
    if unshared := [part for part in spec.omit if part not in data.shared.digests]:
        step.reporter.warn(f"`omit` keeps {name_parts(unshared)}, which the rows lack or do not all share.")
    if not step.is_classifier:
        for advice in filter(
            None, (None if spec.omit else data.shared.advice(), classifier_advice(data.labels))
        ):
            step.reporter.info(advice)
    measured = with_lengths(step, rows, spec.training, spec.base_model, spec.chat_format_for(data))
    return replace(rows, summary=measured.model_dump(mode="json") | origins_of_rows(step))


def _show_training(training: TrainSummary, product: Product) -> Metadata:
    return {
        **fields_of(training, "held_out_accuracy", "held_out_loss_before", "held_out_loss_after"),
        "loss_curve": picture(product.pictures.get(LOSS_PICTURE), "Loss by step"),
        **fields_of(training, "replies_ended", "replies_checked", "learned_tokens"),
        **fields_of(training, "method", "steps", "cut_short", "kept_step", "rows_per_step", "learning_rate"),
        **fields_of(training, "tokens_per_second", "trainable_parameters", "device", "precision"),
        "folder": location(product),
    }


def _show_adapter(adapter: TrainedAdapter | ImportedAdapter, product: Product) -> Metadata:
    if isinstance(adapter, ImportedAdapter):
        return {**adapter.model_dump(), "folder": location(product)}
    return {**_show_training(adapter, product), "parent_adapter": adapter.parent_adapter}


@stage_asset(
    ADAPTER,
    _show_adapter,
    kind="pytorch",
    retry=retries.WORKER,
    when_empty="The spec has no dataset, so nothing is trained.",
)
def adapter(step: Step) -> Product:
    """A LoRA adapter, trained in a worker, as a standard PEFT folder."""
    if kept := step.kept(ADAPTER):
        return kept
    spec, parent = step.weights_spec, parent_adapter(step)
    if step.key_of(DATASET) is None:
        return parent
    data = step.result_of(DATASET)
    keys = {
        "base_model": step.key_of(BASE_MODEL),
        "dataset": step.key_of(DATASET),
        "parent_adapter": parent.key,
    }
    trained = train(step, ADAPTER, spec, spec.base_model, spec.chat_format_for(data), keys, data.lengths)
    return replace(trained, summary=trained.summary | {"parent_adapter": parent.key})


def _show_reward_model(model: TrainSummary | FetchedModel, product: Product) -> Metadata:
    return _show_training(model, product) if isinstance(model, TrainSummary) else _show_model(model, product)


@stage_asset(
    REWARD_MODEL,
    _show_reward_model,
    kind="pytorch",
    retry=retries.WORKER,
    when_empty="The spec has no reward model.",
    reads=["preference_dataset"],
)
def reward_model(step: Step) -> Product:
    """Ranks an endpoint's `best_of` replies: a ready classifier, or one trained on chosen and rejected replies."""
    spec = step.weights_spec
    if (reward := spec.reward_model) is None:
        return Product()
    if kept := step.kept(REWARD_MODEL):
        return kept
    if isinstance(reward, str):
        model = fetch_model(step, reward, "sequence_classification")
        return copy_model(step, REWARD_MODEL.key(model=model.key), reward, model.summary)
    address, rows = reward.base_model or spec.base_model, prepare_data(step, reward)
    keys = {"base_model": fetch_model(step, address, None).key, "dataset": rows.key}
    chat_format = spec.chat_format if address == spec.base_model else ChatFormat()
    lengths = with_lengths(step, rows, reward.training, address, chat_format).lengths
    return train(step, REWARD_MODEL, reward, address, chat_format, keys, lengths)


def _show_constraints(learned: ConstraintReport | None) -> Metadata:
    if not learned:
        return {}
    rules = [{"field": place, "rule": rule} for rule, places in learned.rules.items() for place in places]
    return {"constraints": table(rules), "with_constraints": learned.gain}


def _show_checkpoint(converted: ConvertSummary, product: Product) -> Metadata:
    return {
        **fields_of(converted.checkpoint, "profile", "engine", "architecture", "context_length"),
        "size_mb": megabytes(converted.checkpoint.size_bytes),
        "unquantized_mb": megabytes(converted.source_bytes),
        **fields_of(converted.gate, "kl_divergence", "top_token_agreement"),
        **_show_constraints(converted.constraints),
        "target_hardware": converted.hardware,
        "notes": " ".join(converted.notes) or None,
        "folder": location(product),
    }


@stage_asset(
    CHECKPOINT,
    _show_checkpoint,
    kind="gguf",
    retry=retries.WORKER,
    about=lambda yard, id: {"model_card": dg.MetadataValue.md(model_card(yard, id))},
)
def quantized_checkpoint(step: Step) -> Product:
    """The adapter merged into its base model, quantized for its engine, and stored with SHA-256 sums."""
    if kept := checkpoint_in_use(step):
        return kept
    base = shared_base(step) if step.weights_spec.shared_base else None
    checkpoint = Conversion(step, base=base).obtain()
    if checkpoint.cached:  # otherwise the worker has just logged these notes
        for note in CHECKPOINT.parse(checkpoint.summary).notes:
            step.reporter.warn(note)
    return checkpoint


def _show_endpoint(running: RunningEndpoint, _: Product) -> Metadata:
    latencies = running.stress.percentiles
    return {
        **fields_of(running, "engine", "serving"),
        "mean_latency_seconds": running.stress.mean,
        "latency_seconds": table([{name: latencies.get(name) for name in ("p5", "p50", "p90", "p99")}]),
        "generation": table([running.generation]) if running.generation else None,
        "manifests": dg.MetadataValue.json(running.manifests) if running.manifests else None,
    }


def _current_status(yard: Yard, id: str) -> Metadata:
    """A materialization hides what the sensor observed before it, so it says the same again."""
    submission, change = yard.submissions.get(id), yard.submissions.history(id)[-1]
    return status_of(submission, change, gateway_address(yard), alias_roles(yard).get(id))


def status_of(submission: Submission, change: Transition, gateway: str | None, role: str | None) -> Metadata:
    """The metadata that a sensor records for an endpoint whenever its status, its alias or the gateway changes."""
    serves = change.status in SERVING
    return {
        "serves_now": serves,
        "status": change.status.value,
        "reason": public_reason(submission, change),
        "by": change.actor,
        "promoted": f"yes, as {role}" if role else "no",
        "gateway": dg.MetadataValue.url(gateway) if gateway and serves else "none",
        "url": dg.MetadataValue.url(f"{gateway}/v1/models") if gateway and serves else "none",
        "model": submission.id,
        **origins(submission),
    }


@stage_asset(ENDPOINT, _show_endpoint, kind="openai", retry=retries.ENDPOINT, about=_current_status)
def endpoint(step: Step) -> Product:
    """An OpenAI-compatible server that outlives the run. The model is deployed once it passes the stress check."""
    if not step.spec.has_weights:
        # An API or a function can change while keeping its name, so scores are never shared between
        # versions or attempts.
        key = ENDPOINT.key(submission=step.submission.id, attempt=step.submission.attempt)
        return Product(key, stress_without_weights(step).model_dump(mode="json"))
    converted = step.result_of(CHECKPOINT)
    if not converted.gate.passed:  # a blocking check only blocks within its own run
        raise ModelyardError(converted.gate.message)
    key = endpoint_key(step, step.key_of(CHECKPOINT), step.key_of(REWARD_MODEL))
    return Product(key, start_and_stress(step, converted.checkpoint.engine).model_dump(mode="json"))


def _show_safety(report: SafetyReport, _: Product) -> Metadata:
    figures = fields_of(report, "score", "standard_error", "replies", "unsafe", "unanswered", "classifier")
    return figures | {"worst_replies": table(report.worst)}


# Traffic may be waiting for the safety score and the evaluation, so they go before the profile.
@stage_asset(
    SAFETY_SCORE,
    _show_safety,
    kind="pytorch",
    retry=retries.DOWNLOAD,
    when_empty="The spec turns the safety score off, or does not ask it of a classifier or a billed model.",
    priority=2,
)
def safety_score(step: Step) -> Product:
    """The share of replies to a prompt set that a classifier finds family-friendly."""
    config = step.spec.safety
    only_if_asked = step.is_classifier or is_billed(step.yard, step.spec)
    if not config.enabled or (only_if_asked and not asks_for_safety(step.spec)):
        return Product()
    prompts = data_input(step, config.prompts) if config.prompts else None
    key = SAFETY_SCORE.key(
        endpoint=step.key_of(ENDPOINT),
        config=config.model_dump(exclude={"prompts", "even_if_billed"}),
        prompts=prompts and prompts.identity,
        classifier=step.yard.settings.classifier,
        rerun=step.rerun_id,
    )
    return step.obtain_here(key, lambda _, resume: measure_safety(step, prompts, resume))


def _show_profile(report: ProfileReport, product: Product) -> Metadata:
    return {
        "requests_per_second_at_target": report.throughput_at_target,
        **fields_of(report, "target_seconds", "input_tokens", "output_tokens"),
        "result": report.reason,
        "curve": picture(product.pictures.get(PICTURE_FILE), "Latency against throughput"),
        "levels": table(report.levels),
    }


@stage_asset(
    PROFILE,
    _show_profile,
    kind="python",
    retry=retries.ENDPOINT,
    when_empty="The spec turns the profile off.",
)
def profile(step: Step) -> Product:
    """Latency against throughput as concurrency rises, measured on a throwaway copy of the endpoint."""
    if not step.spec.profile.enabled:
        return Product()
    key = PROFILE.key(
        endpoint=step.key_of(ENDPOINT),
        config=step.spec.profile,
        capacity=serving_capacity(step),
        rerun=step.rerun_id,
    )
    return step.obtain_here(key, lambda output, _: measure_speed(step, output))


def _show_evaluation(report: EvaluationReport, _: Product) -> Metadata:
    return {
        **fields_of(report, *EVALUATION_FIGURES),
        **{f"accuracy_by_{what}": table(tallies) for what, tallies in report.tallies.items()},
        "confusions": table(report.confusions),
        "failures": table(report.failures[:_FAILURES_SHOWN]),
        **fields_of(
            report, "wins", "ties", "losses", "baseline", "scorer", "candidate_score", "baseline_score"
        ),
        "worst_regressions": table(report.regressions),
        **fields_of(report, "cut", "baseline_replies_reused"),
    }


@stage_asset(
    EVALUATION,
    _show_evaluation,
    kind="python",
    retry=retries.ENDPOINT,
    when_empty="The spec has no evaluation.",
    priority=1,
)
def evaluation(step: Step) -> Product:
    """A frozen prompt set, answered by this model and by its base model or the promoted version, and compared."""
    config = step.spec.evaluation
    if config is None:
        return Product()
    evaluation = Evaluation(step, config)
    candidate = evaluation.replies_of_live_model(step.submission.id)
    baseline_name, baseline = evaluation.baseline()
    compared = evaluation.compare(candidate, baseline, baseline_name)
    if config.requires_a_pass and not EVALUATION.parse(compared.summary).passed:
        hold_back(step.yard, step.submission)
    return compared


PIPELINE = (
    *(base_model, teacher, dataset, adapter, reward_model, quantized_checkpoint, endpoint),
    *(safety_score, profile, evaluation),
)
