import os
import sys

import jax
import matplotlib
import pytest
from hypothesis import settings

import jaxuplift as ju
from jaxuplift.scenarios import SCENARIOS
from tests.helpers import ROOT, labels, small_study, study

matplotlib.use("Agg")
settings.register_profile("quick", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("quick")

FEW_ROWS = (
    *("arrays/*", "data/*", "models/*", "test_*moments.py", "paper/test_saddle.py"),
    *("test_accelerators.py", "test_manners.py", "test_closed_form.py", "test_files.py"),
    *("test_joint.py", "test_scale.py"),
)


def pytest_configure():
    # The workers share compiled code, and so do the processes and notebooks that they start.
    cache = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".pytest_cache" / "jax"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    jax.config.update("jax_numpy_rank_promotion", "raise")
    # Each worker has a core, on which BLAS's idle threads would only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")


@pytest.fixture(autouse=True)
def brief_compiling(request):
    """Optimising doubles the time to compile, which a quick test on few rows never repays."""
    small = any(map(request.path.match, FEW_ROWS)) or "x64" in request.fixturenames
    quick = not any(map(request.node.get_closest_marker, ("slow", "release")))
    jax.config.update("jax_disable_most_optimizations", small and quick)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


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
    return labels(draw)


@pytest.fixture(scope="session")
def fitted(key, data):
    return ju.cross_fit(key, data)


@pytest.fixture(scope="session")
def residual(key, data):
    return ju.residualize(key, data)


@pytest.fixture(scope="session")
def model(key, fitted):
    return ju.fit(key, fitted)


@pytest.fixture(scope="session")
def regions(key):
    """A draw of many populations, and its cross-fitted data."""
    draw = small_study().draw(0)
    return draw, ju.cross_fit(key, labels(draw))


@pytest.fixture(scope="session")
def arms(key):
    """The same for two arms, named "card" and "call", beside "none"."""
    draw = study("arms", populations=30, rows=(16_000, 4500)).draw(0)
    x, t, k = draw.treatments
    names = [("none", "card", "call")[int(i)] for i in t @ [1, 2]]
    data = ju.separate_labels(draw.outcomes, (x, names, k), untreated="None")
    draw = draw._replace(uplift_test=draw.uplift_test[:, ::-1], average=draw.average[::-1])
    return draw, ju.cross_fit(key, data)


@pytest.fixture(scope="session")
def holdout(key):
    return ju.cross_fit(key, labels(SCENARIOS["linear"].draw(1)))
