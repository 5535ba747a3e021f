"""The library under JAX's transformations, meshes and exports, and what it compiles."""

import dataclasses
import gc
import pickle
import sys
import types
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxuplift as ju
from benchmarks.speed.timing import compilations
from jaxuplift.numerics import blocks, compiling, passes
from jaxuplift.scenarios import SCENARIOS
from tests.helpers import finish, labels, relative, rmse, start_python, tables


@pytest.mark.slow
def test_grad_through_a_basis_that_closes_over_its_parameter(x64):
    data = ju.separate_labels(*tables())

    def slope(scale):
        return ju.fit_minimax(data, lambda x: jnp.tanh(scale * x + 1)).alpha[2]

    up, down = jax.jit(jax.vmap(slope))(np.array([1 + 1e-6, 1 - 1e-6]))
    assert relative(jax.grad(slope)(1.0), (up - down) / 2e-6) < 1e-5


def test_predict_exports_for_any_number_of_rows(draw, model):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 5"), jnp.float32)
    exported = jax.export.export(jax.jit(partial(ju.predict, model)))(rows)
    x = draw.x_test[:7].astype(np.float32)
    assert relative(exported.call(x), ju.predict(model, x)) < 1e-5


@pytest.mark.parametrize("optimizer", [optax.polyak_sgd(0.1, f_min=-9.0), optax.lbfgs()])
def test_an_optimiser_may_need_the_value(optimizer):
    updates = ju.saddle_updates(lambda f, g: f**2 + f * g - g**2, optimizer, optax.sgd(0.1))
    state, _ = jax.jit(updates.step)(updates.init(jnp.ones(()), jnp.zeros(())))
    assert abs(state.f) < 1


@pytest.mark.parametrize(
    "call",
    [
        lambda key, data, model: ju.split(key, data),
        lambda key, data, model: ju.average_uplift(key, data),
        lambda key, data, model: ju.diagnose(key, data),
        lambda key, data, model: ju.evaluate(key, model, data),
        lambda key, data, model: ju.compare(key, model, model, data),
        lambda key, data, model: ju.linear_projection(key, data),
        lambda key, data, model: ju.sensitivity(key, data),
        lambda key, data, model: ju.fit_rates(key, data),
        lambda key, data, model: ju.fit_saddle(key, data),
        lambda key, data, model: ju.effective_sizes(data),
        lambda key, data, model: ju.sharded_moments(data, ju.LinearBasis()),
        lambda key, data, model: ju.choose_policy(model, data.outcomes.x),
        lambda key, data, model: ju.plot_feature(model, data.outcomes.x, 0),
        lambda key, data, model: ju.split_trial(key, *data.treatments[:3], (0.8, 0.2)),
        lambda key, data, model: ju.save("never.npz", model),
    ],
)
def test_a_function_of_the_host_says_so_under_a_transformation(key, data, model, call):
    with pytest.raises(ValueError, match="outside"):
        jax.jit(call)(key, data, model)


@pytest.mark.slow
def test_new_lengths_of_table_and_batch_compile_nothing(key, draw):
    # Not the session's model: JAX's caches are bounded, so its programs may be gone by now.
    model = ju.fit(key, labels(draw))
    for size in (1, 200):
        ju.predict_interval(model, draw.x_test[:size])
    with compilations() as seen:
        for scale in (0.15, 0.7):
            ju.fit(key, labels(SCENARIOS["smooth"].draw(1, scale)))
        for size in range(0, 4000, 171):
            ju.predict_interval(model, draw.x_test[:size])
    assert seen == []


SHARDED = """
import jax, numpy as np, jaxuplift as ju
from tests.helpers import relative, tables
key, data = jax.random.key(0), ju.separate_labels(*tables())
basis, mesh = ju.gaussian_basis(key, data, 10), jax.make_mesh((2,), ("rows",))
spread = jax.device_put(data, jax.NamedSharding(mesh, jax.P("rows")))
wanted = ju.moments(data, basis)
model = ju.fit_minimax(wanted)

def summed(part):
    found = ju.moments(part, basis)
    return jax.lax.psum(found.sums["treatments"].cross, "rows")

def check():
    for wrap in (lambda function: function, jax.jit):
        assert relative(wrap(ju.moments)(spread, basis).A, wanted.A) < 1e-5
        assert relative(wrap(ju.fit_minimax)(spread, basis).alpha, model.alpha) < 1e-2
        found = wrap(ju.predict)(model, spread.outcomes.x)
        assert relative(found, np.asarray(ju.predict(model, data.outcomes.x))) < 1e-4
    mapped = jax.shard_map(summed, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P())
    assert relative(jax.jit(mapped)(spread), np.asarray(wanted.sums["treatments"].cross)) < 1e-5
    assert ju.average_uplift(key, spread) == average

average = ju.average_uplift(key, data)
check()
with jax.set_mesh(mesh):
    check()
print("sharded")
"""


@pytest.mark.release
def test_rows_may_be_sharded_and_moments_taken_inside_a_shard_map():
    assert "sharded" in finish(start_python(SHARDED, JAX_NUM_CPU_DEVICES="2"))


def test_a_progress_bar_shows_only_where_somebody_watches(monkeypatch):
    from jaxuplift.data.printing import progress_bar

    monkeypatch.delitem(sys.modules, "IPython", raising=False)
    assert progress_bar(True, "fit").disable
    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    with progress_bar(True, "fit") as bar:
        assert not bar.disable


@pytest.mark.slow
def test_a_traced_fit_is_the_plain_one(key):
    """Small populations, a column that describes them, and clusters: every fork is taken."""
    rng = np.random.default_rng(0)
    size, rate = rng.lognormal(size=30), rng.random(30)

    def table(rows):
        k, x = rng.integers(30, size=rows), rng.normal(size=rows)
        t = rng.binomial(1, rate[k])
        y = x + size[k] + np.sin(k) / 4 + t * (2 + (x > 0)) + rng.normal(size=rows) / 2
        return np.column_stack([x, size[k]]), y, t, k, rng.integers(40, size=rows)

    (x, y, _, k, stores), (x_t, _, t, k_t, stores_t) = table(900), table(600)
    data = ju.separate_labels((x, y, k), (x_t, t, k_t), clusters=[stores, stores_t])
    plain, traced = ju.fit(key, data), jax.jit(ju.fit)(key, data)
    assert relative(ju.predict_interval(traced, x), np.array(ju.predict_interval(plain, x))) < 0.01
    np.testing.assert_allclose(traced.report.gap_z, plain.report.gap_z, rtol=0.01)


@pytest.mark.release
def test_a_long_fit_brings_little_back_from_the_device(key, monkeypatch):
    data, program, returned = labels(SCENARIOS["linear"].draw(0, 20)), compiling._program, []

    def counted(*signature):
        def call(*args, **kwargs):
            returned.extend(jax.tree.leaves(result := program(*signature)(*args, **kwargs)))
            return result

        return call

    monkeypatch.setattr(compiling, "_program", counted)
    ju.fit(key, data)
    given = sum(array.nbytes for array in jax.tree.leaves(data))
    assert given < sum(array.nbytes for array in returned) < 6 * given


@pytest.mark.parametrize("function", [ju.fit, ju.cross_fit, ju.residualize, ju.fit_gap])
def test_a_gradient_through_a_search_is_refused_at_once(key, data, function):
    def total(scale):
        scaled = data.map(lambda _, table: table._replace(weight=scale * table.weight))
        return jax.tree.leaves(function(key, scaled))[0].sum()

    for gradient in (jax.grad(total), jax.jit(jax.grad(total))):
        with pytest.raises(ValueError, match=rf"^{function.__name__} has no gradient.*fit_minimax"):
            gradient(1.0)


@pytest.mark.release
def test_the_closed_form_on_a_learned_basis_has_a_gradient(key, draw, model, residual, arms):
    with pytest.raises(ValueError, match="fit has no gradient"):
        jax.grad(jax.jit(lambda data: ju.fit(key, data).alpha[0]), allow_int=True)(residual)

    @jax.jit
    def average(weight):
        outcomes = residual.outcomes._replace(weight=weight)
        refitted = ju.fit_minimax(dataclasses.replace(residual, outcomes=outcomes), model.basis)
        return ju.predict(refitted, draw.x_test).mean()

    ones = residual.outcomes.weight
    influence = jax.grad(average)(ones)
    step = 0.05 * jnp.sign(influence)
    assert relative(influence @ step, (average(1 + step) - average(1 - step)) / 2) < 0.02
    assert rmse(ju.fit_minimax(residual, model.basis), draw) < 0.3
    several = ju.fit_minimax(ju.residualize(key, arms[1]), ju.fit(key, arms[1]).basis)
    assert rmse(several, arms[0]) < 0.8 * arms[0].uplift_test.std()


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", [jax.disable_jit, partial(jax.numpy_dtype_promotion, "strict")], ids=["jit", "dtype"]
)
def test_the_callers_settings_change_no_result(key, draw, data, model, setting):
    def results():
        linear = ju.fit_minimax(data, ju.LinearBasis())
        policy = ju.choose_policy(model, draw.x_test, top_share=0.5)
        traced = jax.jit(ju.predict)(linear, draw.x_test)
        average = ju.average_uplift(key, data).value
        return ju.moments(data, linear.basis).A, traced, policy.hurdle, average

    wanted = results()
    with setting():
        found = results()
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), found, wanted)


def test_a_public_function_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(ju.fit)) is ju.fit


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_rows_on_the_device_are_not_sent_to_it_again(monkeypatch, draw, model, platform):
    x, wanted = jnp.asarray(draw.x_test, float), ju.predict_interval(model, draw.x_test)
    monkeypatch.setattr(blocks, "platform", lambda: platform)
    if platform == "gpu":
        monkeypatch.setattr(passes, "_padded_chunk", None)
    with jax.transfer_guard_host_to_device("disallow"):
        found = ju.predict_interval(model, x)
    assert relative(found, np.array(wanted)) < 1e-5


@pytest.mark.slow
def test_a_static_argument_counts_towards_the_bound_on_programs():
    program = compiling.compiled("factor")(lambda x, factor: factor * x)

    def programs_after(factors):
        for factor in factors:
            program(np.ones(1), factor)
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    assert programs_after(range(compiling.MOST_PROGRAMS)) >= programs_after(range(-20, 0))


NEW_PROCESS = """
import multiprocessing, threading, jax, numpy as np
jax.jit(lambda: __import__("jaxuplift") and None)()
import jaxuplift as ju
from jaxuplift.numerics.tracing import is_eager
from tests.helpers import tables
assert is_eager()

second = jax.devices()[1]
data = jax.device_put(ju.separate_labels(*tables()), second)
model = ju.fit_minimax(ju.stream_moments([data], ju.LinearBasis()))
multiprocessing.set_start_method("spawn")
assert all(thread.name.startswith(("Main", "jaxuplift")) for thread in threading.enumerate())
model = ju.fit_minimax(data, ju.LinearBasis())
assert model.alpha.devices() == ju.predict(model, data.outcomes.x).devices() == {second}

model, x = jax.device_get(model), np.ones((2**16, 3), np.float32)
for kind in jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto:
    mesh = jax.make_mesh((2,), ("rows",), (kind,))
    spread = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
    program = jax.jit(ju.predict).lower(model, spread).compile()
    assert "all-gather" not in program.as_text()
    assert np.allclose(program(model, spread), model.alpha.sum(), atol=1e-5)
    assert not program(model, spread).is_fully_replicated
print("polite")
"""


@pytest.mark.slow
def test_a_process_keeps_its_devices_its_shards_and_its_start_method():
    assert "polite" in finish(start_python(NEW_PROCESS, JAX_NUM_CPU_DEVICES="2"))
