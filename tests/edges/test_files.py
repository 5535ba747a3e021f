import io
import json
import os
import zipfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from jaxuplift.edges import files
from tests.helpers import finish, labels, relative, start_python

RELEASED = Path(__file__).parent / "format_1"


def test_a_model_predicts_the_same_bits_in_a_new_process(tmp_path, draw, model):
    ju.save(tmp_path / "model", model)
    np.save(tmp_path / "x.npy", draw.x_test)
    code = """
import sys, numpy as np, jaxuplift as ju
model, x = ju.load(sys.argv[1] + "/model"), np.load(sys.argv[1] + "/x.npy")
np.save(sys.argv[1] + "/found.npy", [ju.predict(model, x), *ju.predict_interval(model, x)])
print(model)
"""
    assert str(model) in finish(start_python(code, tmp_path, JAX_PLATFORMS=jax.default_backend()))
    wanted = [ju.predict(model, draw.x_test), *ju.predict_interval(model, draw.x_test)]
    np.testing.assert_array_equal(np.load(tmp_path / "found.npy"), wanted)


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
    finish_fit = {"moments": ju.fit_minimax, "summary": lambda summary: ju.select(summary).model}
    model = finish_fit.get(name, lambda model: model)(loaded)
    assert relative(ju.predict(model, x), np.array(wanted[name])) < 1e-3
    if name == "fit":
        assert relative(ju.predict_interval(model, x), np.array(wanted["interval"])) < 1e-3


def test_the_kept_files_hold_every_tag():
    headers = "".join(np.load(p)["header"].tobytes().decode() for p in RELEASED.glob("*.npz"))
    assert [tag for tag in files._TYPES if f'"type": "{tag}"' not in headers] == []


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


NEWER = np.frombuffer(b'{"format": "jaxuplift", "version": 2}', np.uint8)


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
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="past the limit"):
        ju.load(RELEASED / "fit.npz")
