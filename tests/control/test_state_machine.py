"""Any order of actions, by people and by runs that act on old news, keeps the life cycle's rules."""

import itertools
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, invariant, rule

from modelyard.control import promotion
from modelyard.control.actions import ACTIONS
from modelyard.control.changes import apply_all
from modelyard.control.cleanup import collect_garbage
from modelyard.control.retirement import expired_models
from modelyard.core.errors import ConflictError, NotFoundError
from modelyard.core.home import Home
from modelyard.core.reporting import SILENT
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING, Status
from tests.records import pending, record_stage, store_artifact

pytestmark = pytest.mark.slow

# Written out here, so that the test does not take the rules from the code that it tests.
LEGAL = {
    "pending": {"deployed", "trained", "failed", "cancelled"},
    "deployed": {"inactive"},
    "torndown": {"pending"},
    **{resting: {"torndown", "pending"} for resting in ("inactive", "trained", "failed", "cancelled")},
}
CHECKPOINT, ADAPTER = "quantized_checkpoint-shared", "adapter-shared"


class LifeCycle(RuleBasedStateMachine):
    ids = Bundle("ids")

    def __init__(self):
        super().__init__()
        self.yard = Yard(Home(Path(tempfile.mkdtemp())))
        self.runs = []
        self.has_built = False

    def teardown(self):
        self.yard.database.close()
        shutil.rmtree(self.yard.home.root)

    @initialize(target=ids)
    def submit_the_first(self):
        return self.submit()

    @rule(target=ids)
    def submit(self):
        return pending(self.yard, grace_seconds=0).id

    @rule(id=ids, finish=st.booleans())
    def start_a_run(self, id, finish):
        seen = self.yard.submissions.get(id)
        if self.yard.submissions.claim(seen, f"run-{id}-{seen.attempt}"):
            for name, key in (("adapter", ADAPTER), ("quantized_checkpoint", CHECKPOINT)):
                store_artifact(self.yard, key, holder=seen)
                record_stage(self.yard, seen, name, key)
            self.has_built = True
            self.runs.append(seen)
            if finish:
                self.end_a_run(Status.DEPLOYED, -1)

    @rule(status=st.sampled_from([Status.DEPLOYED, Status.TRAINED, Status.FAILED]), which=st.integers(0, 9))
    def end_a_run(self, status, which):
        if self.runs:
            seen = self.runs.pop(which % len(self.runs))
            with suppress(ConflictError):
                assert self.yard.statuses.move(seen, status, "run", "ended").attempt == seen.attempt

    @rule(id=ids, action=st.sampled_from(sorted(ACTIONS)))
    def act(self, id, action):
        with suppress(ConflictError):
            ACTIONS[action](self.yard, id, "person")

    @rule(id=ids, canary=st.sampled_from([None, 10]))
    def promote(self, id, canary):
        with suppress(ConflictError):
            promotion.promote(self.yard, id, "person", canary=canary)

    @rule()
    def roll_back(self):
        with suppress(ConflictError, NotFoundError):
            promotion.rollback(self.yard, "bot", "person")

    @rule(id=ids)
    def retire(self, id):
        with suppress(ConflictError):
            assert not self.yard.statuses.retire(self.yard.submissions.get(id), "policy", "lost").pinned

    @rule()
    def tidy_up(self):
        assert apply_all(expired_models(self.yard), SILENT) == []
        collect_garbage(self.yard)

    @invariant()
    def every_step_was_legal_and_is_on_record(self):
        for submission in self.yard.submissions.find():
            history = self.yard.submissions.history(submission.id)
            assert (history[0].status, history[-1].status) == ("pending", submission.status)
            for before, after in itertools.pairwise(history):
                assert after.status in LEGAL[before.status]
                assert after.attempt == before.attempt + (after.status == "pending")
                assert after.actor

    @invariant()
    def an_alias_points_at_deployed_models(self):
        for alias in self.yard.aliases.all():
            for id in filter(None, (alias.current, alias.canary)):
                assert self.yard.submissions.get(id).status is Status.DEPLOYED

    @invariant()
    def what_is_in_use_is_stored_and_what_is_not_is_freed(self):
        submissions = self.yard.submissions.find()
        if any(
            each.status in SERVING or (each.status is Status.PENDING and each.run_id) for each in submissions
        ):
            assert self.yard.store.find(CHECKPOINT)
        if all(each.status is Status.TORNDOWN for each in submissions):
            assert not self.yard.store.find(CHECKPOINT)
        assert bool(self.yard.store.find(ADAPTER)) == self.has_built


TestLifeCycle = LifeCycle.TestCase
TestLifeCycle.settings = settings(max_examples=25, stateful_step_count=30)
