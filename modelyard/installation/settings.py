"""The settings in `modelyard.yaml`. They describe the installation, whereas a spec describes one model."""

from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

from pydantic import Field

from modelyard.arena.config import ArenaSettings
from modelyard.backends.kinds import AnyCompute, AnyServing
from modelyard.backends.profiles import LocalComputeProfile, LocalServingProfile
from modelyard.checkpoints.config import Programs
from modelyard.core.cron import Cron
from modelyard.core.documents import overlay, read_document
from modelyard.core.errors import InputError
from modelyard.core.home import Home
from modelyard.core.schema import Section, Trust, parse, suggest
from modelyard.datasets.config import PictureSettings
from modelyard.evaluation.config import (
    FUNCTION_ADDRESS,
    ApiSettings,
    ClassifierSettings,
    JudgeSettings,
    ScorerSettings,
)
from modelyard.installation.stages import StageName
from modelyard.registry.config import RegistrySettings
from modelyard.registry.records import Submission
from modelyard.store.config import StoreSettings

T = TypeVar("T")


class ScheduleSettings(Section):
    leaderboard: Cron = "0 * * * *"
    """When the leaderboard and the preference datasets are materialized."""
    rescore: Cron = "0 3 * * 0"
    """When each live model's safety and speed are measured again."""
    staged_battles: Cron = "15 * * * *"
    """When battles are staged, in arenas that ask for them."""
    flywheel: Cron = "30 * * * *"
    """When challengers are trained, in arenas that ask for them."""
    gc: Cron = "0 4 * * *"
    """When artifacts that nothing uses any more are deleted."""


class AutomationSettings(Section):
    sensor_seconds: int = Field(default=30, ge=1, le=86_400)
    """How often the sensors run. Launching and upkeep run at least every 10 s. Read when `up` starts."""
    run_start_seconds: float = Field(default=120, gt=0)
    """How long a launched run may take to start before it counts as dead. A pod that pulls an image needs more."""
    teardown_grace_seconds: float = Field(default=3600, ge=0)
    """How long an inactive model keeps its endpoint and checkpoint."""
    source_check_seconds: int = Field(default=300, ge=1)
    """How often specs with `resubmit.on_change` are checked for changed sources. Read when `up` starts."""
    housekeeping_days: float | None = Field(default=7, gt=0)
    """How long Dagster keeps the runs that sensors and schedules make for upkeep. `null` keeps them for ever."""
    schedules: ScheduleSettings = Field(default_factory=ScheduleSettings)
    """Cron schedules, in UTC. Read when `up` starts."""
    inbox: str = "inbox"
    """The watched folder for specs. A relative path is relative to the home."""
    webhook_variable: str = Field(default="MODELYARD_WEBHOOK", pattern=r"^[A-Z_][A-Z0-9_]*$")
    """The environment variable that holds the URL to notify of each failure, alarm and retirement."""


class UiSettings(Section):
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address of the Dagster UI. It has no login, so beyond loopback put an authenticating proxy in front."""
    allowed_hosts: list[str] = Field(default_factory=list)
    """The DNS names by which browsers or a reverse proxy reach the UI. Other names, except `localhost`, are refused."""
    port: int = Field(default=0, ge=0, le=65535)
    """0 takes 3000 if that is free, and otherwise any free port."""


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
    """The profile to use when a spec names none."""
    profiles: dict[str, AnyCompute] = Field(default_factory=dict)
    """Places to run workers, by the name that a spec's `compute` gives. `local` is always there."""

    def profile(self, name: str) -> AnyCompute:
        return _profile("compute", name, {"local": LocalComputeProfile(), **self.profiles})

    def check_nodes(self, name: str, nodes: int, field: str = "training.nodes") -> None:
        """Raise if the profile of this name cannot give one job that many machines."""
        if refusal := self.profile(name).refusal_of(nodes):
            raise InputError(f"{field} is {nodes}, but the compute profile '{name}' {refusal}")


class ServingSettings(Programs):
    ready_seconds: float = Field(default=600, gt=0)
    """How long an endpoint may take to start."""
    idle_seconds: float | None = Field(default=None, gt=0)
    """Stop an endpoint that had no request for this long. The next request starts it again."""
    slots: int | None = Field(default=None, ge=1, le=1024)
    """Replies that an endpoint decodes at once. Left out, it follows the engine and the memory."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """Threads of each engine. Left out, the CPUs that the process may really use."""
    require_key: bool = False
    """Make local endpoints require their key even before the gateway has keys. Remote ones always require it."""
    default: str = "local"
    """The profile to use when a spec names none."""
    profiles: dict[str, AnyServing] = Field(default_factory=dict)
    """Places to run endpoints, by the name that a spec's `serving` gives. `local` is always there."""

    def profile(self, name: str) -> AnyServing:
        return _profile("serving", name, {"local": LocalServingProfile(), **self.profiles})

    def programs(self, profile: str) -> Programs:
        return Programs.first_of(self.profile(profile), self)


def _profile(block: str, name: str, profiles: dict[str, T]) -> T:
    if name not in profiles:
        raise InputError(f"The settings have no {block} profile '{name}'. {suggest(name, profiles)}")
    return profiles[name]


class GatewaySettings(Section):
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on. Any address beyond loopback needs an API key: see `modelyard keys create`."""
    port: int = Field(default=0, ge=0, le=65535)
    """The port to listen on. 0 picks a free one."""
    allowed_hosts: list[str] = Field(default_factory=list)
    """The DNS names by which browsers, or a reverse proxy, reach the gateway."""
    public_chat: bool = False
    """Let anyone chat and vote without a key, even once there are keys."""
    voter_identity: Literal["claimed", "caller"] = "claimed"
    """How voters are told apart: `claimed` trusts the `voter` that a client sends, and `caller` goes only by its
    key or its address."""
    keep_text: bool = True
    """Store the text of battles and of replies that get a thumb. Training on votes needs it."""
    connect_timeout_seconds: float = Field(default=5, gt=0, le=600)
    """How long an endpoint may take to accept a connection, or to report whether it is still working."""
    reply_timeout_seconds: float = Field(default=120, gt=0, le=86400)
    """How long an endpoint may be silent, before its reply or within a stream, unless it is still working."""
    start_timeout_seconds: float = Field(default=300, gt=0, le=86400)
    """How long a request waits for a sleeping or dead endpoint to start."""
    drain_seconds: int = Field(default=30, ge=0, le=3600)
    """How long open requests may take to finish after SIGTERM."""
    max_body_bytes: int | None = Field(default=None, ge=1024, le=1 << 30)
    """The largest request, other than an upload. Left out, 2 MiB, or 32 with pictures or for a hosted model."""
    max_request_tokens: int | None = Field(default=None, ge=1)
    """The most tokens that one request may ask a model for: its prompts, times `n` or `best_of`, times `max_tokens`.
    Left out, 32,768, or 131,072 for a model without weights, and a single reply is cut there rather than refused."""
    max_upload_bytes: int = Field(default=512 << 20, ge=1024, le=1 << 40)
    """The largest dataset upload."""
    history_days: float = Field(default=7, gt=0, le=3650)
    """How long a reply counts in the traffic figures, can get a thumb, and ties its chat to its model."""
    log_requests_days: float | None = Field(default=None, gt=0, le=3650)
    """Keep every request and its reply for this many days, to review and to train on. Left out, none is kept."""


class PromotionSettings(Section):
    warm_seconds: float = Field(default=86_400, ge=0)
    """How long the previous version stays deployed, ready for a rollback."""
    canary_seconds: float = Field(default=600, ge=0)
    """How long a canary runs before it is promoted. It keeps running while its figures are over a limit."""
    canary_requests: int = Field(default=20, ge=1)
    """How many of the alias's requests a canary must have had before it is judged."""
    max_extra_error_rate: float = Field(default=0.05, ge=0, le=1)
    """A canary is undone once its share of failed or malformed replies is proven to exceed the promoted version's
    by this much."""
    max_latency_ratio: float = Field(default=2, ge=1)
    """A canary is undone once its median or 90th percentile latency is proven to exceed this multiple of the
    promoted version's."""
    alpha: float = Field(default=0.05, gt=0, le=0.25)
    """The accepted probability of a wrong verdict: undoing a canary that is within its limits, or allowing a
    takeover whose true agreement is under its minimum."""


class Price(Section):
    input: float = Field(ge=0)
    """For a million tokens of prompts."""
    output: float = Field(ge=0)
    """For a million tokens of replies, reasoning included."""
    cached_input: float | None = Field(None, ge=0)
    """For a million tokens of prompts that are read from the provider's cache. If it reports any, no cost is given
    without this."""
    cache_write: float | None = Field(None, ge=0)
    """The same, for those that are written to its cache."""

    def of(self, prompt: float, completion: float, cached: float = 0, written: float = 0) -> float:
        """What these tokens cost, if no price is `missing`. The prompt's include the cached and the written ones."""
        cache = cached * (self.cached_input or 0) + written * (self.cache_write or 0)
        return ((prompt - cached - written) * self.input + cache + completion * self.output) / 1e6

    def missing(self, cached: float = 0, written: float = 0) -> str | None:
        """The name of a price that these tokens need and that is not given. A guess could be off tenfold."""
        needed = {"cached_input": cached, "cache_write": written}
        return next((name for name, count in needed.items() if count and getattr(self, name) is None), None)


class ExternalSettings(ApiSettings):
    """A hosted model."""

    price: Price | None = None
    """What the API charges, in any one currency. Reports need it to say what a takeover saves."""
    timeout_seconds: float = Field(600, gt=0, le=3600)
    """How long the API may be silent before the request fails."""
    max_tokens_name: Literal["max_tokens", "max_completion_tokens"] | None = None
    """The name under which a chat's `max_tokens` is sent. Left out, a caller's chat keeps its own, and any other
    request has `max_completion_tokens` for OpenAI and Azure, and `max_tokens` for others."""

    @property
    def limit_name(self) -> str:
        """OpenAI's reasoning models accept only `max_completion_tokens`, and many other servers only `max_tokens`."""
        is_openai = (urlsplit(self.url).hostname or "").endswith((".openai.com", ".azure.com"))
        return self.max_tokens_name or ("max_completion_tokens" if is_openai else "max_tokens")


class FunctionSettings(Section):
    """A function of your own, `(request, ask) -> reply`."""

    function: str = Field(pattern=FUNCTION_ADDRESS)
    """`package.module:name`, or `file.py:name`, relative to the home."""
    timeout_seconds: float = Field(600, gt=0, le=3600)
    """How long the function may take to return, or to yield its next piece of text."""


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
    pictures: PictureSettings = Field(default_factory=PictureSettings)
    """Where the pictures that rows and requests name by a URL may come from."""
    ui: UiSettings = Field(default_factory=UiSettings)
    """The Dagster web UI."""
    gateway: GatewaySettings = Field(default_factory=GatewaySettings)
    """The one address for clients, voters and the REST API."""
    promotion: PromotionSettings = Field(default_factory=PromotionSettings)
    """Aliases, canaries and rollbacks."""
    automation: AutomationSettings = Field(default_factory=AutomationSettings)
    """The sensors."""
    arena_defaults: ArenaSettings = Field(default_factory=ArenaSettings)
    """The settings that apply to every arena."""
    arenas: dict[str, ArenaSettings] = Field(default_factory=dict)
    """Overrides for single arenas, by name. Each has the fields of `arena_defaults`."""
    classifier: ClassifierSettings = Field(default_factory=ClassifierSettings)
    """The classifier that scores safety."""
    judge: JudgeSettings | None = None
    """The model that judges evaluations and staged battles."""
    scorers: dict[str, ScorerSettings] = Field(default_factory=dict)
    """Your own scoring functions, by the name that a spec's `evaluation.scorer` gives."""
    external: dict[str, ExternalSettings] = Field(default_factory=dict)
    """Models behind other APIs, by the name that a spec's `external` gives."""
    functions: dict[str, FunctionSettings] = Field(default_factory=dict)
    """Your own functions that answer as models, by the name that a spec's `function` gives."""

    def external_api(self, name: str) -> ExternalSettings:
        return _named("external", name, self.external)

    def price_of(self, submission: Submission) -> Price | None:
        """The price of a hosted model, if the settings give one. No other kind of model has a price."""
        api = self.external.get(submission.document.get("external") or "")
        return api.price if api else None

    def function(self, name: str) -> FunctionSettings:
        return _named("functions", name, self.functions)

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


def _named(block: str, name: str, entries: dict[str, T]) -> T:
    if name not in entries:
        fix = suggest(name, entries) if entries else "Add it to modelyard.yaml in the home."
        raise InputError(f"The settings have no '{name}' under `{block}`. {fix}")
    return entries[name]


def _as_written(section: Section) -> dict[str, Any]:
    return section.model_dump(exclude_unset=True)
