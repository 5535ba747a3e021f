"""Every example runs, and every public name is documented."""

import doctest
import importlib
import inspect
import json
import pkgutil
import re

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxuplift as ju
from docs.tools import reference
from jaxuplift.scenarios import SCENARIOS
from tests.helpers import ROOT, finish, start_python
from tests.manual import (
    EXAMPLE,
    NOTEBOOKS,
    PAGES,
    differences,
    executed,
    printed_by,
    printed_in,
    text,
)


def test_the_reference_is_that_of_the_docstrings():
    page = text(ROOT / "docs" / "api.md")
    assert page == reference.page(), "Run python -m tests.manual docs/api.md."
    assert sorted(re.findall(r"^### (\w+)", page, re.MULTILINE)) == sorted(ju.__all__)


def test_every_function_has_an_example_and_explains_every_argument():
    for name, function in inspect.getmembers(ju, inspect.isfunction):
        if name in ju.__all__:
            explained = ", ".join(re.findall(r"^    ([\w, ]+):", inspect.getdoc(function), re.M))
            assert {*inspect.signature(function).parameters} <= {*explained.split(", ")}, name
            assert ">>>" in function.__doc__, name


def test_the_manual_stays_short():
    apart = "CHANGELOG.md", "api.md", "method.md"
    words = sum(len(text(page).split()) for page in PAGES if page.name not in apart)
    cells = [cell for path in NOTEBOOKS for cell in json.loads(text(path))["cells"]]
    assert words + sum(len("".join(cell["source"]).split()) for cell in cells) <= 12_000


def test_the_citation_and_the_changelog_have_the_version():
    assert f"\n## {ju.__version__}\n" in text(ROOT / "CHANGELOG.md")
    assert f"\nversion: {ju.__version__}\n" in text(ROOT / "CITATION.cff")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", text(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_outputs_differ_by_any_word_and_by_more_than_rounding():
    shown = "G01 on 2026-04-27: +6.3% (1,075,713) in 21 regions"
    assert not differences(shown, "G01 on  2026-04-27: +6.4% (1,080,000) in 21 regions")
    for old, new in (
        ("G01", "G02"),
        ("-27", "-28"),
        ("+6.3", "-6.3"),
        ("1,075", "1,175"),
        ("21", "22"),
    ):
        assert differences(shown, shown.replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in text(p)], ids=lambda p: p.name)
def test_the_code_of_a_page_runs_and_prints_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples, names = [*EXAMPLE.finditer(text(page))], {}
    code = "\n".join(example["code"] for example in examples)
    for extra in re.findall(r"^(?:import|from) (dask|lightgbm|pyspark)\b", code, re.MULTILINE):
        pytest.importorskip(extra)
    assert text(page).count("```text") == sum(example["shown"] is not None for example in examples)
    if "pyspark" in code:  # whose Java process keeps its folder and settings until Python exits
        assert "```text" not in text(page)
        assert "avg(treat)" in finish(start_python(code))
        return
    for example in examples:
        printed = printed_by(example["code"], names)
        assert example["shown"] is None or not differences(example["shown"], printed)
    plt.close("all")
    assert names["ju"] is ju


@pytest.mark.slow
def test_docstring_examples_run(key, draw, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jax": jax, "jnp": jax.numpy, "np": np, "ju": ju, "SCENARIOS": SCENARIOS}
    names |= {"key": key, "draw": draw, "data": data}
    monkeypatch.setitem(plt.rcParams, "figure.max_open_warning", 0)  # no example closes its own
    modules = [m.name for m in pkgutil.walk_packages(ju.__path__, "jaxuplift.")] + ["jaxuplift"]
    results = [doctest.testmod(importlib.import_module(name), globs=names) for name in modules]
    plt.close("all")
    assert sum(result.attempted for result in results) > 50
    assert sum(result.failed for result in results) == 0


@pytest.mark.release
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_a_tutorial_runs_and_gives_the_output_that_it_shows(path, tmp_path, monkeypatch):
    nbformat = pytest.importorskip("nbformat")
    pytest.importorskip("nbclient")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    shown = printed_in(nbformat.read(path, as_version=4))
    assert "picture" in "".join(shown)
    for cell in zip(shown, printed_in(executed(path, tmp_path)), strict=True):
        assert not differences(*cell)
