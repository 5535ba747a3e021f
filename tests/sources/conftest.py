import pytest

from jaxuplift.reading.unloaded import sampling


@pytest.fixture
def sample_rows(monkeypatch):
    """Set the size of the sample, so that a short table goes the way of a long one."""
    return lambda rows: monkeypatch.setattr(sampling, "SAMPLE_ROWS", rows)


@pytest.fixture(scope="session")
def client():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=2, **options) as cluster, cluster.get_client() as found:
        yield found


@pytest.fixture(scope="session")
def spark():
    sql = pytest.importorskip("pyspark.sql")
    settings = {
        "ui.enabled": "false",
        "driver.host": "127.0.0.1",
        "sql.session.timeZone": "Asia/Tokyo",
    }
    builder = sql.SparkSession.builder.master("local[2,3]")  # two cores, and three tries of a task
    session = builder.config(map={f"spark.{k}": v for k, v in settings.items()}).getOrCreate()
    yield session
    session.stop()
