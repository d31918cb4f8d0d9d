"""One home's registry, store and back ends, as its settings describe them. Each is opened when it is first used."""

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from modelyard.backends.interfaces import BackendContext, Compute, Deployer
from modelyard.backends.kinds import open_compute, open_deployer
from modelyard.core.errors import InputError
from modelyard.core.home import Home
from modelyard.installation.settings import Settings, load_settings
from modelyard.installation.stages import STAGES, figures
from modelyard.registry.aliases import Aliases
from modelyard.registry.database import Database
from modelyard.registry.holds import Holds
from modelyard.registry.keys import endpoint_key, installation_id
from modelyard.registry.leases import Leases
from modelyard.registry.records import Source, Submission
from modelyard.registry.request_log import RequestLog
from modelyard.registry.statuses import Statuses
from modelyard.registry.submissions import Journal, Submissions
from modelyard.registry.votes import Votes
from modelyard.store.interface import Store
from modelyard.store.opening import open_store
from modelyard.store.sources.models import Folders

if TYPE_CHECKING:
    from modelyard.arena.leaderboard import Row


class Yard:
    def __init__(self, home: Home | None = None, database: Database | None = None) -> None:
        self.home = home or Home.default()
        self.database = database or Database.of(self.home)
        self.submissions = Submissions(self.database)
        self.statuses = Statuses(self.database)
        self.aliases = Aliases(self.database)
        self.journal = Journal(self.database)
        self.holds = Holds(self.database)
        self.leases = Leases(self.database)
        self.votes = Votes(self.database, lambda arena: self.settings.arena(arena).voter_cap)
        self.requests = RequestLog(self.database)
        self._computes: dict[str, Compute] = {}
        self._deployers: dict[str, Deployer] = {}
        self._settings_stamp: tuple[int, ...] | None = None

    @cached_property
    def settings(self) -> Settings:
        return load_settings(self.home)

    def refresh_settings(self) -> None:
        """Reload the settings if their file changed. An invalid edit raises once, and the last valid settings stay."""
        if (stamp := self._stamp_settings()) != self._settings_stamp:
            self._settings_stamp = stamp
            self.settings = load_settings(self.home)
            self._computes, self._deployers = {}, {}

    def _stamp_settings(self) -> tuple[int, ...]:
        with suppress(OSError):
            found = self.home.settings_file.stat()
            return found.st_mtime_ns, found.st_size
        return ()

    @cached_property
    def store(self) -> Store:
        settings = self.settings.store
        return open_store(settings, self.home.folder("cache" if settings.url else "store"))

    @cached_property
    def id(self) -> str:
        """Twelve hexadecimal digits that identify this installation's jobs and endpoints on a shared node or
        cluster."""
        return installation_id(self.database)

    @cached_property
    def endpoint_key(self) -> str:
        """The secret by which an endpoint knows that a request comes from its own installation."""
        return endpoint_key(self.database)

    @cached_property
    def folders(self) -> Folders:
        return Folders(self.store, self.home.folder("models"))

    @cached_property
    def backend_context(self) -> BackendContext:
        return BackendContext(self.id, self.home, self.folders, self.settings.store)

    def leaderboard(self, arena: str | None = None, source: Source = "people") -> "list[Row]":
        from modelyard.arena.leaderboard import FIGURES, leaderboard

        shown = (name for name, stage in STAGES.items() if stage.figures.keys() & FIGURES)
        measured = {id: figures(found) for id, found in self.journal.stages_named(*shown).items()}
        return leaderboard(
            self.database, arena, source=source, configured=self.settings.arenas, figures=measured
        )

    def compute(self, profile: str) -> Compute:
        if profile not in self._computes:
            self._computes[profile] = open_compute(
                self.settings.compute.profile(profile), self.backend_context
            )
        return self._computes[profile]

    def deployer(self, profile: str) -> Deployer:
        if profile not in self._deployers:
            self._deployers[profile] = open_deployer(
                self.settings.serving.profile(profile), self.backend_context
            )
        return self._deployers[profile]

    def serving_profile(self, submission: Submission) -> str:
        if not submission.has_endpoint:
            return "local"  # a model without weights runs nothing on a node or in a cluster
        return submission.serving or submission.document.get("serving") or self.settings.serving.default

    def has_serving_profile(self, submission: Submission) -> bool:
        return self.serving_profile(submission) in ("local", *self.settings.serving.profiles)

    def serving_deployer(self, submission: Submission) -> Deployer:
        profile = self.serving_profile(submission)
        if not self.has_serving_profile(submission):
            raise InputError(
                f"{self.home.settings_file}: has no serving profile '{profile}', which {submission.id} uses. "
                "Put it back until that model is torn down."
            )
        return self.deployer(profile)

    def serves_locally(self, submission: Submission) -> bool:
        name = self.serving_profile(submission)
        profile = self.settings.serving.profiles.get(name)
        return profile.is_local if profile else name == "local"
