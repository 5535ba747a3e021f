import socket

import numpy as np
import pytest

import jaxuplift as ju
from benchmarks.speed.timing import compilations
from tests.helpers import finish, relative, start_python, tables

OUTCOMES, TREATMENTS = tables()


def assert_same(found, wanted):
    assert max(relative(getattr(found, name), getattr(wanted, name)) for name in "AbC") < 1e-9


def batches(encoding, sizes):
    for name, table in (("outcomes", OUTCOMES), ("treatments", TREATMENTS)):
        for rows in np.split(np.argsort(table[2]), np.cumsum(sizes)):
            yield ju.separate_labels(**{name: [part[rows] for part in table]}, encoding=encoding)


@pytest.mark.slow
def test_a_stream_can_be_saved_and_resumed(x64, key, tmp_path):
    data = ju.separate_labels(OUTCOMES, TREATMENTS)
    basis, stream = ju.gaussian_basis(key, data, 10), list(batches(data.encoding, [1, 199, 250]))
    ju.save(tmp_path / "part.npz", ju.stream_moments(stream[:5], basis))
    resumed = ju.stream_moments(stream[5:], basis, start=ju.load(tmp_path / "part.npz"))
    assert_same(resumed, ju.moments(data, basis))


def test_ragged_batches_compile_nothing(key):
    data = ju.separate_labels(OUTCOMES, TREATMENTS)
    basis = ju.gaussian_basis(key, data, 10)
    ju.stream_moments(batches(data.encoding, [400]), basis)
    with compilations() as seen:
        ju.stream_moments(batches(data.encoding, [433]), basis)
    assert seen == []


@pytest.mark.release
def test_two_parties_get_the_pooled_model(x64, key, draw, tmp_path):
    def sent(value):
        ju.save(tmp_path / "sent.npz", value)
        return ju.load(tmp_path / "sent.npz")

    mailer = ju.residualize(key, ju.separate_labels(treatments=draw.treatments))
    basis, gap = ju.fourier_basis(key, mailer, 30), sent(ju.fit_gap(key, mailer))
    shop = ju.residualize(key, ju.separate_labels(draw.outcomes, encoding=gap.encoding))
    pooled = ju.residualize(key, ju.separate_labels(*draw[:2]))
    merged = ju.merge(ju.moments(mailer, basis), sent(ju.moments(shop, sent(basis))))
    assert_same(merged, ju.moments(pooled, basis))
    summary = sent(ju.summarize(key, shop, sent(basis), gap=gap))
    found = ju.select(ju.merge(ju.summarize(key, mailer, basis), summary))
    wanted = ju.sweep(key, pooled, basis)
    assert relative(found.loss, wanted.loss) < 1e-9
    assert relative(*(ju.predict(result.model, draw.x_test) for result in (found, wanted))) < 1e-9
    with pytest.raises(ValueError, match="needs gap="):
        ju.summarize(key, shop, basis)


WORKER = """
import sys, jax
rank, count, address, path = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4]
if count > 1:
    jax.distributed.initialize(address, count, rank, coordinator_bind_address=address,
                               cluster_detection_method="deactivate")
import jaxuplift as ju
from tests.helpers import tables
both = tables(rows=(701, 500))
mine = slice(None) if count == 1 else [slice(0, 2), slice(2, None)][rank]
encoding = ju.separate_labels(*both).encoding
data = ju.separate_labels(*([part[mine] for part in table] for table in both), encoding=encoding)
ju.save(f"{path}/{rank}.npz", ju.sharded_moments(data, ju.GaussianBasis(both[0][0][:10], 2.0)))
print("devices", jax.device_count())
"""


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_sharded_moments_equal_the_plain_ones(x64, tmp_path, processes):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"JAX_ENABLE_X64": "1", "JAX_NUM_CPU_DEVICES": "3", "no_proxy": "127.0.0.1"}
    workers = [
        start_python(WORKER, i, processes, address, tmp_path, **settings) for i in range(processes)
    ]
    both = tables(rows=(701, 500))
    wanted = ju.moments(ju.separate_labels(*both), ju.GaussianBasis(both[0][0][:10], 2.0))
    for rank, output in enumerate([finish(worker) for worker in workers]):
        assert f"devices {3 * processes}" in output
        assert_same(ju.load(tmp_path / f"{rank}.npz"), wanted)
