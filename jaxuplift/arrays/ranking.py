"""Running sums down a ranking, in which ties are pooled so that row order does not matter."""

from typing import Any, NamedTuple

from jaxuplift.arrays.linalg import module_of


class Ranking(NamedTuple):
    falling: Any  # the scores
    running: Any  # the mass before each, and last the whole

    def sums(self, score: Any) -> tuple[Any, Any]:
        """For each score, the mass that scores higher, and that which scores no lower."""
        search = module_of(score, self.running).searchsorted
        above, through = (search(-self.falling, -score, side) for side in ("left", "right"))
        return self.running[above], self.running[through]

    def nearest(self, score: Any) -> Any:
        """The ranked score that is nearest to each, so that rounding cannot break a tie."""
        return self.falling[
            module_of(score).searchsorted(-(self.falling[:-1] + self.falling[1:]) / 2, -score)
        ]


def ranking(score: Any, mass: Any) -> Ranking:
    module = module_of(score, mass)
    order = module.argsort(-score)
    return Ranking(score[order], module.pad(module.cumsum(mass[order]), (1, 0)))


def sums_from_the_top(score: Any, mass: Any) -> tuple[Any, Any]:
    return ranking(score, mass).sums(score)
