"""Models, bases and moments as one .npz file with a JSON header, and no pickle."""

import dataclasses
import json
import math
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxuplift.core import bases, checks
from jaxuplift.core.encoding import Encoding
from jaxuplift.core.model import History, Model, Report, predict_rows
from jaxuplift.core.moments import Moments, Sums
from jaxuplift.edges.columns import Column
from jaxuplift.edges.frames import FrameEncoding
from jaxuplift.estimators.networks import Linear, Network, Perceptron
from jaxuplift.nuisances.kernel import Kernel
from jaxuplift.nuisances.regression import Features
from jaxuplift.nuisances.rules import Rules
from jaxuplift.nuisances.scaling import Scaler

VERSION = 1
MAX_BYTES = 2**31
_MAX_HEADER_BYTES = 2**24

# The tags and the field names are the file format. To change either, raise VERSION and migrate.
_TYPES: dict[str, Any] = {
    "model": Model,
    "report": Report,
    "history": History,
    "moments": Moments,
    "sums": Sums,
    "encoding": Encoding,
    "frame_encoding": FrameEncoding,
    "column": Column,
    "gaussian": bases.GaussianBasis,
    "fourier": bases.FourierBasis,
    "linear": bases.LinearBasis,
    "constant": bases.ConstantBasis,
    "concatenation": bases.Concatenation,
    "features": Features,
    "scaler": Scaler,
    "kernel": Kernel,
    "rules": Rules,
    "network": Network,
    "perceptron": Perceptron,
    "linear_network": Linear,
}
_TAGS = {kind: tag for tag, kind in _TYPES.items()}


def save(path: str | os.PathLike, value: Any) -> None:
    """Write a model, a basis or moments to exactly `path`. A failure leaves an old file whole.

    A model keeps its encoding, intervals and history, but not the optimisers' state.

    >>> ju.save("basis.npz", ju.gaussian_basis(key, data, 20))
    >>> ju.load("basis.npz").centers.shape
    (20, 5)
    """
    if not (isinstance(value, Model | Moments) or callable(value)):
        raise ValueError(f"save takes a model, a basis or moments, not {type(value).__name__}.")
    arrays: dict[str, Any] = {}
    kept = dataclasses.replace(value, state=None) if isinstance(value, Model) else value
    header = {"format": "jaxuplift", "version": VERSION, "value": _describe(kept, arrays)}
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    checks.refuse_past(_MAX_HEADER_BYTES - 256, arrays["header"].nbytes, "bytes of header")
    checks.refuse_past(MAX_BYTES, sum(a.nbytes + 256 for a in arrays.values()), "bytes")
    target = Path(path).resolve()
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _describe(value: Any, arrays: dict[str, Any]) -> Any:
    if type(value) in _TAGS:
        fields = value._asdict() if isinstance(value, tuple) else vars(value)  # type: ignore[attr-defined]
        return {"type": _TAGS[type(value)], "fields": _describe(fields, arrays)["dict"]}
    if isinstance(value, jax.Array | np.ndarray | np.number):
        arrays[name := f"a{len(arrays)}"] = np.asarray(value)
        return {"array": name}
    if type(value) is dict:
        return {"dict": {key: _describe(part, arrays) for key, part in value.items()}}
    if type(value) is tuple:
        return [_describe(part, arrays) for part in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(
        f"This holds your own function or class ({type(value).__name__}), which a file cannot. "
        "Save its arrays with numpy.savez, such as model.alpha, or model.basis.params for a "
        "network, and rebuild it in code."
    )


def load(path: str | os.PathLike) -> Any:
    """Read what `save` wrote, at JAX's current precision. No code in the file is ever run."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                checks.refuse_past(MAX_BYTES, sum(m.file_size for m in archive.filelist), "bytes")
                value = _rebuild(_header(archive)["value"], archive, set())
            _check_whole(value)
        except Exception as error:  # damage can surface as almost anything
            reason = error if isinstance(error, ValueError) else f"it is damaged ({error!r:.200})"
            raise ValueError(
                f"Cannot load {os.fspath(path)} as a jaxuplift file: {reason}"
            ) from error
    return value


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
        raise ValueError(
            f"its format version is {header['version']}, which is newer than {VERSION}. "
            "Upgrade jaxuplift."
        )
    return header


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        size = archive.getinfo(f"{name}.npy").file_size - member.tell()
        if dtype.kind not in "biuf" or math.prod(shape) * dtype.itemsize != size:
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
        array = _array(archive, node["array"])
        return checks.on_device(array, float if array.dtype.kind == "f" else array.dtype)
    parts = node["dict"] if "dict" in node else node["fields"]
    parts = {key: _rebuild(part, archive, seen) for key, part in parts.items()}
    return parts if "dict" in node else _TYPES[node["type"]](**parts)


def _check_whole(value: Any) -> None:
    """The parts must fit together now, and not fail at the first prediction."""
    if isinstance(value, Model) and np.ndim(value.alpha) == 1:
        jax.eval_shape(predict_rows, value, np.zeros((2, len(value.encoding.names))))
    elif not (isinstance(value, Model | Moments) or callable(value)):
        raise ValueError("it holds no model, basis or moments.")
