"""The search for fronts: where one may lie, and which elements it should replace.

The search for elements cuts a steep front into strips, or takes it for a jump with strays inside, or misses it. So a
front is sought from the runs themselves, in all of them and in groups of elements, and kept if it predicts better.
"""

import logging
import math
from collections.abc import Iterator

import numpy as np
from scipy import linalg

from meacd import Array, Indices, Mask, multi_indices
from uq_surrogates.piecewise.expansion import Basis, Expansion, expand
from uq_surrogates.piecewise.fronts import Design, Front, Level, components, dot, fit_front, inner, slide, solve
from uq_surrogates.piecewise.partition import Element, Observations, Partition
from uq_surrogates.tables import by_chunks

logger = logging.getLogger("meacd")

GUESS_TERMS = 70  # the most terms of a first level
GUESS_WIDTH = 2  # its standard deviation over the runs: a wide front, which feels runs that are far from it
GUESS_FALL = 0.5  # of its terms' prior scale with each degree
GUESS_DEGREE = 6  # in s, of the profile on which first levels are tried ...
GUESS_TILTED = 2  # ... whose terms up to this degree in s vary linearly with x
GUESS_PENALTY = 0.01  # on that profile's terms; it doubles with each degree
GUESS_RUNS = 150  # per input, on which they are tried
GUESS_STEPS = 10
PROMISING = 0.7  # a first level must cut the misfit of a plain polynomial to this share
SAMPLE_RUNS = 2000  # on which the best is refined
SAMPLE_TERMS = 150  # of the profile, until the last round
ROUNDS = 12  # at most
ROUND_STEPS = 6
PROGRESS = 0.7  # a round should cut the error to this share ...
PATIENCE = 2  # ... and this many in a row that do not are the last
WITHIN_REACH = 3  # a front with over this many times its rival's error gets no last round
PROBES = 4000  # points between the runs, at which the doubt about a front is measured
MIN_SHARE = 0.15  # of the error, for an element to be worth a front
HARMLESS = 1.1  # a front may replace several elements with this many times their error: it saves their borders
DECISIVE = 0.01  # one front with this share of the partition's error leaves no other worth seeking
RIDGE = 1e-9  # keeps the small problems of `guesses` positive definite


def neighbour_pairs(data: Observations, rows: Mask) -> tuple[Indices, Indices]:
    """Each of some runs with each of its neighbours among them, as two arrays of positions within `rows`."""
    near = data.near[rows]
    first, column = np.nonzero(rows[near])
    return first, (np.cumsum(rows) - 1)[near[first, column]]


def level_terms(trend: Expansion, degree: int) -> Basis:
    """Terms up to a total degree: the linear ones, then those in the inputs that matter most to the trend."""
    k = trend.basis.k
    size = (trend.coefficients**2).sum(1) @ (k > 0)
    inputs = np.eye(k.shape[1], dtype=np.intp)[np.argsort(-size, kind="stable")]
    count = max(n for n in range(1, len(inputs) + 1) if math.comb(n + degree, n) <= GUESS_TERMS)
    terms = np.vstack([multi_indices(1, len(inputs)), multi_indices(degree, count) @ inputs[:count]])
    return trend.basis._replace(k=np.unique(terms, axis=0))


def least_squares(B: Array, values: Array) -> Array:
    return solve(inner(B, B) + RIDGE * len(B) * np.eye(B.shape[1]), inner(B, values))


def surface_through(B: Array, first: Indices, second: Indices, weights: Array) -> Array:
    """The values (n, 1) of the polynomial that is nearest to 0 between pairs of runs, for its change across them."""
    B = B[:, 1:]  # the constant, which comes first, is fixed by the mean
    root = np.sqrt(weights / weights.sum())[:, None]
    middle = (B[first] + B[second]) / 2
    mean = (root**2 * middle).sum(0)
    middle = root * (middle - mean)
    change = root * (B[first] - B[second])
    vectors = linalg.eigh(inner(change, change), inner(middle, middle) + RIDGE * np.eye(len(mean)))[1]
    return dot(B - mean, vectors[:, -1:])


def guesses(x: Array, f: Array, trend: Expansion, first: Indices, second: Indices) -> Iterator[Level]:
    """First levels: surfaces through the steepest steps and through the highest ridge, and contours of f itself."""
    bases = {degree: level_terms(trend, degree) for degree in (1, 2, 3)}
    B = {degree: basis(x) for degree, basis in bases.items()}
    rest = f - dot(B[1], least_squares(B[1], f))
    steps = ((rest[first] - rest[second]) ** 2).sum(1)
    heights = (rest[first] ** 2).sum(1) * (rest[second] ** 2).sum(1)

    shapes = []
    for weights, degree in (steps, 1), (steps, 2), (steps, 3), (heights, 3):
        top = np.argsort(weights, kind="stable")[-len(x) :]
        shapes.append((degree, surface_through(B[degree], first[top], second[top], weights[top] + RIDGE**3)))
    steepest = f[:, [np.argmax(((rest[first] - rest[second]) ** 4).sum(0))]]
    for degree in 1, 3:
        smooth = dot(B[degree], least_squares(B[degree], steepest))
        contour = np.average(smooth[first, 0] + smooth[second, 0], weights=steps**2 + RIDGE**3) / 2
        shapes.append((degree, smooth - contour))

    for degree, values in shapes:
        degree = max(degree, 2)  # even a plane must be free to bend
        w = least_squares(B[degree], GUESS_WIDTH * values / (values.std() + RIDGE))[:, 0]
        fall = GUESS_FALL ** np.maximum(bases[degree].k.sum(1) - 1, 0)
        yield Level(bases[degree], w, 2 * max(np.abs(w).max(), 1) * fall)


def sample(n: int, size: int) -> Indices:
    """At most `size` of n rows, always the same."""
    return np.sort(np.random.default_rng(0).permutation(n)[:size])


def first_level(x: Array, f: Array, degree: int, first: Indices, second: Indices) -> Level | None:
    """The best of the guesses, each after a few steps under a small profile; None if a polynomial does as well."""
    N, d = x.shape
    rows = sample(N, GUESS_RUNS * (d + 1))
    trend = expand(x[rows], f[rows], degree, min(5 * (d + 1), N // 4))
    linear = multi_indices(1, d)
    terms = [np.c_[trend.basis.k, np.zeros(len(trend.basis.k), np.intp)]]
    for j in range(1, GUESS_DEGREE + 1):
        in_x = linear if j <= GUESS_TILTED else linear[:1]
        terms.append(np.c_[in_x, np.full(len(in_x), j)])
    k = np.vstack(terms)
    profile = Basis(np.r_[trend.basis.centre, 0], np.r_[trend.basis.radius, 1], k)
    penalty = GUESS_PENALTY * 2.0 ** k.sum(1)
    trials = []
    for level in guesses(x, f, trend, first, second):
        fit = slide(Design(x[rows], profile, level.basis), f[rows], level, penalty, GUESS_STEPS)
        trials.append((level._replace(w=fit.w), fit.noise))
    level, misfit = min(trials, key=lambda trial: trial[1])
    logger.debug("trend %.1e %s", trend.noise, " ".join(f"{t[1]:.0e}" for t in trials))
    return level if misfit < PROMISING * trend.noise else None


def advance(x: Array, f: Array, front: Front, degree: int, max_terms: int) -> Front:
    """One round: give the level more terms, slide it under the old profile, and choose the profile's terms anew."""
    level = front.level.grown((front.root**2).sum(0))
    return fit_front(x, f, level, degree, max_terms, front.profile, ROUND_STEPS)


def refine(x: Array, f: Array, level: Level, degree: int, tol: float) -> Front:
    """The best front of some rounds."""
    max_terms = min(SAMPLE_TERMS, len(x) // 2)
    front = best = fit_front(x, f, level, degree, max_terms, None, ROUND_STEPS)
    stalled = 0
    for _ in range(ROUNDS):
        logger.debug("  %.1e %s %s", front.squares.mean(), len(front.c), len(front.root))
        if stalled == PATIENCE or best.squares.mean() < tol:
            break
        front = advance(x, f, front, degree, max_terms)
        stalled = 0 if front.squares.mean() < PROGRESS * best.squares.mean() else stalled + 1
        best = min(best, front, key=lambda each: each.squares.mean())
    return best


def front_element(data: Observations, front: Front, rows: Mask) -> Element:
    """A front as an element. Each run's error includes the variance around it.

    A few runs inside a front can be met exactly by many fronts, and leaving one out does not show it.
    """
    x = data.x[rows]
    first, second = neighbour_pairs(data, rows)
    some = sample(len(first), PROBES)
    first = first[some]
    along = np.random.default_rng(0).random((len(some), 1))
    probes = x[first] + along * (x[second[some]] - x[first])
    variance = by_chunks(lambda points: front.posterior(points)[1], probes)
    doubt = np.bincount(first, np.minimum(variance, 4), len(x)) * len(x) / max(len(some), 1)
    logger.debug("  loo %.1e doubt %.1e", front.squares.mean(), doubt.mean())
    return data.assess(front._replace(squares=np.minimum(front.squares, 4) + doubt), rows)


def find_front(data: Observations, rows: Mask, rival: float, level: Level | None = None) -> Element | None:
    """A front through some runs, if one comes near the mean squared error `rival`. It may start from a level."""
    x = data.x[rows]
    f = data.f[rows]
    N, d = x.shape
    first, second = neighbour_pairs(data, rows)
    if 8 * (d + 1) > N or len(first) < N:
        return None
    level = level or first_level(x, components(f), data.degree, first, second)
    if level is None:
        return None
    some = sample(N, SAMPLE_RUNS)
    front = refine(x[some], f[some], level, data.degree, data.tol)
    if front.squares.mean() > WITHIN_REACH * rival:
        return None
    if front.squares.mean() > data.tol or len(some) < N:
        last = fit_front(x, f, front.level, data.degree, min(data.max_terms, N // 2), front.profile, ROUND_STEPS)
        if len(some) < N or last.squares.mean() < front.squares.mean():
            front = last
    return front_element(data, front, rows) if front.resolved(x) else None


def replace(partition: Partition, group: list[int], element: Element) -> Partition:
    """The partition with one element, the last, in place of a group."""
    others = [e for e in range(len(partition)) if e not in group]
    renumbered = np.full(len(partition), len(others))
    renumbered[others] = np.arange(len(others))
    elements = [partition.elements[e] for e in others]
    return Partition(partition.data, [*elements, element], renumbered[partition.labels])


def groups(partition: Partition, clean: Mask) -> Iterator[list[int]]:
    """Each front or badly fitted element with each of its neighbours, smoothest joint first, and then alone."""
    jumps = partition.jumps()
    contacts = partition.along_borders(np.ones_like(jumps))
    mean_jump = partition.along_borders(jumps) / np.maximum(contacts, 1)
    errors = partition.error[clean] @ partition.own[clean]
    negligible = len(clean) * partition.negligible_error()
    for e in np.argsort(-errors).tolist():
        is_front = isinstance(partition.elements[e].model, Front)
        if is_front or errors[e] > max(MIN_SHARE * errors.sum(), negligible):
            yield from ([e, other] for other in np.argsort(mean_jump[e]).tolist() if contacts[e, other])
            yield [e]


def merge_fronts(partition: Partition, clean: Mask) -> Partition:
    """Put fronts in place of groups of elements, as long as they predict those elements' runs as well."""
    tried = {clean.tobytes()}
    while True:
        for group in groups(partition, clean):
            rows = partition.own[:, group].any(1) & clean
            if rows.tobytes() in tried:
                continue
            tried.add(rows.tobytes())
            rival = partition.error[rows].mean()
            allowed = HARMLESS * rival + partition.negligible_error() if len(group) > 1 else PROGRESS * rival
            model = partition.elements[group[0]].model
            element = find_front(partition.data, rows, allowed, model.level if isinstance(model, Front) else None)
            logger.debug("group %s rival %.1e got %s", group, rival, element and element.error[rows].mean())
            if element is not None and element.error[rows].mean() < allowed:
                partition = replace(partition, group, element)
                break
        else:
            return partition


def find_fronts(found: Partition, clean: Mask) -> list[Partition]:
    """The partition with fronts where they help, and one front through all the `clean` runs, if that comes close."""
    rival = found.error[clean].mean()
    if rival <= found.negligible_error():
        return [found]
    element = find_front(found.data, clean, rival)
    logger.debug("all %d rival %.1e got %s", len(found), rival, element and element.error[clean].mean())
    if element is None:
        return [merge_fronts(found, clean)]
    single = replace(found, list(range(len(found))), element)
    error = single.error[clean].mean()
    if error < DECISIVE * rival + found.data.tol:
        return [single]
    merged = merge_fronts(found, clean)
    return [merged, single] if error < WITHIN_REACH * merged.error[clean].mean() else [merged]
