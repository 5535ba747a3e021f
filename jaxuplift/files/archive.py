"""What the library has fitted, as one .npz file with a JSON header and no pickle."""

import contextlib
import dataclasses
import json
import math
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxuplift.answers.doses.curves import Response, check_curve
from jaxuplift.answers.targeting.policies import Policy
from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.estimate import by_treatment
from jaxuplift.data.rarity import MIN_GROUP, is_rare
from jaxuplift.files.migrations import migrated, migrated_rates
from jaxuplift.files.tags import TAGS, VERSION, tag_of
from jaxuplift.files.validation import check_learned, check_rates
from jaxuplift.minimax.model import Model, predict_rows
from jaxuplift.minimax.moments import Moments
from jaxuplift.numerics.tracing import host_only
from jaxuplift.stages.rates.result import Rates

MAX_BYTES = 2**31
_MAX_HEADER_BYTES = 2**24
_MEMBER_BYTES = 256  # at most, of a member's own header
_KINDS = "biuf"  # of NumPy's types: flags, integers and floats
_USER_DEFINED = 2  # NumPy's code for a type that another library has added
_SAVED = "a model, a basis, moments, rates, a policy or curves"


def _is_savable(value: Any) -> bool:
    return (
        isinstance(value, Model | Moments | Rates | Policy | Response)
        or callable(value)
        or _are_curves(value)
    )


def _are_curves(value: Any) -> bool:
    """Those of several treatments, which a file holds as a list."""
    parts = value.values() if isinstance(value, dict) else value if type(value) is tuple else ()
    return bool(parts) and all(isinstance(part, Response) for part in parts)


def save(path: str | os.PathLike, value: Any) -> None:
    """Write a model, a basis, moments, rates, a policy or curves to exactly `path`.

    A failure leaves an old file whole, and success keeps its permissions. A model keeps its
    encoding, intervals and history, but not the optimisers' state.

    So a loaded model cannot `resume`. One that holds your own function is refused: save its arrays
    yourself. Each file holds the column names, common levels, fill values and populations' labels,
    and also:

    - rates: each population's size and rates, in each stratum or band; coefficients and their
      covariances; each column's mean and spread, and which coarse bins hold under 3 rows;
    - models and rates: the means of groups of at least 20 rows along each column;
    - a model: its coefficients, and each column's range, widened to a coarse step;
    - a policy: its model, and the decision for each row that it was chosen on;
    - a basis: its centres, or for a Fourier basis each column's mean and standard deviation;
    - moments: each population's sums of the label, the features and their products;
    - a curve: its draws, and mean doses and outcomes in up to 12 bins.

    A level that under 20 rows have is pooled, and a column with one rare value counts as constant.
    Rates or moments that still hold a population of under 20 rows are refused.

    Args:
        path: that of the file.
        value: what to write.

    >>> ju.save("basis.npz", ju.gaussian_basis(key, data, 20))
    >>> ju.load("basis.npz").centers.shape
    (20, 5)
    """
    if not _is_savable(value):
        raise ValueError(f"save takes {_SAVED}, not {type(value).__name__}.")
    host_only("save", value)
    if isinstance(value, dict):
        value = tuple(value.values())
    arrays: dict[str, Any] = {}
    header = {"format": "jaxuplift", "version": VERSION, "value": _describe(value, arrays)}
    arrays["header"] = np.frombuffer(json.dumps(header, allow_nan=False).encode(), np.uint8)
    checks.refuse_past(
        _MAX_HEADER_BYTES - _MEMBER_BYTES, arrays["header"].nbytes, "bytes of header"
    )
    checks.refuse_past(MAX_BYTES, sum(a.nbytes + _MEMBER_BYTES for a in arrays.values()), "bytes")
    try:
        with _replacing(Path(path).resolve()) as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)
    except OSError as error:
        if error.filename is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[Any]:
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.is_file():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _describe(value: Any, arrays: dict[str, Any]) -> Any:
    tag = tag_of(value)
    if tag:
        return {"type": tag, "fields": _describe(TAGS[tag].write(_kept(value)), arrays)["dict"]}
    if isinstance(value, jax.Array | np.ndarray | np.number):
        arrays[name := f"a{len(arrays)}"] = _portable(np.asarray(value))
        return {"array": name}
    if type(value) is dict:
        return {"dict": {key: _describe(part, arrays) for key, part in value.items()}}
    if type(value) is tuple:
        return [_describe(part, arrays) for part in value]
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no such number
        return {"number": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(
        f"This holds your own function or class ({type(value).__name__}), which a file cannot. "
        "Save its arrays with numpy.savez, such as model.alpha, or model.basis.params for a "
        "network, and rebuild it in code."
    )


def _kept(value: Any) -> Any:
    """What a file gets of an object of the library."""
    if isinstance(value, Rates) and value.exposure:
        raise ValueError(value.exposure)
    if isinstance(value, Moments):
        _refuse_small_populations(value)
    if isinstance(value, Model):
        return dataclasses.replace(value, state=None)
    return value.anonymous() if isinstance(value, Encoding) else value


def _refuse_small_populations(moments: Moments) -> None:
    """Sums over a few rows give theirs away. Weights that are not whole tell no number of rows."""
    for table, sums in moments.sums.items():
        weight = np.asarray(sums.weight)
        rows = weight.sum(axis=-2).reshape(-1, moments.groups)[0] if weight.ndim > 1 else weight
        if not np.any(rows % 1) and (small := np.flatnonzero(is_rare(rows))).size:
            labels = checks.show(moments.encoding.populations[k] for k in small)
            raise ValueError(
                f"These moments cannot be saved, since they could expose a person: in the {table}, "
                f"the population(s) {labels} have under {MIN_GROUP} rows. Merge more rows first, "
                "or call residualize, whose moments have no sums by population."
            )


def _portable(array: np.ndarray) -> np.ndarray:
    """NumPy's format has no name for bfloat16 and its like, which float32 holds exactly."""
    if array.dtype.kind in _KINDS and array.dtype.isbuiltin != _USER_DEFINED:
        return array
    if not np.can_cast(array.dtype, np.float64):
        raise ValueError(f"A file holds only real numbers, and this has an array of {array.dtype}.")
    return array.astype(np.promote_types(array.dtype, np.float32))


def load(path: str | os.PathLike) -> Any:
    """Read what `save` wrote, at JAX's current precision. No code in the file is ever run.

    Args:
        path: that of the file.

    Returns:
        What was saved.

    >>> ju.save("model.npz", ju.fit_minimax(data, ju.LinearBasis()))
    >>> ju.load("model.npz").alpha.shape
    (5,)
    """
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                checks.refuse_past(MAX_BYTES, sum(m.file_size for m in archive.filelist), "bytes")
                header = _header(archive)
                value = _rebuild(migrated(header["value"], header["version"]), archive, set())
            return _checked(value)
        except Exception as error:  # damage can surface as almost anything
            reason = error if isinstance(error, ValueError) else f"it is damaged ({error!r:.200})"
            raise ValueError(
                f"Cannot load {os.fspath(path)} as a jaxuplift file: {reason}"
            ) from error


def _header(archive: zipfile.ZipFile) -> dict[str, Any]:
    header = None
    if "header.npy" in archive.namelist():
        checks.refuse_past(
            _MAX_HEADER_BYTES, archive.getinfo("header.npy").file_size, "bytes of header"
        )
        header = json.loads(_array(archive, "header").tobytes())
    if not isinstance(header, dict) or header.get("format") != "jaxuplift":
        raise ValueError("it has no jaxuplift header, so another program wrote it.")
    if header["version"] > VERSION:
        raise _newer(
            f"its format version is {header['version']}, and this one reads up to {VERSION}"
        )
    return header


def _newer(sign: str) -> ValueError:
    return ValueError(f"a newer release wrote it: {sign}. Upgrade jaxuplift.")


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        size = archive.getinfo(f"{name}.npy").file_size - member.tell()
        if dtype.kind not in _KINDS or math.prod(shape) * dtype.itemsize != size:
            raise ValueError(f"it is damaged: array {name} is not what its own header says.")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


def _rebuild(node: Any, archive: zipfile.ZipFile, seen: set[str]) -> Any:
    if isinstance(node, list):
        return tuple(_rebuild(part, archive, seen) for part in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        if node["array"] in seen:
            raise ValueError("it is damaged: an array is used twice.")
        seen.add(node["array"])
        return _array(archive, node["array"])
    if "number" in node:
        return float(node["number"])
    if "dict" in node:
        return {key: _rebuild(part, archive, seen) for key, part in node["dict"].items()}
    if node["type"] not in TAGS:
        raise _newer(f"it holds a {node['type']!r:.40}, which this one does not know")
    return TAGS[node["type"]].read(_rebuild({"dict": node["fields"]}, archive, seen))


def _checked(value: Any) -> Any:
    """On the device. The parts must fit together now, and not fail at the first prediction."""
    if not _is_savable(value):
        raise ValueError(f"it does not hold {_SAVED}.")
    if isinstance(value, Policy):
        return value._replace(model=_checked(value.model))
    if _are_curves(value):
        return by_treatment([curve.treatment for curve in value], [*map(_checked, value)])
    if isinstance(value, Response):
        check_curve(value)
    check_learned(value)
    if isinstance(value, Rates):
        value = migrated_rates(value)
        check_rates(value)
    value = checks.tree_on_device(value)
    if isinstance(value, Model) and np.ndim(value.alpha) == 1:
        jax.eval_shape(predict_rows, value, np.zeros((2, len(value.encoding.names))))
    return value
