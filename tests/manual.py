"""The manual's code and the output that it shows. `python -m tests.manual` writes that anew.

In a page, a `text` block that follows a `python` block is what that code prints.
"""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

from docs.tools import reference

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOKS = sorted((ROOT / "docs").rglob("*.ipynb"))

EXAMPLE = re.compile(r"```python\n(?P<code>.*?)```(?:\n\n```text\n(?P<shown>.*?)```)?", re.DOTALL)
NUMBER = re.compile(r"(?<![\w.-])[-+]?\d[\d,]*(?<!,)(?:\.\d+)?(?![\w-])")
# Another JAX or processor rounds differently, and a search among rules can then end elsewhere.
TOLERANCE = 0.03


def text(page):
    return page.read_text(encoding="utf-8")


def printed_by(code, names):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(code, names)
    return output.getvalue()


def differences(shown, found):
    """The words must be the same, and each number near, or within 2 in its last digit."""
    if NUMBER.sub("#", shown).split() != NUMBER.sub("#", found).split():
        return [(shown, found)]

    def is_near(first, second):
        a, b = (float(number.replace(",", "")) for number in (first, second))
        last_digit = 10.0 ** -len(first.partition(".")[2]) if "." in first else 0
        return abs(a - b) <= max(TOLERANCE * abs(a), 2.01 * last_digit)

    pairs = zip(NUMBER.findall(shown), NUMBER.findall(found), strict=True)
    return [pair for pair in pairs if not is_near(*pair)]


def refresh_page(page):
    names = {}

    def with_output(example):
        printed = printed_by(example["code"], names)
        if example["shown"] is None:
            return example[0]
        return f"```python\n{example['code']}```\n\n```text\n{printed}```"

    page.write_text(EXAMPLE.sub(with_output, text(page)), encoding="utf-8")
    plt.close("all")


def executed(path, folder):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    return nbclient.execute(notebook, cwd=str(folder), timeout=600, record_timing=False)


def printed_in(notebook):
    """What each cell prints, with a mark for each picture."""
    return [
        "".join(
            output.get("text", "picture\n" * ("image/png" in output.get("data", {})))
            for output in cell.get("outputs", [])
            if output.get("name") != "stderr"
        )
        for cell in notebook.cells
    ]


def refresh_notebook(path):
    import nbformat

    notebook = executed(path, Path.cwd())
    for cell in notebook.cells:
        if cell.cell_type == "code":  # a progress bar depends on the machine
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    (ROOT / "docs" / "api.md").write_text(reference.page(), encoding="utf-8")
    chosen = [Path(name).resolve() for name in sys.argv[1:]]
    for path in chosen or [page for page in PAGES if "```text" in text(page)] + NOTEBOOKS:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            (refresh_notebook if path.suffix == ".ipynb" else refresh_page)(path)
