"""Write docs/api.md from the signatures and docstrings, as plain Markdown."""

import ast
import dataclasses
import enum
import inspect
import re
import textwrap

import jaxuplift as ju

SECTIONS = {
    "The calls that most users need": """from_frames cells design lift response allocate diagnose
        average_uplift fit predict evaluate choose_policy""",
    "Data": """separate_labels fit_rates split split_trial cross_fit residualize reweight
        effective_sizes with_nuisances save load""",
    "More answers": """plan predict_interval explain linear_projection sensitivity compare
        evaluate_policy scores""",
    "The paper's estimator": """fit_minimax sweep fit_saddle jackknife held_out_loss moments solve
        objective merge stream_moments sharded_moments fit_gap summarize select batch
        batch_objective saddle_updates""",
    "Bases": """gaussian_basis fourier_basis GaussianBasis FourierBasis LinearBasis ConstantBasis
        concatenate""",
    "Metrics for a jointly labelled trial": """policy_value uplift_curve qini_curve auuc auuc_gain
        rank_score qini""",
    "The paper's error bounds": """rademacher_bound rademacher_complexity linear_bound
        estimator_bound""",
    "Plots": " ".join(name for name in ju.__all__ if name.startswith("plot_")),
    "Modules": "reference scenarios",
}
# The other methods of a result serve the library itself.
METHODS = (
    *("A", "b", "C", "apply", "at", "difference", "features", "marginal", "p_value", "power_at"),
    *("reason", "sample", "table"),
)
INTRODUCTION = """# API reference

This page is written from the docstrings. Names that it does not list may change. A function that
draws random numbers takes a JAX key first. With several treatments, an answer is a dict by
treatment. `pandas.DataFrame(result.table())` makes a frame of a result. The plots need the extra
`plot`. The examples assume:

```pycon
>>> import jax, jax.numpy as jnp, numpy as np
>>> import jaxuplift as ju
>>> from jaxuplift.scenarios import SCENARIOS
>>> key, draw = jax.random.key(0), SCENARIOS["linear"].draw(0)
>>> data = ju.separate_labels(draw.outcomes, draw.treatments)
```
"""
_WIDTH = 90


def sections():
    listed = {title: names.split() for title, names in SECTIONS.items()}
    rest = [name for name in ju.__all__ if all(name not in names for names in listed.values())]
    assert all(inspect.isclass(getattr(ju, name)) for name in rest), "A function has no section."
    return listed | {"Results and errors": rest}


def signature(name, function):
    """With every default, and without the annotations."""
    given = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in given.parameters.values() if p.name != "self"]
    written = str(given.replace(parameters=bare, return_annotation=given.empty))
    return name + written.replace("'", '"')


def as_markdown(docstring):
    """From Google's style of docstring."""

    def paragraph(text):
        heading, _, body = text.partition(":\n")
        if heading in ("Args", "Attributes"):
            entries = re.split(r"\n(?=\S)", textwrap.dedent(body))
            return "\n".join(item(*entry.split(": ", 1)) for entry in entries)
        if heading == "Returns":
            return f"**Returns:** {' '.join(body.split())}"
        if text.startswith(">>>"):
            return f"```pycon\n{re.sub('  # doctest: .*', '', text)}\n```"
        return text

    return "\n\n".join(map(paragraph, docstring.strip().split("\n\n")))


def item(names, meaning):
    return f"- {', '.join(f'`{name}`' for name in names.split(', '))}: {' '.join(meaning.split())}"


def fields_of(kind):
    """Each field, with the comment that stands beside it in the source."""
    if issubclass(kind, enum.Enum):
        return [f"Its values are {', '.join(f'`{member.name}`' for member in kind)}."]
    if not (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")):
        return []
    source = inspect.getsource(kind)
    lines = source.splitlines()
    comments = {
        node.target.id: lines[node.end_lineno - 1].partition("  # ")[2]
        for node in ast.parse(source).body[0].body
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_")
    }
    bare = ", ".join(f"`{name}`" for name, comment in comments.items() if not comment)
    explained = "\n".join(item(name, comment) for name, comment in comments.items() if comment)
    return [bare and f"Fields: {bare}{', and:' if explained else '.'}", explained]


def methods_of(kind):
    for name in METHODS:
        member = vars(kind).get(name)
        if (inspect.isfunction(member) or isinstance(member, property)) and member.__doc__:
            shown = name if isinstance(member, property) else signature(name, member)
            yield f"**`.{shown}`** {as_markdown(inspect.getdoc(member))}"


def entry(name):
    value = getattr(ju, name)
    parts = [as_markdown(inspect.getdoc(value))]
    if inspect.isfunction(value):
        call = textwrap.fill(signature(f"ju.{name}", value), _WIDTH, subsequent_indent="    ")
        parts.insert(0, f"```py\n{call}\n```")
    elif inspect.isclass(value):
        if "Attributes:" not in value.__doc__:
            parts += fields_of(value)
        parts += methods_of(value)
    elif value is ju.reference:
        functions = ((member, getattr(value, member)) for member in value.__all__)
        summaries = [
            (signature(*one), inspect.getdoc(one[1]).split("\n\n")[0]) for one in functions
        ]
        parts.append("\n".join(f"- `{call}`: {' '.join(what.split())}" for call, what in summaries))
    return "\n\n".join(filter(None, [f"### {name}", *parts]))


def page():
    parts = [INTRODUCTION.strip()]
    for title, names in sections().items():
        # A result can have its function's name in another case, and so the same anchor.
        links = (f"[`{name}`](#{name})" for name in names if name.islower())
        parts += [f"## {title}", ", ".join(links), *map(entry, names)]
    return "\n\n".join(filter(None, parts)) + "\n"
