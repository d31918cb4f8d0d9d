"""An installation on this machine. Its work starts with or without a daemon."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelyard.control import actions
from modelyard.control.service import Action, Json, Service
from modelyard.control.views import FullStatusView
from modelyard.core.documents import Document
from modelyard.core.reporting import Reporter
from modelyard.datasets.config import DatasetConfig
from modelyard.datasets.picture_files import zipped_pictures
from modelyard.evaluation.reports import Suspect
from modelyard.installation.models import model_named
from modelyard.installation.yard import Yard
from modelyard.registry.records import Submission, Until
from modelyard.serving.client import Model
from orchestration.connection.opening import actor
from orchestration.launch import Launch, evaluate_now, wait_for_runs


class Local(Service):
    def __init__(self, yard: Yard) -> None:
        super().__init__(yard, actor())
        self.place = str(yard.home.root)
        self._launch: Launch | None = None

    def launch(self, submissions: Sequence[Submission], wait: bool = True) -> list[str]:
        self._launch = Launch(self.yard, submissions, wait=wait)
        return self._launch.ids

    def submit(
        self, document: Document, folder: Path, overrides: Mapping[str, Any], until: Until, wait: bool
    ) -> list[str]:
        """Submit a spec whose paths are relative to `folder`, start the work, and return the ids."""
        from modelyard.control import intake

        return self.launch(
            intake.submit(
                self.yard,
                document,
                self.actor,
                folder=folder,
                overrides=overrides,
                until=until,
                launcher="command",
            ),
            wait,
        )

    def reopen(self, id: str, action: Action, reason: str, wait: bool) -> None:
        """Retry or redeploy, and start the work."""
        self.launch([actions.ACTIONS[action](self.yard, id, self.actor, reason, launcher="command")], wait)

    def interrupt(self, ids: list[str]) -> None:
        assert self._launch is not None
        self._launch.cancel(self.actor)

    def act(self, id: str, action: Action, reason: str = "") -> FullStatusView:
        view = super().act(id, action, reason)
        if action == "cancel":
            wait_for_runs(self.yard, [self.yard.submissions.get(id)])
        return view

    def upload(self, file: Path) -> str:
        from modelyard.control.uploads import add_upload

        with zipped_pictures(file) as pictures:
            return add_upload(self.yard, file, file.name, self.actor, pictures).address

    def chat_target(self, name: str) -> Model:
        return model_named(self.yard, name)

    def evaluate_and_wait(self, id: str) -> None:
        evaluate_now(self.yard, id, self.actor)

    def measure_file(
        self, model: str, prompts: Path | None, against: str | None, reporter: Reporter, **options: Any
    ) -> Json:
        from modelyard.control.measuring import measure

        return measure(self.yard, model, prompts, against, reporter, **options)

    def suspects_in_files(
        self, files: Mapping[str, Path], reading: DatasetConfig, encoder: str | None, reporter: Reporter
    ) -> list[Suspect]:
        from modelyard.control.suspects import find_suspects

        return find_suspects(self.yard, files, reading, encoder, reporter)

    def close(self) -> None:
        self.yard.database.close()

    def _have_ended(self, submissions: list[Submission]) -> bool:
        return self._launch.is_over(submissions) if self._launch else super()._have_ended(submissions)
