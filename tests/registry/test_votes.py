import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from modelyard.core.errors import InputError, NotFoundError
from modelyard.registry import tables
from modelyard.registry.database import metadata
from modelyard.registry.votes import Ballot, VoteReceipt, Votes, read_tallies


def tallies(ring, source="people", arena="ring"):
    return read_tallies(ring.yard.database, arena, source)


def test_the_migration_builds_the_tables_that_the_code_uses(ring):
    with ring.yard.database.read() as connection:
        differences = compare_metadata(MigrationContext.configure(connection), metadata)
    assert [change for change in differences if change[0] not in ("remove_table", "remove_index")] == []


def test_the_first_vote_on_a_battle_stands(ring):
    votes = ring.yard.votes
    battle = votes.open_battle("ring", "z", "y")
    assert votes.vote(battle, "a", "ann") == VoteReceipt("z", "y", "a", counted=True)
    assert votes.vote(battle, "b", "bob") == VoteReceipt("z", "y", "a", counted=False, repeat=True)
    assert votes.vote(battle, "a", "ann") == VoteReceipt("z", "y", "a", counted=True, repeat=True)
    assert tallies(ring) == [("y", "z", 0, 1, 0)]


def test_wrong_votes_are_refused(ring):
    votes = ring.yard.votes
    for id in ("0" * 32, "", "\ud800", "a\0"):
        with pytest.raises(NotFoundError, match="no battle"):
            votes.vote(id, "a", "ann")
    with pytest.raises(InputError, match="'a', 'b' or 'tie'"):
        votes.vote(votes.open_battle("ring", "x", "y"), "left", "ann")
    with pytest.raises(InputError, match="two different"):
        votes.open_battle("ring", "x", "x")


def test_fifty_voters_who_each_vote_twice_count_once_each(ring):
    votes = ring.yard.votes
    battles = [votes.open_battle("ring", "x", "y") for _ in range(50)]
    with ThreadPoolExecutor(50) as pool:
        receipts = list(pool.map(lambda battle: votes.vote(battle, "a", battle), sorted(battles * 2)))
    assert sum(not receipt.repeat for receipt in receipts) == 50
    assert tallies(ring) == [("x", "y", 50, 0, 0)]


def test_an_acknowledged_vote_survives_a_kill(ring):
    battle = ring.yard.votes.open_battle("ring", "x", "y")
    code = (
        "import os; from modelyard.installation.yard import Yard; from modelyard.registry.votes import Votes\n"
        f"Votes(Yard().database).vote({battle!r}, 'tie', 'ann'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == -signal.SIGKILL
    assert tallies(ring) == [("x", "y", 0, 0, 1)]


def test_the_cap_is_for_one_voter_on_one_pair_in_one_deployment(ring):
    ring.configure(voter_cap=2)
    x, y, z = (ring.deploy(name) for name in "xyz")
    assert [ring.battle(*pair, "a").counted for pair in ((x, y), (y, x), (x, y))] == [True, True, False]
    assert ring.battle(x, y, "a", voter="bob").counted
    assert ring.battle(x, z, "a").counted
    assert ring.battle(x, y, "a", source="model").counted
    ring.redeploy(y)
    assert ring.battle(x, y, "a").counted


def test_tallies_equal_a_plain_count_however_votes_are_batched(ring):
    pairs, arenas = st.permutations("xyz").map(lambda names: names[:2]), map(str, count())
    ballot = st.builds(
        lambda pair, *rest: Ballot(*pair, *rest),
        pairs,
        st.sampled_from(["a", "b", "tie"]),
        st.sampled_from([None, "ann", "bob"]),
    )

    @settings(suppress_health_check=[HealthCheck.too_slow])
    @given(st.lists(st.lists(ballot, max_size=8), max_size=3), st.sampled_from([None, 1, 2]))
    def check(batches, cap):
        arena, cast, expected = next(arenas), Counter(), Counter()
        for batch in batches:
            Votes(ring.yard.database, lambda _: cap).add(arena, batch)
            for a, b, winner, voter, _ in batch:
                pair = tuple(sorted((a, b)))
                cast[voter, pair] += 1
                if not (voter and cap and cast[voter, pair] > cap):
                    expected[pair, {"a": a, "b": b}.get(winner)] += 1
        stored = Counter()
        for a, b, *counts in tallies(ring, arena=arena):
            stored.update({((a, b), winner): n for winner, n in zip((a, b, None), counts, strict=True)})
        assert stored == expected

    check()


def test_a_thumb_replaces_the_last_and_keeps_any_text_but_no_name(ring):
    votes = ring.yard.votes
    votes.thumb("r1", "x", None, True, None, "ann@example.org")
    votes.thumb("r1", "x", None, False, "no\0 \ud800'; --", "ann@example.org")
    votes.thumb("r2", "x", "ring", True, "", "bob")
    assert votes.thumb_counts() == {("x", False): 1, ("x", True): 1}
    with ring.yard.database.read() as connection:
        row = connection.execute(tables.thumbs.select().filter_by(reply_id="r1")).one()
    assert row.comment == "no\0 \ud800'; --"
    assert "ann" not in row.voter


def test_only_old_unvoted_battles_are_forgotten(ring):
    votes = ring.yard.votes
    voted, abandoned = (votes.open_battle("ring", "x", "y") for _ in range(2))
    votes.vote(voted, "a", "ann")
    cutoff = time.time()
    recent = votes.open_battle("ring", "x", "y")
    votes.forget_unvoted(cutoff)
    assert votes.vote(recent, "a", "ann").counted
    with pytest.raises(NotFoundError):
        votes.vote(abandoned, "a", "ann")
