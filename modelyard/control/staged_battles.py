"""Battles on a prompt set, for an arena that has no voters yet. A reward model or a judge votes."""

import json
import random
import secrets
from collections import defaultdict
from pathlib import Path

from modelyard.arena.config import StagedSettings
from modelyard.arena.ratings import choose_pairs, standings
from modelyard.chat.messages import Message
from modelyard.core.errors import InputError, ModelyardError
from modelyard.core.redaction import describe
from modelyard.core.reporting import SILENT, Reporter
from modelyard.datasets.pictures import PictureLoader
from modelyard.evaluation.agreement import as_text
from modelyard.evaluation.classifiers.loading import model_folder
from modelyard.evaluation.prompts import Prompt, read_prompts
from modelyard.evaluation.replies import ask_for_scoring
from modelyard.evaluation.scorers import Scorer, load_scorer
from modelyard.evaluation.workers import run_each
from modelyard.installation.endpoints import verified_folder
from modelyard.installation.models import endpoint_at, model_named
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status, Submission
from modelyard.registry.votes import Ballot, Battle, Winner, pseudonym, voters_by_pair
from modelyard.serving.client import RefusedError

_Matchup = tuple[str, str, str]
"""Two models and a prompt, as JSON."""
_FAILURES_IN_A_ROW = 5


def stage_battles(yard: Yard, arena: str, reporter: Reporter = SILENT) -> int:
    """Run the arena's battles, storing each model-labelled vote at once, and return how many were stored."""
    settings = yard.settings.arena(arena).staged
    live = {
        model.id: model
        for model in yard.submissions.find(Status.DEPLOYED, arena=arena)
        if model.takes_traffic
    }
    if settings is None or len(live) < 2:
        return 0
    loader = PictureLoader(yard.settings.pictures.allowed_hosts)
    prompts = read_prompts(yard.home.root / Path(settings.prompts).expanduser(), loader=loader)
    matchups = _matchups(
        yard, arena, live, {json.dumps(prompt.messages) for prompt in prompts}, settings.battles
    )
    if not matchups:
        reporter.info(f"The models of '{arena}' have met on every prompt. Add prompts for more battles.")
        return 0
    voter = _load_voter(yard, settings, reporter)

    def reply(id: str, messages: list[Message]) -> str:
        url = yard.submissions.get(id).url
        model = endpoint_at(yard, id, url) if url else model_named(yard, id)
        tokens, seconds = settings.max_tokens, settings.timeout_seconds
        try:
            said = ask_for_scoring(model, messages, max_tokens=tokens, timeout=seconds, attempts=2)
        except RefusedError as error:
            raise ModelyardError(f"{id} answered {error.status}: {error}") from None
        return as_text(said.message)

    def battle(matchup: _Matchup) -> Ballot | ModelyardError:
        a, b, prompt = matchup
        messages = json.loads(prompt)
        try:
            reply_a, reply_b = reply(a, messages), reply(b, messages)
            lead = voter.lead(Prompt("staged", messages), reply_a, reply_b)
        except ModelyardError as error:
            return error
        winner: Winner = "a" if lead > 0 else "b" if lead < 0 else "tie"
        return Ballot(a, b, winner, prompt, Battle(secrets.token_hex(16), messages, reply_a, reply_b))

    stored = failures = 0
    # One at a time, since these endpoints are serving people too.
    for index, outcome in run_each(battle, matchups, 1, reporter, "staging battles"):
        if isinstance(outcome, Ballot):
            stored += yard.votes.add(arena, [outcome], source="model")
            failures = 0
            continue
        failures += 1
        if failures == min(_FAILURES_IN_A_ROW, len(matchups)):
            raise outcome
        reporter.warn(f"No vote on {matchups[index][0]} against {matchups[index][1]}: {describe(outcome)}")
    return stored


def _matchups(
    yard: Yard, arena: str, live: dict[str, Submission], prompts: set[str], count: int
) -> list[_Matchup]:
    """Draw the next battles. A pair meets only once on each prompt, so the prompt is stored as the vote's voter."""
    used: defaultdict[frozenset[str], set[str]] = defaultdict(set)
    for pair, voter in voters_by_pair(yard.database, arena, "model", list(live.values())):
        used[pair].add(voter)
    rng, by_voter = random.Random(), {pseudonym(prompt): prompt for prompt in prompts}
    unused: dict[frozenset[str], list[str]] = {}
    matchups: list[_Matchup] = []
    # More are drawn than needed, because some pairs have no prompt left.
    for a, b in choose_pairs(
        standings(yard.database, arena, source="model"), list(live), rng, 10 * count + 1000
    ):
        pair = frozenset((a, b))
        if pair not in unused:
            left = list(by_voter.keys() - used[pair])
            unused[pair] = rng.sample(left, min(count, len(left)))
        if unused[pair]:
            matchups.append((a, b, by_voter[unused[pair].pop()]))
        if len(matchups) == count:
            break
    return matchups


def _load_voter(yard: Yard, settings: StagedSettings, reporter: Reporter) -> Scorer:
    if settings.reward_model:
        folder = _reward_folder(yard, settings.reward_model, reporter)
        return load_scorer("reward_model", [], reward_model=folder, trust=yard.settings.trust)
    if yard.settings.judge is None:
        raise InputError(
            f"{yard.home.settings_file}: staged battles need a voter. "
            "Give `staged` a `reward_model`, or add a `judge:` block."
        )
    return load_scorer("judge", [], judge=yard.settings.judge)


def _reward_folder(yard: Yard, address: str, reporter: Reporter) -> Path:
    if yard.submissions.find(id=address):
        stage = yard.journal.stages(address).get("reward_model")
        if stage is None or stage.key is None:
            raise InputError(
                f"{yard.home.settings_file}: staged.reward_model: {address} has no reward model."
            )
        return verified_folder(yard, stage.key)
    return model_folder(address, yard.settings.trust, reporter, yard.home)
