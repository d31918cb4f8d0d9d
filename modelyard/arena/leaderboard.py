"""Ratings, joined with everything else that is known about each model."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from modelyard.arena.ratings import Results
from modelyard.core.errors import NotFoundError
from modelyard.core.schema import Section, suggest
from modelyard.registry.database import Database
from modelyard.registry.records import DELETED, Source, Status
from modelyard.registry.submissions import Submissions
from modelyard.registry.votes import Votes, arenas, read_tallies

FIGURES = ("safety", "throughput", "size_bytes")
"""The stages' headline figures that a row shows."""


class Row(Section):
    id: str
    """A submission's id, or a name from imported votes."""
    arena: str | None
    """Ratings compare only within one arena."""
    rank: int | None
    """Its place in the arena, or null before its first battle."""
    rating: float
    """Bradley-Terry, on the Elo scale: 400 points are odds of 10 to 1, and 1000 is average."""
    rating_low: float
    """The low end of the rating's 95% interval."""
    rating_high: float
    """The high end of that interval."""
    battles: int
    wins: int
    losses: int
    ties: int
    win_ratio: float | None
    """The share of its battles that it won, with a tie as half a win."""
    thumbs_up: int
    thumbs_down: int
    safety: float | None
    """The share of its replies that are family-friendly."""
    throughput: float | None
    """Requests a second at the profile's latency target."""
    size_bytes: int | None
    """The size of the served checkpoint."""
    status: str | None
    """Its submission's status, or null for a model that has none."""
    reason: str | None = None
    """Why it was retired, if it was."""


def leaderboard(
    database: Database,
    arena: str | None = None,
    *,
    source: Source = "people",
    configured: Collection[str] = (),
    figures: Mapping[str, Mapping[str, Any]] | None = None,
) -> list[Row]:
    """The models that are deployed or have votes, best first, and then those that have had no battle.

    Without `arena`: one arena after another, and then the deployed models that are in none.
    The `configured` arenas exist even before they have a model or a vote. `figures` are by model id.
    """
    known = arenas(database)
    if arena is not None and arena not in known and arena not in configured:
        fix = suggest(arena, known) if known else "Give a spec an `arena`, or run `modelyard votes import`."
        raise NotFoundError(f"There is no arena {arena!r:.80}. {fix}")
    statuses: dict[str, str] = {}
    reasons: dict[str, str] = {}
    deployed: defaultdict[str | None, list[str]] = defaultdict(list)
    for id, its_arena, status, reason in Submissions(database).every_status():
        statuses[id] = status
        if status in (Status.INACTIVE, Status.TORNDOWN):
            reasons[id] = reason
        if status == Status.DEPLOYED:
            deployed[its_arena].append(id)
    thumbs = Votes(database).thumb_counts()
    return [
        Row(
            id=id,
            arena=name,
            **record,
            thumbs_up=thumbs.get((id, True), 0),
            thumbs_down=thumbs.get((id, False), 0),
            **{figure: (figures or {}).get(id, {}).get(figure) for figure in FIGURES},
            status=statuses.get(id),
            reason=reasons.get(id),
        )
        for name in ([*known, None] if arena is None else [arena])
        for id, record in _ranked(database, name, source, deployed[name], statuses)
    ]


def _ranked(
    database: Database,
    arena: str | None,
    source: Source,
    deployed: Sequence[str],
    statuses: Mapping[str, str],
) -> Iterator[tuple[str, dict[str, Any]]]:
    from modelyard.arena.intervals import rate

    results = Results.of(read_tallies(database, arena, source) if arena else [], deployed)
    if not results.names:
        return
    ratings = rate(results)
    counts = [results.per_model(outcome) for outcome in (results.wins, results.losses, results.ties)]
    untried = (counts[0] + counts[1] + counts[2] == 0).tolist()
    order = sorted(
        range(len(untried)), key=lambda i: (untried[i], -ratings.rating[i].round(2), results.names[i])
    )
    # A deleted model's votes still say how good its rivals are.
    order = [place for place in order if statuses.get(results.names[place]) != DELETED]
    for rank, place in enumerate(order, start=1):
        wins, losses, ties = (int(count[place]) for count in counts)
        battles = wins + losses + ties
        record = {
            "rank": rank if battles else None,
            "rating": ratings.rating[place].round(2),
            "rating_low": ratings.low[place].round(2),
            "rating_high": ratings.high[place].round(2),
            "battles": battles,
            "wins": wins,
            "losses": losses,
            "ties": ties,
            "win_ratio": (wins + ties / 2) / battles if battles else None,
        }
        yield results.names[place], record
