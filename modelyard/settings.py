"""`modelyard.yaml`: what belongs to the installation, where a spec holds what belongs to one model."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from modelyard.arena.config import ArenaSettings
from modelyard.cron import Cron
from modelyard.documents import overlay, read_document
from modelyard.errors import InputError
from modelyard.evaluation.config import ClassifierSettings, JudgeSettings, ScorerSettings
from modelyard.gateway.config import GatewaySettings
from modelyard.home import Home
from modelyard.kubernetes.config import KubernetesComputeProfile, KubernetesServingProfile
from modelyard.profiles import LocalComputeProfile, LocalServingProfile
from modelyard.registry.config import RegistrySettings
from modelyard.schema import Section, parse, suggest
from modelyard.ssh.config import SshComputeProfile, SshServingProfile
from modelyard.store.config import StoreSettings
from modelyard.trust import Trust

AnyCompute = Annotated[
    LocalComputeProfile | SshComputeProfile | KubernetesComputeProfile, Field(discriminator="kind")
]
AnyServing = Annotated[
    LocalServingProfile | SshServingProfile | KubernetesServingProfile, Field(discriminator="kind")
]
StageName = Literal[
    "base_model",
    "dataset",
    "adapter",
    "reward_model",
    "quantized_checkpoint",
    "endpoint",
    "safety_score",
    "profile",
    "evaluation",
]
ProfileT = TypeVar("ProfileT")


class ComputeSettings(Section):
    training_slots: int = Field(default=2, ge=1, le=1024)
    """How many adapters and reward models train at once. The rest queue in order."""
    converting_slots: int = Field(default=2, ge=1, le=1024)
    """How many checkpoints are converted at once."""
    stall_seconds: float = Field(default=1800, gt=0)
    """A worker that makes no progress for this long is stopped and retried."""
    max_runs: int = Field(default=8, ge=1, le=10_000)
    """How many submissions the Dagster daemon runs at once. Retirement never waits for these."""
    default: str = "local"
    """The profile of a spec that names none."""
    profiles: dict[str, AnyCompute] = Field(default_factory=dict)
    """Places to run workers, by the name that a spec's `compute` gives. `local` is always there."""

    def profile(self, name: str) -> AnyCompute:
        return _profile("compute", name, {"local": LocalComputeProfile(), **self.profiles})


class ServingSettings(Section):
    ready_seconds: float = Field(default=600, gt=0)
    """How long an endpoint may take to start."""
    idle_seconds: float | None = Field(default=None, gt=0)
    """Stop an endpoint that had no request for this long. The next request starts it again."""
    slots: int | None = Field(default=None, ge=1, le=1024)
    """Replies that an endpoint decodes at once. Left out, it follows the engine and the memory."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """Threads of each engine. Left out, the CPUs that the process may really use."""
    default: str = "local"
    """The profile of a spec that names none."""
    profiles: dict[str, AnyServing] = Field(default_factory=dict)
    """Places to run endpoints, by the name that a spec's `serving` gives. `local` is always there."""

    def profile(self, name: str) -> AnyServing:
        return _profile("serving", name, {"local": LocalServingProfile(), **self.profiles})


class PromotionSettings(Section):
    warm_seconds: float = Field(default=86_400, ge=0)
    """How long the previous version stays deployed, ready for a rollback."""
    canary_seconds: float = Field(default=600, ge=0)
    """How long a canary runs before it is promoted."""
    canary_requests: int = Field(default=20, ge=1)
    """How many requests a canary must have had before it is judged."""
    max_extra_error_rate: float = Field(default=0.05, ge=0, le=1)
    """A canary is undone if its share of failed requests exceeds the promoted version's by more."""
    max_latency_ratio: float = Field(default=2, ge=1)
    """A canary is undone if its 90th percentile latency is more than this times the promoted version's."""


class ScheduleSettings(Section):
    leaderboard: Cron = "0 * * * *"
    """When the leaderboard and the preference datasets are materialized."""
    rescore: Cron = "0 3 * * 0"
    """When each live model's safety and speed are measured afresh."""
    staged_battles: Cron = "15 * * * *"
    """When battles are staged, in arenas that ask for them."""
    flywheel: Cron = "30 * * * *"
    """When challengers are trained, in arenas that ask for them."""
    gc: Cron = "0 4 * * *"
    """When what nobody holds is deleted."""


class AutomationSettings(Section):
    sensor_seconds: int = Field(default=10, ge=1, le=86_400)
    """How often the sensors look. Read when `up` starts."""
    run_start_seconds: float = Field(default=120, gt=0)
    """How long a launched run may take to start before it counts as dead. A pod that pulls an image needs more."""
    teardown_grace_seconds: float = Field(default=3600, ge=0)
    """How long an inactive model keeps its endpoint and checkpoint."""
    source_check_seconds: int = Field(default=300, ge=1)
    """How often the sources of specs with `resubmit.on_change` are looked at. Read when `up` starts."""
    schedules: ScheduleSettings = Field(default_factory=ScheduleSettings)
    """Cron schedules, in UTC. Read when `up` starts."""
    inbox: str = "inbox"
    """The watched folder for specs. A relative path is relative to the home."""
    webhook_variable: str = Field(default="MODELYARD_WEBHOOK", pattern=r"^[A-Z_][A-Z0-9_]*$")
    """The environment variable that holds a URL to tell of each failure and retirement."""


class UiSettings(Section):
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address of the Dagster UI. It has no login, so put a proxy that has one before any but loopback."""
    port: int = Field(default=0, ge=0, le=65535)
    """0 takes 3000 if that is free, and otherwise any free port."""


class Settings(Section):
    format_version: Literal[1] = 1
    """The version of this file's format."""
    trust: Trust = Field(default_factory=Trust)
    """What a model's files are allowed to do."""
    store: StoreSettings = Field(default_factory=StoreSettings)
    """Where artifacts are kept."""
    registry: RegistrySettings = Field(default_factory=RegistrySettings)
    """Where specs, statuses and votes are kept."""
    deadline_seconds: dict[StageName, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    """For any asset, the longest that one try may take, queueing included. Left out, there is no limit."""
    compute: ComputeSettings = Field(default_factory=ComputeSettings)
    """The workers that train and convert."""
    serving: ServingSettings = Field(default_factory=ServingSettings)
    """The endpoints."""
    ui: UiSettings = Field(default_factory=UiSettings)
    """The Dagster web UI."""
    gateway: GatewaySettings = Field(default_factory=GatewaySettings)
    """The one address for clients, voters and the REST API."""
    promotion: PromotionSettings = Field(default_factory=PromotionSettings)
    """Aliases, canaries and rollbacks."""
    automation: AutomationSettings = Field(default_factory=AutomationSettings)
    """The sensors."""
    arena_defaults: ArenaSettings = Field(default_factory=ArenaSettings)
    """What holds for every arena."""
    arenas: dict[str, ArenaSettings] = Field(default_factory=dict)
    """What differs for one arena, by name. It has the fields of `arena_defaults`."""
    classifier: ClassifierSettings = Field(default_factory=ClassifierSettings)
    """What scores safety."""
    judge: JudgeSettings | None = None
    """The model that judges evaluations and staged battles."""
    scorers: dict[str, ScorerSettings] = Field(default_factory=dict)
    """Your own scoring functions, by the name that a spec's `evaluation.scorer` gives."""

    def arena(self, name: str) -> ArenaSettings:
        if name not in self.arenas:
            return self.arena_defaults
        return ArenaSettings.model_validate(
            overlay(_as_written(self.arena_defaults), _as_written(self.arenas[name]))
        )


def load_settings(home: Home) -> Settings:
    if not home.settings_file.exists():
        return Settings()
    document = read_document(home.settings_file)
    return parse(Settings, document.data, document.origin, document.lines)


def _profile(block: str, name: str, profiles: dict[str, ProfileT]) -> ProfileT:
    if name not in profiles:
        raise InputError(f"The settings have no {block} profile '{name}'. {suggest(name, profiles)}")
    return profiles[name]


def _as_written(section: Section) -> dict[str, Any]:
    return section.model_dump(exclude_unset=True)
