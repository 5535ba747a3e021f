"""Do the intervals cover as often as they claim?"""

import warnings
from dataclasses import replace

import jax
import numpy as np
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report
from jaxuplift.answers.average import average_within
from jaxuplift.answers.evaluation import auuc_gain_within
from jaxuplift.answers.scores import row_scores
from jaxuplift.scenarios import SCENARIOS, expit

WEAK = SCENARIOS["weak"]
CASES = {name: SCENARIOS[name] for name in ("linear", "smooth", "shifted", "conversion")} | {
    "linear 90/10": replace(SCENARIOS["linear"], sizes=(9000, 1000, 5000, 5000)),
    "constant": SCENARIOS["constant"],
    "weak": WEAK,
    "small": SCENARIOS["small"],
    "almost no gap": replace(
        WEAK, policies=(lambda x: expit(-0.26 + 0.5 * x[:, 0]), WEAK.policies[1])
    ),
    "identical policies": replace(WEAK, policies=WEAK.policies[:1] * 2),
}


def one_draw(scenario, seed):
    """(estimate, true value of its target) for the average, and for a fixed score's AUUC gain.

    These are the steps of `average_uplift` and `evaluate`, with one cross-fit serving both.
    """
    draw = scenario.draw(seed)
    scores = row_scores(jax.random.key(seed), ju.separate_labels(*draw[:2]))
    every = scores.fill([np.ones(len(table.x)) for table in draw[:2]])
    average, (target, kept) = average_within(scores, every, 0.95), scores.domain(every)

    # The truth is over the outcome table's distribution. Where the target depends on the fitted
    # gap, which is known only at the rows drawn, it is over those.
    x = draw.outcomes.x
    rows, uplift = slice(len(x)), scenario.uplift(x)
    gap = scenario.policies[0](x) - scenario.policies[1](x)
    weights = {
        "trimmed rows": kept[0][rows],
        "gap-weighted": gap,
        "squared-gap-weighted": gap * scores.gaps()[0][rows],
    }
    rng = np.random.default_rng([seed, 1])
    many = np.concatenate(
        [scenario.covariates(rng, 200_000 * scenario.sizes[k] // len(x), k) for k in (0, 1)]
    )
    if average.target == "all rows":
        found = {"average": (average, scenario.uplift(many).mean())}
    else:
        truth = np.average(uplift, weights=weights[average.target]) if gap.any() else uplift.mean()
        return {"average": (average, truth)}

    noise = 0.3 * uplift.std() + 1e-3

    def score(x):
        return scenario.uplift(x) + noise * np.sin(3 * x[:, 1])

    over = many if target == "all rows" else x[kept[0][rows] > 0]
    rank = (np.argsort(np.argsort(score(over))) + 0.5) / len(over)
    gain = auuc_gain_within(scores, target, kept, scores.fill([score(t.x) for t in draw[:2]]), 0.95)
    return found | {"AUUC gain": (gain, np.mean((rank - 0.5) * scenario.uplift(over)))}


def coverage(cases, draws):
    table = []
    for case in cases:
        results = [one_draw(CASES[case], seed) for seed in tqdm(range(draws), case, disable=None)]
        for name in results[0]:
            pairs = [result[name] for result in results if name in result]
            value, error, lower, upper, truth = np.array([(*e[:4], t) for e, t in pairs]).T
            table.append(
                {
                    "case": case,
                    "estimate": name,
                    "draws": len(pairs),
                    "covered": np.mean((lower <= truth) & (truth <= upper)),
                    "standard error / spread": np.sqrt(np.mean(error**2)) / np.std(value - truth),
                    "bias / spread": np.mean(value - truth) / np.std(value - truth),
                    "above zero": np.mean(lower > 0),
                    "unbounded": np.mean(np.isinf(upper)),
                    "all rows": np.mean([e.target == "all rows" for e, _ in pairs]),
                }
            )
    return table


def identification(draws):
    def identified(seed):
        data = ju.separate_labels(*CASES["identical policies"].draw(seed)[:2])
        return ju.diagnose(jax.random.key(seed), data).identified

    return [{"case": "identical policies", "identified": np.mean([*map(identified, range(draws))])}]


def pointwise(draws):
    table = []
    for name, scenario in tqdm(SCENARIOS.items(), disable=None):
        results = []
        for seed in range(draws):
            draw = scenario.draw(seed)
            model = ju.fit(jax.random.key(seed), ju.separate_labels(*draw[:2]), progress=False)
            lower, upper = np.asarray(ju.predict_interval(model, draw.x_test))
            inside = (lower <= draw.uplift_test) & (draw.uplift_test <= upper)
            results.append((inside.mean(), np.mean(upper - lower), model.report.gap_z >= 3))
        columns = zip(("covered", "width", "identified"), np.mean(results, axis=0), strict=True)
        table.append({"scenario": name, **dict(columns)})
    return table


def main():
    parser = report.options(__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "pointwise"])
    parser.add_argument("--draws", type=int, default=200, help="a tenth as many for pointwise")
    given = parser.parse_args()
    warnings.simplefilter("ignore", ju.UpliftWarning)
    cases, tables = given.cases or [*CASES, "pointwise"], {}
    if estimated := [case for case in cases if case not in ("pointwise", "identical policies")]:
        tables["95% intervals"] = coverage(estimated, given.draws)
    if "identical policies" in cases:
        tables["diagnose"] = identification(given.draws)
    if "pointwise" in cases:
        tables["Pointwise 95% intervals"] = pointwise(max(1, given.draws // 10))
    report.publish(tables, given.json)


if __name__ == "__main__":
    main()
