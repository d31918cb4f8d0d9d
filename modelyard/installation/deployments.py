"""What a submission's endpoint is made of, with its checksums verified."""

from pathlib import Path

from modelyard.backends.deployment import Deployment
from modelyard.core.errors import ConflictError, DamagedError
from modelyard.core.home import Home
from modelyard.installation.spec import WeightsSpec, spec_of, weights_spec_of
from modelyard.installation.stage_table import CHECKPOINT, DATASET, REWARD_MODEL
from modelyard.installation.yard import Yard
from modelyard.registry.keys import Keys
from modelyard.registry.records import Status, Submission
from modelyard.serving.bundle import Bundle
from modelyard.serving.config import GenerationConfig
from modelyard.serving.guards import key_digest
from modelyard.store.manifest import Manifest

_SERVED_STAGES = (CHECKPOINT.name, REWARD_MODEL.name)


def verified(yard: Yard, key: str) -> Manifest:
    manifest = yard.store.find(key)
    damaged = yard.store.damaged_files(manifest) if manifest else ["its manifest"]
    if manifest is None or damaged:
        raise DamagedError(
            f"The stored {key} is damaged or missing: {', '.join(damaged)}. Under `modelyard up` it is rebuilt."
        )
    return manifest


def served_keys(yard: Yard, submission: Submission) -> list[str]:
    stages = yard.journal.stages(submission.id)
    keys = [stages[name].key for name in _SERVED_STAGES if name in stages]
    return list(filter(None, [*keys, shared_base_of(yard, submission)]))


def shared_base_of(yard: Yard, submission: Submission) -> str | None:
    """The key of the checkpoint on which its adapter runs unmerged, if it does."""
    if not submission.document.get("shared_base"):
        return None
    converted = CHECKPOINT.result(yard.journal.stages(submission.id))
    return converted.checkpoint.base if converted else None


def awaits_rebuilding(yard: Yard, submission: Submission) -> bool:
    """Whether it cannot start, because one of its artifacts was damaged and has been removed."""
    return submission.url is None and not all(map(yard.store.find, served_keys(yard, submission)))


def verified_folder(yard: Yard, key: str) -> Path:
    return yard.store.open(verified(yard, key))


def needs_key(yard: Yard, submission: Submission) -> bool:
    """Whether its endpoint must ask for the key. One on a node or in a cluster, among other users, always must."""
    return (
        yard.settings.serving.require_key
        or not yard.serves_locally(submission)
        or bool(Keys(yard.database).all())
    )


def closing_file(home: Home) -> Path:
    """Once this file exists, the endpoints that this machine started without a key ask for one."""
    return home.folder("endpoints") / "closed"


def generation_of(yard: Yard, submission: Submission) -> GenerationConfig:
    """The spec's `generation`, with what it leaves to the dataset filled in."""
    spec, dataset = spec_of(submission), DATASET.result(yard.journal.stages(submission.id))
    return (
        spec.generation.fitted_to(dataset.exact_share if dataset else 0)
        if isinstance(spec, WeightsSpec)
        else spec.generation
    )


def deployment_of(yard: Yard, submission: Submission, checkpoint: str | None = None) -> Deployment:
    """What to deploy, but for a shared base. Another `checkpoint` gives a baseline, with no reward model."""
    if not submission.has_endpoint:
        raise ConflictError(
            f"{submission.id} has no weights, and so no endpoint. Ask it through the gateway."
        )
    spec, stages, serving = (
        weights_spec_of(submission),
        yard.journal.stages(submission.id),
        yard.settings.serving,
    )
    if submission.status is Status.TORNDOWN:
        raise ConflictError(f"{submission.id} is torn down. Run `modelyard redeploy {submission.id}` first.")
    if not set(_SERVED_STAGES) <= set(stages):
        raise ConflictError(f"{submission.id} is {submission.status}, and has no checkpoint yet.")
    keys = {
        "checkpoint": checkpoint or stages[CHECKPOINT.name].key,
        "reward_model": None if checkpoint else stages[REWARD_MODEL.name].key,
    }
    profile = serving.profile(yard.serving_profile(submission))
    bundle = Bundle(
        model=submission.id,
        attempt=submission.attempt,
        checkpoint="checkpoint",
        reward_model=keys["reward_model"] and "reward_model",
        chat_format=spec.chat_format,
        generation=generation_of(yard, submission).model_copy(
            update={} if keys["reward_model"] else {"best_of": 1}
        ),
        trust=yard.settings.trust,
        slots=profile.slots or serving.slots,
        threads=profile.threads or serving.threads,
        gpus=profile.gpus,
        speculate=spec.speculate,
        programs=serving.programs(yard.serving_profile(submission)),
        key_sha256=key_digest(yard.endpoint_key),
        keyless_until=None if needs_key(yard, submission) else str(closing_file(yard.home)),
        max_request_tokens=yard.settings.gateway.max_request_tokens or 0,
    )
    return Deployment(bundle=bundle, folders={name: verified(yard, key) for name, key in keys.items() if key})
