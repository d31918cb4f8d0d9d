"""Ratings on the Elo scale, with 95% intervals."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

from modelyard.arena.ratings import AVERAGE_RATING, POINTS_PER_LOG_ODDS, Floats, Likelihood, Results, fit

_PRIOR_TIES = 0.25
_Z = 1.959964
_LARGEST_INVERSE = 6000  # 290 MB


@dataclass(frozen=True)
class Ratings:
    """Each model's rating and 95% interval, in the order of the results' names."""

    rating: Floats
    low: Floats
    high: Floats


def rate(results: Results) -> Ratings:
    """Fit the ratings and their intervals.

    An interval takes its shape from the model's own likelihood, and its width from the full covariance. So an
    unbeaten model gets a close lower bound and a distant upper one. With a symmetric interval, it could still be the
    worst model after a hundred straight wins.
    """
    likelihood = Likelihood(results, _PRIOR_TIES)
    strengths = fit(likelihood)
    information, pairs = likelihood.curvature(strengths)
    centred, variance = _centre(results, strengths, information, pairs)
    # Ties have less variance than wins and losses, so they narrow an interval. The 2.5 is the information in ten
    # decisive votes, and stops a few ties from narrowing it much.
    dispersion = np.maximum(1 - results.per_model(results.ties) / (4 * (information + 2.5)), 0.1)
    scale = POINTS_PER_LOG_ODDS * np.sqrt(variance * information * dispersion)
    down, up = (_reach(likelihood, strengths, side * _Z / np.sqrt(information)) for side in (-1, 1))
    rating = AVERAGE_RATING + POINTS_PER_LOG_ODDS * centred
    return Ratings(rating, rating + scale * down, rating + scale * up)


def _centre(results: Results, strengths: Floats, information: Floats, pairs: Floats) -> tuple[Floats, Floats]:
    """The strengths minus their group's average, and their variances. A group is a set of models linked by votes.

    The average is weighted by information, or one barely known model would widen every interval.
    """
    size = len(strengths)
    links = sparse.csr_array((pairs, (results.model, results.rival)), shape=(size, size))
    _, groups = connected_components(links, directed=False)
    totals = np.bincount(groups, information)
    weights = information / totals[groups]
    variance = 1 / information
    for group in np.flatnonzero(np.bincount(groups) > 1):
        members = np.flatnonzero(groups == group)
        if len(members) > _LARGEST_INVERSE:
            continue
        hessian = (sparse.diags_array(information[members]) - links[members][:, members]).toarray(order="F")
        root, _ = linalg.lapack.dtrtri(linalg.cholesky(hessian, lower=True, overwrite_a=True), 1, 0, 1)
        # No vote compares the other groups with the main one, so their intervals keep that uncertainty.
        if group == totals.argmax():
            root -= (root @ weights[members])[:, None]
        variance[members] = np.einsum("ij,ij->j", root, root)
    return strengths - np.bincount(groups, weights * strengths)[groups], variance


def _reach(likelihood: Likelihood, strengths: Floats, guess: Floats) -> Floats:
    """How far each model's strength can move, with the others fixed, before a likelihood-ratio test rejects it."""
    limit = likelihood.loss(strengths, strengths) + _Z**2 / 2
    reach = guess
    for _ in range(50):
        moved = strengths + reach
        step = (likelihood.loss(moved, strengths) - limit) / likelihood.slope(moved, strengths)
        reach = reach - step
        if np.all(np.abs(step) <= 1e-2 * np.abs(reach)):
            break
    return reach
