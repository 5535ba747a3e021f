import importlib
import io
import json
import os
import pkgutil
import zipfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from jaxuplift import learner
from jaxuplift.data.inputs import inputs
from jaxuplift.data.tables import Table
from jaxuplift.files import archive, tags
from jaxuplift.numerics.groups import group_products
from jaxuplift.stages import rates as rate_fits
from jaxuplift.stages.rates.saved import panel_rates_at, profile_at
from tests.helpers import ROOT, finish, labels, rates_at, relative, start_python

RELEASED = Path(__file__).parent / "format_1"
SECOND, THIRD, FOURTH = (Path(__file__).parent / f"format_{version}" for version in (2, 3, 4))
SAMPLES = sorted(Path(__file__).parent.glob("format_*/*.npz"))


@pytest.mark.slow
def test_a_model_predicts_the_same_bits_in_a_new_process(tmp_path, draw, model):
    ju.save(tmp_path / "model", model)
    np.save(tmp_path / "x.npy", draw.x_test)
    code = """
import sys, numpy as np, jaxuplift as ju
model, x = ju.load(sys.argv[1] + "/model"), np.load(sys.argv[1] + "/x.npy")
np.save(sys.argv[1] + "/found.npy", [ju.predict(model, x), *ju.predict_interval(model, x)])
print(model)
"""
    platforms = os.environ.get("JAX_PLATFORMS", "")  # so that it has the same device as this one
    assert str(model) in finish(start_python(code, tmp_path, JAX_PLATFORMS=platforms))
    wanted = [ju.predict(model, draw.x_test), *ju.predict_interval(model, draw.x_test)]
    np.testing.assert_array_equal(np.load(tmp_path / "found.npy"), wanted)


@pytest.mark.slow
def test_a_float64_file_opens_in_float32(tmp_path, key, draw):
    with jax.enable_x64():
        data = labels(draw)
        model = ju.fit_minimax(data, ju.gaussian_basis(key, data, 10))
        ju.save(tmp_path / "m.npz", model)
        wanted = np.asarray(ju.predict(model, draw.x_test))
    found = ju.predict(ju.load(tmp_path / "m.npz"), draw.x_test)
    assert found.dtype == np.float32
    assert relative(found, wanted) < 1e-4


@pytest.mark.parametrize(
    "name", ["fit", "minimax", "network", "linear_network", "moments", "summary"]
)
def test_files_of_format_1_still_open(name):
    wanted = json.loads((RELEASED / "expected.json").read_text())
    loaded = ju.load(RELEASED / f"{name}.npz")
    x = wanted["encoded"] if name == "moments" else pd.DataFrame(wanted["x"])
    finish_fit = {
        "moments": lambda moments: ju.fit_minimax(moments, adjust=False),
        "summary": lambda summary: ju.select(summary, np.logspace(-6, 0, 13), adjust=False).model,
    }
    model = finish_fit.get(name, lambda model: model)(loaded)
    assert relative(ju.predict(model, x), np.array(wanted[name])) < 1e-3
    if name == "fit":
        assert relative(ju.predict_interval(model, x), np.array(wanted["interval"])) < 1e-3


def double_constants(monkeypatch, *packages):
    changed = set()
    for package in packages:
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            for name, value in vars(module := importlib.import_module(found.name)).items():
                if name.isupper() and isinstance(value, int | float | np.ndarray):
                    monkeypatch.setattr(module, name, 2 * value)
                    changed.add(name)
    return changed


def test_no_constant_of_the_learner_reaches_a_saved_model(monkeypatch):
    assert {"BINS", "WARP", "_INTERCEPT"} <= double_constants(monkeypatch, learner)
    wanted, model = (
        json.loads((RELEASED / "expected.json").read_text()),
        ju.load(RELEASED / "fit.npz"),
    )
    found = jax.jit(lambda x: model.basis(x) @ model.alpha)(np.array(wanted["encoded"]))
    assert relative(found, np.array(wanted["fit"])) < 1e-3


def test_files_of_format_2_still_open():
    wanted = json.loads((SECOND / "expected.json").read_text())
    sales = pd.read_csv(SECOND / "sales.csv")
    policy, top, moments = (ju.load(SECOND / f"{n}.npz") for n in ("policy", "top", "moments"))
    found = {
        "policy": policy.apply(sales[:20]),
        "interval": ju.predict_interval(policy.model, sales[:20]),
        "top": top.apply(sales[:20]),
        "moments": ju.predict(ju.fit_minimax(moments, adjust=False), sales[:20]),
    }
    for name, values in found.items():
        assert relative(values, np.array(wanted[name])) < 1e-3, name


@pytest.mark.parametrize("name", ["arms", "doses"])
def test_rates_of_format_2_keep_their_meaning_whatever_the_constants_of_the_fit(monkeypatch, name):
    wanted = json.loads((SECOND / "rates.json").read_text())[name]
    rates = jax.device_get(ju.load(SECOND / f"{name}.npz"))
    data = ju.from_frames(pd.read_csv(SECOND / "visits.csv"), rates, "y", population="site")
    assert {"_STEP_SHARPNESS", "WARP"} <= double_constants(monkeypatch, learner, rate_fits)
    rows, errors = rates_at(rates, inputs(data, "outcomes"), data.encoding), rates.errors
    exposure = group_products(rows.rates.apart() / 1200, rows.design, rows.group, len(errors.step))
    for part in ("own", "centre", "variance"):
        assert relative(getattr(rows.rates, part)[:8], np.array(wanted[part])) < 1e-3, part
    assert relative(errors.group_variances(exposure)[:8], np.array(wanted["error"])) < 1e-3
    # The shared step is now part of each population's own. Its centre is the same for all at one x.
    x, site = np.zeros((2, len(rates.encoding.names))), np.arange(2)
    cell = np.flatnonzero(rates.model.segment == 0)[:2] if name == "doses" else None
    pair = rates_at(rates, Table(x, np.zeros(2), site, np.ones(2), cell=cell))
    old = saved_errors(SECOND / f"{name}.npz")
    own_steps = np.einsum(
        "rjf,rf->rj", old["step"][pair.group], pair.design[:, : old["step"].shape[2]]
    )
    both = own_steps + pair.rates.own @ old["calibration"].T
    np.testing.assert_allclose(np.diff(pair.step, axis=0), np.diff(both, axis=0), atol=1e-5)


def saved_errors(path):
    arrays = np.load(path)
    fields = json.loads(arrays["header"].tobytes())["value"]["fields"]["errors"]["fields"]
    return {name: arrays[node["array"]] for name, node in fields.items()}


@pytest.mark.parametrize(
    ("name", "table", "outcome", "population", "released"),
    [
        ("rates", "sales", "spend", "region", [(1.5864, 0.7549)]),
        ("cells", "sales", "spend", "region", [(1.5248, 0.7829)]),
        ("arms", "visits", "y", "site", [(4.2897, 1.4184), (2.6858, 0.9098)]),
        ("doses", "visits", "y", "site", [(0.7135, 0.1638)]),
    ],
)
def test_rates_of_format_2_give_the_releases_average(
    key, name, table, outcome, population, released
):
    tables = pd.read_csv(SECOND / f"{table}.csv"), ju.load(SECOND / f"{name}.npz")
    found = ju.average_uplift(key, ju.from_frames(*tables, outcome, population=population))
    found = found.values() if isinstance(found, dict) else [found]
    for estimate, (value, error) in zip(found, released, strict=True):
        assert estimate[:2] == pytest.approx((value, error), abs=0.05 * error)


def test_rates_of_format_3_keep_their_meaning(monkeypatch):
    double_constants(monkeypatch, learner, rate_fits)
    x, wave = np.array([[30.0], [44], [46], [60]]), np.array([0, 1, 1, 0])
    rows = Table(x, np.zeros(4), wave, np.ones(4), None)
    found = rates_at(jax.device_get(ju.load(THIRD / "rates.npz")), rows)
    found = found._asdict() | found.rates._asdict()
    for part, values in json.loads((THIRD / "expected.json").read_text()).items():
        assert relative(found[part], np.array(values)) < 1e-3, part


def test_rates_with_strata_keep_their_meaning(monkeypatch):
    double_constants(monkeypatch, learner, rate_fits)
    wanted = pd.read_csv(THIRD / "strata.csv")
    data = ju.from_frames(wanted, ju.load(THIRD / "strata.npz"), "lever", population="k")
    found = rates_at(jax.device_get(data.rates), inputs(data, "outcomes"), data.encoding)
    assert relative(found.rates.apart()[:, 0], wanted.lever.to_numpy()) < 1e-3
    assert relative(found.rates.variance[:, 0, 0], wanted.variance.to_numpy()) < 1e-3
    assert relative(found.step[:, 0], wanted.step.to_numpy()) < 1e-3
    assert relative(found.own_bias[:, 0, 0], wanted.own_bias.to_numpy()) < 1e-3


def test_files_of_format_4_keep_their_meaning(monkeypatch):
    double_constants(monkeypatch, learner, rate_fits)
    wanted = pd.read_csv(FOURTH / "rates.csv")
    data = ju.from_frames(wanted, ju.load(FOURTH / "rates.npz"), "own", population="k")
    found = rates_at(jax.device_get(data.rates), inputs(data, "outcomes"), data.encoding)
    assert relative(found.rates.own[:, 0], wanted.own.to_numpy()) < 1e-3
    assert relative(found.left, wanted.left.to_numpy()) < 1e-3
    assert relative(found.shares[:, 0], wanted.share.to_numpy()) < 1e-3
    jobs = pd.DataFrame({"job": ["archbishop", "clerk", "nurse"]})
    np.testing.assert_allclose(
        ju.predict(ju.load(FOURTH / "model.npz"), jobs), [0.7337, 0.9844, 2.048], rtol=1e-3
    )


def test_moments_of_format_4_keep_their_shifts_and_totals():
    moments, x = ju.load(FOURTH / "moments.npz"), np.array([[-1.0], [1.0]])
    np.testing.assert_allclose(
        ju.predict(ju.fit_minimax(moments, None, 0.0, 0.0), x), [1, 3], atol=0.05
    )


def test_rates_of_a_panel_keep_their_meaning(monkeypatch):
    double_constants(monkeypatch, learner, rate_fits)
    wanted = pd.read_csv(THIRD / "panel.csv")
    data = ju.from_frames(wanted, ju.load(THIRD / "panel.npz"), "rate", population="k")
    rows = inputs(data, "outcomes")
    model = jax.device_get(data.rates.model)
    profile = pd.DataFrame(profile_at(model, rows.x))
    centred = profile - profile.groupby(rows.population).transform("mean")
    found, _ = panel_rates_at(model, rows.unit, centred.to_numpy())
    assert relative(found[:, 0], wanted.rate.to_numpy()) < 1e-3
    assert np.array_equal(data.table_of("outcomes").tested, (wanted.k < 2) & (wanted.week > 2))


def test_released_rates_with_no_features_give_the_wald_ratio(key):
    rates, visits = ju.load(SECOND / "plain.npz"), pd.read_csv(SECOND / "visits.csv")
    found = ju.average_uplift(key, ju.from_frames(visits, rates, "y", population="wave"))
    # The tolerance is a tenth of the Wald ratio's standard error. Unmended, it is off by 1.
    wald = np.diff(visits.groupby("wave").y.mean()) / np.diff(rates.table()["rate"])
    assert found.value == pytest.approx(wald[0], abs=0.02)


def test_the_kept_files_hold_every_tag_and_the_manual_lists_it():
    headers = "".join(np.load(path)["header"].tobytes().decode() for path in SAMPLES)
    manual = (ROOT / "docs" / "files.md").read_text(encoding="utf-8")
    assert [t for t in tags.TAGS if f'"type": "{t}"' not in headers or f"`{t}`" not in manual] == []


def header_of(path):
    return json.loads(np.load(path)["header"].tobytes())


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_file_is_saved_again_whole_and_in_the_newest_format(tmp_path, path):
    wanted = ju.load(path)
    ju.save(tmp_path / "again.npz", wanted)
    header = header_of(tmp_path / "again.npz")
    assert (header["version"], header["value"]["type"]) == (4, header_of(path)["value"]["type"])
    jax.tree.map(np.testing.assert_array_equal, ju.load(tmp_path / "again.npz"), wanted)


def test_saving_keeps_the_permissions_and_names_the_real_path(tmp_path):
    (path := tmp_path / "basis.npz").touch(0o600)
    ju.save(path, ju.LinearBasis())
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError, match=r"nowhere.basis\.npz"):
        ju.save(tmp_path / "nowhere" / "basis.npz", ju.LinearBasis())


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    ju.save(path := tmp_path / "basis.npz", ju.LinearBasis())

    def full(_):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="disk full"):
        ju.save(path, ju.ConstantBasis())
    assert ju.load(path) == ju.LinearBasis()
    assert list(tmp_path.iterdir()) == [path]


def test_a_users_function_is_refused_with_advice(tmp_path, data):
    with pytest.raises(ValueError, match=r"own function.*numpy\.savez"):
        ju.save(tmp_path / "m.npz", ju.fit_minimax(data, ju.concatenate(ju.ConstantBasis(), abs)))
    assert not list(tmp_path.iterdir())


def rewritten(content, **changes):
    arrays = dict(np.load(io.BytesIO(content))) | changes
    np.savez(buffer := io.BytesIO(), **{k: v for k, v in arrays.items() if v is not None})
    return buffer.getvalue()


def lying(content):
    """An array whose header claims far more than the file holds."""
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(buffer := io.BytesIO(), "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"(8, 2), }      ", b"(8000000, 2), }"))
    return buffer.getvalue()


NEWER = np.frombuffer(b'{"format": "jaxuplift", "version": 99}', np.uint8)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-40], "damaged"),
        (lambda content: content[:220] + b"\xff\x00" + content[222:], "damaged"),
        (lambda content: b"age,spend\n", "damaged|not a zip"),
        (lambda content: rewritten(content, header=None), "another program"),
        (lambda content: rewritten(content, header=NEWER), "newer.*Upgrade"),
        (lambda content: rewritten(content, a0=None), "damaged"),
        (lambda content: rewritten(content, a0=np.zeros((3, 2))), "damaged"),
        (lambda content: rewritten(content, a0=np.array([print], object)), "damaged"),
        (lying, "damaged"),
    ],
)
def test_a_bad_file_gets_a_clear_error(tmp_path, spoil, message):
    rng = np.random.default_rng(0)
    x, k = rng.normal(size=(100, 2)), np.arange(100) % 2
    data = ju.separate_labels((x, x[:, 0], k), (x, k, k))
    ju.save(path := tmp_path / "m.npz", ju.fit_minimax(data, ju.GaussianBasis(x[:8], 2.0)))
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        ju.load(path)


def test_an_oversized_file_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="past the limit"):
        ju.load(RELEASED / "fit.npz")


@pytest.mark.parametrize("share", [0.0, 1.0])
def test_a_header_is_valid_json_even_with_an_infinite_hurdle(tmp_path, draw, data, share):
    policy = ju.choose_policy(ju.fit_minimax(data, ju.LinearBasis()), draw.x_test, top_share=share)
    ju.save(tmp_path / "policy.npz", policy)
    json.loads(np.load(tmp_path / "policy.npz")["header"].tobytes(), parse_constant=pytest.fail)
    assert ju.load(tmp_path / "policy.npz").hurdle == policy.hurdle


@pytest.mark.parametrize("dtype", [jax.numpy.bfloat16, jax.numpy.float8_e5m2, np.float16])
def test_short_floats_keep_their_values(tmp_path, dtype):
    centers = np.array([[0.5, -3.0]]).astype(dtype)
    ju.save(tmp_path / "basis.npz", ju.GaussianBasis(centers, 1.0))
    assert ju.load(tmp_path / "basis.npz").centers.tolist() == [[0.5, -3.0]]
    with pytest.raises(ValueError, match="only real numbers"):
        ju.save(tmp_path / "basis.npz", ju.GaussianBasis(np.array([[1j]]), 1.0))


@pytest.mark.slow
def test_a_trained_linear_model_predicts_the_same_once_loaded(tmp_path, key, draw, data):
    basis = ju.LinearBasis()
    model = ju.fit_saddle(key, data, basis, basis, steps=2000)
    ju.save(tmp_path / "model.npz", model)
    loaded = ju.load(tmp_path / "model.npz")
    np.testing.assert_array_equal(ju.predict(loaded, draw.x_test), ju.predict(model, draw.x_test))
