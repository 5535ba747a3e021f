"""What each ingredient of the last regression gives: the error with that one taken out."""

import warnings
from collections import defaultdict
from unittest.mock import patch

import jax
import numpy as np
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report
from benchmarks.problems.cases import SUITES, from_rows
from jaxuplift.designs.pooled import Pooled
from jaxuplift.learner import candidates
from jaxuplift.stages import uplift
from jaxuplift.stages.fit import residualized_outcomes


def removals():
    """For each ingredient, the patch that takes it out."""

    def only(kept):
        return patch.object(candidates, "CANDIDATES", [*filter(kept, candidates.CANDIDATES)])

    def effort(**changes):
        return patch.object(uplift, "EFFORT", uplift.EFFORT._replace(**changes))

    return {
        "nothing": effort(),
        "rules": only(lambda candidate: not candidate.rules),
        "the Gaussian process": only(lambda candidate: not candidate.process),
        "the sparse line": only(lambda candidate: not candidate.sparse),
        "stacking": only(lambda candidate: candidate.rules and candidate.process),
        "weights and clipping": effort(robust=False),
    }


def main(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    given, errors = parser.parse_args(arguments), defaultdict(lambda: defaultdict(list))
    warnings.simplefilter("ignore", ju.UpliftWarning)
    for name, problem in tqdm((SUITES["suite"] | SUITES["rough"]).items(), disable=None):
        for seed in range(given.seeds):
            key, draw = jax.random.key(seed), problem.draw(seed)
            data = from_rows(problem, draw)
            residualized = residualized_outcomes(key, data)
            for without, removal in removals().items():
                with removal, patch.object(Pooled, "residualize", return_value=residualized):
                    found = ju.predict(ju.fit(key, data, progress=False), draw.x_test)
                errors[without][name].append(np.mean((found - draw.uplift_test) ** 2))
    table, whole = [], errors.pop("nothing")
    for without, found in errors.items():
        change = {name: np.sqrt(np.mean(e) / np.mean(whole[name])) for name, e in found.items()}
        typical, worst = np.exp(np.log([*change.values()]).mean()), max(change, key=change.get)
        table.append(
            {"without": without, "geometric mean": typical, "worst": change[worst], "on": worst}
        )
    report.publish({"RMSE over that of the whole": table}, given.json)
