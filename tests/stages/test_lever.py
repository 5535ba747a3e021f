import jaxuplift as ju
from jaxuplift.scenarios import SCENARIOS
from tests.helpers import labels


def test_a_regression_that_overshoots_does_not_make_the_tails_unidentified(key):
    """The populations overlap everywhere. Taken as it is, the regression calls 2% of rows alone."""
    assert ju.diagnose(key, labels(SCENARIOS["shifted"].draw(0))).identified_rows.mean() > 0.988
