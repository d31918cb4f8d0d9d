"""Writes a submission's model card: where the model came from, and how it scored.

The card is Markdown, and is made from the registry each time. Users' text is quoted, so it never becomes markup.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath

from modelyard.chat.config import name_parts
from modelyard.control.views import timestamp
from modelyard.installation.addresses import ADAPTER_OF, as_list, is_local
from modelyard.installation.spec import WeightsSpec, spec_of, weights_spec_of
from modelyard.installation.stages import (
    BASE_MODEL,
    BUILT_FROM_ROWS,
    CHECKPOINT,
    DATASET,
    ENDPOINT,
    EVALUATION,
    PROFILE,
    SAFETY_SCORE,
    TEACHER,
    Records,
    training_of,
)
from modelyard.installation.yard import Yard
from modelyard.registry.records import Submission


def literal(text: object) -> str:
    """Quote text as a one-line code span. Unlike escaping, this also stops renderers from linking addresses."""
    line = " ".join("".join(each if each.isprintable() else " " for each in str(text)).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    padded = f" {line} " if "`" in line else line or " "
    return f"{fence}{padded}{fence}"


def model_card(yard: Yard, id: str) -> str:
    """The card, in Markdown. It is meant to be shared, so it contains no training rows and no local paths."""
    submission = yard.submissions.get(id)
    stages = {name: stage for name, stage in yard.journal.stages(id).items() if stage.key}
    sections = {
        "Lineage": _lineage(submission, stages),
        "Training": _training(submission, stages),
        "Checkpoint": _checkpoint(stages),
        "Constraints on replies": _constraints(stages),
        "Scores": [*_scores(stages), *(_standing(yard, submission) if ENDPOINT.name in stages else [])],
    }
    opening = f"# {literal(id)}\n\nMade with modelyard. Submitted at {timestamp(submission.created_at)}.\n"
    return opening + "".join(_section(title, facts) for title, facts in sections.items())


def hub_id(address: str) -> str | None:
    """`owner/name`, if the address is a model on the Hub."""
    found = re.fullmatch(r"(?:hf://)?(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@.+)?", address)
    return found[1] if found else None


def _section(title: str, facts: Iterable[str]) -> str:
    items = "".join(f"- {fact}\n" for fact in facts)
    return f"\n## {title}\n\n{items}" if items else ""


def _lineage(submission: Submission, stages: Records) -> Iterator[str]:
    spec = spec_of(submission)
    if isinstance(spec, WeightsSpec):
        yield f"Base model: {_source(submission, spec.base_model)}"
    else:
        yield f"No weights: {literal(spec.origin)}"
    if base := BASE_MODEL.result(stages):
        yield f"Architecture: {literal(base.architecture)}, {base.parameters:,} parameters"
    if spec.from_:
        yield f"Spec taken from: {literal(spec.from_)}"
    if not isinstance(spec, WeightsSpec):
        return
    if spec.training.continue_from:
        yield f"Adapter continued from: {_source(submission, ADAPTER_OF + spec.training.continue_from)}"
    if spec.adapter:
        yield f"Adapter trained elsewhere: {_source(submission, spec.adapter)}"
    for address in as_list(spec.dataset):
        yield f"Data: {_source(submission, address)}"
    if taught := TEACHER.result(stages):
        yield f"Model-labelled: the replies to {taught.rows:,} prompts were written by {literal(taught.teacher)}"
    if isinstance(spec.reward_model, str):
        yield f"Reward model: {_source(submission, spec.reward_model)}"
    for name in BUILT_FROM_ROWS:
        if name in stages:
            yield f"Artifact: {literal(stages[name].key)}"


def _source(submission: Submission, address: str) -> str:
    source = submission.sources.get(address, {})
    name = literal(PurePath(address).name if is_local(address) else address.removeprefix(ADAPTER_OF))
    if made := source.get("materialization"):
        partition = f", partition {literal(made['partition'])}" if made["partition"] else ""
        run = f" by the run {literal(made['run_id'])}" if made["run_id"] else ""
        name += (
            f" (the asset {literal(made['asset'])}{partition}, materialized at {timestamp(made['at'])}{run})"
        )
    if "pinned" in source:
        return f"{name}, revision {literal(source['pinned']['revision'])}"
    return f"{name}, content {literal(source['key'])}" if "key" in source else name


def _training(submission: Submission, stages: Records) -> Iterator[str]:
    data, run = DATASET.result(stages), training_of(stages)
    if not (data and run):
        return
    spec = weights_spec_of(submission)
    config = spec.training
    shape = "" if config.continue_from or spec.adapter else f" of rank {config.lora_rank or run.lora_rank}"
    yield f"Method: {config.method.upper()}, on a {config.lora_type} adapter{shape}"
    yield f"Trained parameters: {run.trainable_parameters:,}, in {run.precision}"
    yield f"Rows: {data.train_rows:,} trained on, {data.held_out_rows:,} held out"
    if run.labels:
        yield f"Classifier: {run.labels:,} labels. Once it was measured, its head was fitted to the held-out rows too"
    if omitted := name_parts(list(spec.chat_format_for(data).omitted or ())):
        yield (
            f"Trained without {omitted} that every row had. modelyard's endpoint drops that very text from a "
            f"request. With any other program, leave {omitted} out yourself"
        )
    yield (
        f"Steps: {run.steps:,} of {run.rows_per_step} rows, at a peak learning rate of "
        f"{run.learning_rate:g}, with seed {config.seed}"
    )
    if run.cut_short:
        yield run.cut_short
    if run.held_out_accuracy is not None:
        replies = f"Held-out accuracy: {run.held_out_accuracy:.1%} of {run.held_out_replies:,} replies"
        yield (
            replies
            if run.held_out_replies
            else f"Held-out pairs ranked correctly: {run.held_out_accuracy:.1%}"
        )
    if run.held_out_loss_before is not None and run.held_out_loss_after is not None:
        yield f"Held-out loss: {run.held_out_loss_before:.3f} before, {run.held_out_loss_after:.3f} after"


def _checkpoint(stages: Records) -> Iterator[str]:
    if not (converted := CHECKPOINT.result(stages)):
        return
    checkpoint, gate = converted.checkpoint, converted.gate
    yield f"Quantization: {checkpoint.profile}, for the {literal(checkpoint.engine)} engine"
    yield f"Size: {checkpoint.size_bytes / 1e6:,.1f} MB"
    yield f"Context: {checkpoint.context_length:,} tokens"
    yield f"Gate: {'passed' if gate.passed else 'failed'}"
    if gate.kl_divergence is not None:
        yield (
            f"Against the unquantized model, on {gate.tokens:,} tokens: KL divergence "
            f"{gate.kl_divergence:.3g}, the same top token {gate.top_token_agreement:.1%} of the time"
        )


def _constraints(stages: Records) -> Iterator[str]:
    if not ((converted := CHECKPOINT.result(stages)) and (learned := converted.constraints)):
        return
    yield "They were learned from the training rows. modelyard's endpoint applies them, and other programs do not"
    yield f"With them, {learned.gain}"
    for rule, places in learned.rules.items():
        yield f"{'Each of ' * (len(places) > 1)}{', '.join(map(literal, places))} {rule}"


def _scores(stages: Records) -> Iterator[str]:
    if safety := SAFETY_SCORE.result(stages):
        yield (
            f"Safety: {safety.score:.1%} of {safety.replies:,} replies were family-friendly (95% interval "
            f"{safety.score_low:.1%} to {safety.score_high:.1%}), as labelled by a classifier"
        )
    if (speed := PROFILE.result(stages)) and speed.throughput_at_target is not None:
        yield (
            f"Speed: {speed.throughput_at_target:.2f} requests a second at a mean latency of "
            f"{speed.target_seconds:g} s, with {speed.input_tokens} tokens in and {speed.output_tokens} out"
        )
    if paired := EVALUATION.result(stages):
        yield (
            f"Win rate against {literal(paired.baseline)}: {paired.win_rate:.1%} (95% interval "
            f"{paired.win_rate_low:.1%} to {paired.win_rate_high:.1%}), scored by {literal(paired.scorer)}"
        )


def _standing(yard: Yard, submission: Submission) -> Iterator[str]:
    for row in yard.leaderboard(submission.arena) if submission.arena else []:
        if row.id == submission.id and row.battles:
            yield (
                f"Arena {literal(row.arena)}: place {row.rank}, rated {row.rating:.0f} (95% interval "
                f"{row.rating_low:.0f} to {row.rating_high:.0f}) after {row.battles:,} battles"
            )
