import warnings

import jax
import matplotlib
import pytest
from hypothesis import settings

import jaxuplift as ju
from jaxuplift.scenarios import SCENARIOS

matplotlib.use("Agg")
settings.register_profile("quick", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    # The workers share compiled code.
    jax.config.update("jax_compilation_cache_dir", str(config.rootpath / ".pytest_cache" / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def _warnings_are_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ju.UpliftWarning)
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="session")
def key():
    return jax.random.key(0)


@pytest.fixture(scope="session")
def draw():
    return SCENARIOS["linear"].draw(0)


@pytest.fixture(scope="session")
def data(draw):
    return ju.separate_labels(draw.outcomes, draw.treatments)


@pytest.fixture(scope="session")
def residual(key, data):
    return ju.residualize(key, data)


@pytest.fixture(scope="session")
def model(key, data):
    return ju.fit(key, data)
