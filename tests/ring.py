import yaml

from modelyard.installation.yard import Yard
from modelyard.registry.records import Status
from modelyard.registry.statuses import Draft
from modelyard.registry.submissions import update
from modelyard.registry.votes import Ballot
from tests.records import record_stage


class Ring:
    """The arena `ring` in a real registry."""

    def __init__(self):
        self.yard = Yard()

    def configure(self, judge=None, **settings):
        self.yard.home.settings_file.write_text(
            yaml.safe_dump({"judge": judge, "arenas": {"ring": settings}})
        )
        vars(self.yard).pop("settings", None)

    def deploy(self, name, arena="ring", url=None, **spec):
        draft = Draft({"name": name, "base_model": "org/base", "arena": arena, **spec}, {})
        [pending] = self.yard.statuses.create([draft], "test")
        return self.yard.statuses.move(pending, Status.DEPLOYED, "test", "", url=url).id

    def deactivate(self, id):
        return self.yard.statuses.move(self.yard.submissions.get(id), Status.INACTIVE, "test", "")

    def redeploy(self, id):
        url = self.yard.submissions.get(id).url
        pending = self.yard.statuses.reopen(self.deactivate(id), "test", "", "sensor", "endpoint")
        self.yard.statuses.move(pending, Status.DEPLOYED, "test", "", url=url)

    def hold_back(self, id):
        with self.yard.database.write() as connection:
            update(connection, id, awaiting=["evaluation"])

    def score(self, id, stage, summary, key=None):
        record_stage(self.yard, self.yard.submissions.get(id), stage, key, **summary)

    def play(self, a, b, wins, losses=0, ties=0, source="people", arena="ring"):
        ballots = [Ballot(a, b, "a")] * wins + [Ballot(b, a, "a")] * losses + [Ballot(a, b, "tie")] * ties
        self.yard.votes.add(arena, ballots, source=source)

    def battle(self, a, b, winner, prompt="Hi", replies=("one", "two"), voter="ann", source="people"):
        votes = self.yard.votes
        id = votes.open_battle("ring", a, b, prompt and [{"role": "user", "content": prompt}], *replies)
        return votes.vote(id, winner, voter, source=source)
