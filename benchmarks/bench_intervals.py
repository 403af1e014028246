"""How often Surrogate's 95% intervals hold, on thirty model-written problems that had no part in the tuning."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from measure import QUICK, Row, each, main, print_table
from scipy import special, stats

from uq_surrogates import Surrogate, sample

RUNS_PER_INPUT = 12
RANDOM_RUNS = 150  # of a random simulator
N_TRUTH = 2**19
RARE = 0.01
N = stats.norm()
L = stats.lognorm(0.35)
U = (0, 1)


class Problem(NamedTuple):
    function: Callable[..., Any]  # of an array per input; a random one takes a generator first
    inputs: list[Any]


FAMILIES = {
    "smooth": [
        Problem(lambda a, b, c: a * np.sqrt(b) / (1 + c), [L, L, stats.gamma(4, scale=0.25)]),
        Problem(lambda a, b, c, d: np.logaddexp(a + b, 2 * c - 1) + 0.2 * d, [N] * 4),
        Problem(lambda a, b, c: np.cos(2 * a + b) * (1 + c**2), [N, U, U]),
        Problem(lambda a, b, c, d, e: np.hypot(a + 1, b) * c + d * e, [N, N, L, U, U]),
        Problem(lambda a, b: special.j0(5 * np.hypot(a, b - 0.3)), [U, U]),
    ],
    "peaks and poles": [
        Problem(lambda a, b, c: c / (1.1 - a * b), [U, U, L]),
        Problem(lambda a, b, c: np.exp(-((a - 1.5) ** 2) - (b + a / 3) ** 2) + 0.05 * c, [N] * 3),
        Problem(lambda a, b, c: np.tan(1.45 * a * b) + c, [stats.beta(3, 2), U, U]),
        Problem(lambda a, b, c: -np.log(a * b + 0.002) * (1 + c / 4), [U] * 3),
        Problem(lambda a, b, c: special.expit(6 * (a + b / 2 - 2)) + 0.1 * c, [N] * 3),
    ],
    "kinks and jumps": [
        Problem(lambda a, b, c, d: np.max([a, b - 0.3, 1.5 * c - 1.5], axis=0) + 0.1 * d, [N] * 4),
        Problem(lambda a, b, c: np.abs(a * b - c), [N, L, U]),
        Problem(lambda a, b, c: np.where(a * b > 1.8, 2 * a, a) + c, [L, L, U]),
        Problem(lambda a, b, c: np.median([a, 2 * b, c**2], axis=0), [N] * 3),
        Problem(lambda a, b, c: a + b * np.sign(np.sin(4 * c)), [stats.gumbel_r(0, 0.5), U, U]),
    ],
    "over decades": [
        Problem(lambda a, b, c: 10 ** (4 * a * b - c), [U, U, U]),
        Problem(lambda a, b, c: a**6 / (b**3 + c), [L, L, U]),
        Problem(lambda a, b, c: special.ndtr(-4 / a) * (1 + b * c), [stats.lognorm(0.2), U, U]),
        Problem(lambda a, b, c: np.sinh(3 * a + b) ** 2 + c, [U, N, U]),
        Problem(lambda a, b, c, d: a * b**2 * np.exp(-c / d), [stats.loguniform(1e-3, 1), L, U, L]),
    ],
    "resting on a value": [
        Problem(lambda a, b, c: np.maximum(a * b - c, 0) ** 2, [L, L, stats.norm(1.3, 0.1)]),
        Problem(lambda a, b, c: np.clip(a + b * c, -0.5, 3), [N, N, U]),
        Problem(lambda a, b, c: np.floor(3 * a * b + c), [L, U, U]),
        Problem(lambda a, b, c: a * np.maximum(b - 2, 0) + c * (b > 4), [L, stats.poisson(2), U]),
        Problem(lambda a, b, c: np.sqrt(np.maximum(a + b - c**2, 0)), [N, U, N]),
    ],
    "random": [
        Problem(lambda rng, a, b: rng.poisson(1 + 4 * a * b), [U, U]),
        Problem(lambda rng, a, b: a + b**2 + 0.2 * rng.standard_t(5, len(a)), [U, U]),
        Problem(lambda rng, a, b: (1 + a) * b * rng.lognormal(0, 0.3, len(a)), [U, L]),
        Problem(lambda rng, a, b, c: np.sin(3 * a) + c + rng.normal(0, 0.05 + 0.4 * b), [U] * 3),
        Problem(lambda rng, a, b: rng.gamma(2 + 3 * a, 0.5 + b), [U, U]),
    ],
}


def judge(problem: Problem, is_random: bool, seed: int) -> dict[str, tuple[bool, float]]:
    """For each answer, whether its interval holds, and its width in a natural unit."""

    def run(X: Any) -> Any:
        return 1.0 * problem.function(*[rng] * is_random, *X.T)

    rng = np.random.default_rng(seed)
    many = run(sample(N_TRUTH, problem.inputs, seed=1000))
    X = sample(RANDOM_RUNS if is_random else RUNS_PER_INPUT * len(problem.inputs), problem.inputs, seed=seed)
    model = Surrogate(problem.inputs).fit(X, run(X))
    top = np.quantile(many, 1 - RARE, method="inverted_cdf")
    chance = np.mean(many > top)
    moments = model.moments()
    answers = {
        "mean": (moments, "mean", many.mean(), many.std()),
        "variance": (moments, "variance", many.var(), many.var()),
        "1% exceedance": (model.probability(above=top), "value", chance, RARE),
        "99% quantile": (model.quantile(1 - RARE), "value", top, many.std()),
    }
    verdicts = {}
    for name, (result, field, truth, unit) in answers.items():
        low, high = (getattr(end, field) for end in result.confidence_interval())
        verdicts[name] = (low <= truth <= high, (high - low) / unit)
    return verdicts


def summary(family: str, verdicts: list[dict[str, tuple[bool, float]]]) -> Row:
    row = {"problems": family}
    for name in verdicts[0]:
        held, widths = np.transpose([verdict[name] for verdict in verdicts])
        row[name] = f"{held.sum():.0f} of {len(held)}, {np.median(widths):.2g}"
    return row


def intervals() -> None:
    verdicts = {
        family: [judge(problem, family == "random", seed) for problem in each(problems) for seed in range(2 - QUICK)]
        for family, problems in each(FAMILIES.items())
    }
    verdicts["all"] = [verdict for family in verdicts.values() for verdict in family]
    print_table("Intervals that hold, and their median width", (summary(*pair) for pair in verdicts.items()))


if __name__ == "__main__":
    main(__doc__, intervals)
