"""Which columns of two frames are features, extra features and controls."""

import dataclasses
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import narwhals as nw

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding, require_columns
from jaxuplift.data.labels import name_key
from jaxuplift.reading.column_types import learn
from jaxuplift.reading.columns import Column, FrameEncoding
from jaxuplift.reading.series import read


class Roles(NamedTuple):
    features: list[str] | None  # None for every shared column
    extra: list[str]
    controls: list[str]
    reserved: set[Any]  # the labels, the weight and the cluster
    placing: Sequence[Any] = ()  # the strata and population columns: features only if listed

    def argument_of(self, name: str) -> str | None:
        """The argument that lists a column, unless it is a feature by default."""
        lists = {"controls=": self.controls, "extra_features=": self.extra}
        lists["features="] = self.features or []
        return next((argument for argument, names in lists.items() if name in names), None)


class Request(NamedTuple):
    """The columns that a call of `from_frames` names."""

    labels: dict[str, list[Any]]  # by table
    roles: Roles
    weight: Any
    cluster: Any
    tested: Any
    is_panel: bool


def listed(names: Any) -> list[Any]:
    """One name or several, as a list. A spreadsheet may name a column by a number."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        return [] if names is None else [names]
    return list(dict.fromkeys(names))


def require_single_names(**arguments: Any) -> None:
    """Refuse a list, and True or False, which Python would take for the column 1 or 0."""
    for argument, name in arguments.items():
        if isinstance(name, bool) or not isinstance(name, Hashable):
            raise ValueError(
                f"{argument}= takes the name of one column, or None, not {name!r:.80}."
            )


def _shared(frames: dict[str, nw.DataFrame], reserved: set[Any]) -> list[str]:
    """The default features. A name that only nearly matches would silently lose one."""

    def stray(frame: nw.DataFrame, name: Any) -> bool:
        """What a separator at the end of each line leaves."""
        return bool(
            re.fullmatch(r"(Unnamed: \d+)?", str(name)) and frame.get_column(name).is_null().all()
        )

    names = [
        [c for c in f.columns if c not in reserved and not stray(f, c)] for f in frames.values()
    ]
    first = names[0]
    last = set(names[-1])
    unmatched = {name_key(name): name for name in last.difference(first)}
    for name in first:
        if name not in last and name_key(name) in unmatched:
            raise ValueError(
                f"Column {name!r} of the outcomes is spelled {unmatched[name_key(name)]!r} in the "
                "treatments. Rename one, or if they are different things, pass features=."
            )
    return [name for name in first if name in last]


def _check(names: list[str], roles: Roles) -> None:
    leaking = [name for name in names + roles.controls if name in roles.reserved]
    if leaking:
        role = "control" if leaking[0] in roles.controls else "feature"
        raise ValueError(f"{checks.show(leaking)} cannot be both a {role} and a label or weight.")
    twice = [name for name in names if name in roles.controls]
    if twice:
        raise ValueError(f"{checks.show(twice)} cannot be both a feature and a control.")
    unnamed = [name for name in names + roles.controls if not isinstance(name, str)]
    if unnamed:
        raise ValueError(
            f"The names of features and controls must be text, unlike {checks.show(unnamed)}. "
            "In pandas, rename(columns=str) makes them so."
        )
    checks.refuse_past(checks.MAX_COLUMNS, len(names + roles.controls), "columns")


def learn_encoding(frames: dict[str, nw.DataFrame], roles: Roles, cells: bool) -> FrameEncoding:
    """The encoding of frames that come with none. With `cells`, the treatments are a report."""
    one_sided = roles.extra + roles.controls
    shared = roles.features
    if shared is None:
        shared = [
            name
            for name in _shared(frames, {*roles.reserved, *roles.placing})
            if name not in one_sided
        ]
        if not (shared or one_sided or cells or len({*roles.placing}) > 1):
            raise ValueError(
                "There are no features: the tables share no column besides the labels. "
                "For a plain average, pass features=[]."
            )
    names = listed(shared + roles.extra)
    _check(names, roles)
    for i, (table, frame) in enumerate(frames.items()):
        require_columns(shared + one_sided * (i == 0), frame.columns, table)

    def column(name: str) -> Column:
        contents_of = {t: read(f.get_column(name)) for t, f in frames.items() if name in f.columns}
        return learn(
            name, contents_of, roles.argument_of(name), cells and "treatments" in contents_of
        )

    columns = [*map(column, names)]
    controls = [*map(column, roles.controls)]
    theirs = frames["treatments"].columns if "treatments" in frames else shared + roles.controls
    return FrameEncoding((), ()).with_columns(
        columns, controls, [c for c in columns + controls if c.name in theirs]
    )


def extend_encoding(sent: Encoding, outcomes: nw.DataFrame, roles: Roles) -> FrameEncoding:
    """The encoding of fitted rates, with the columns that only the outcome table has."""
    if not isinstance(sent, FrameEncoding):
        fields = {field.name: getattr(sent, field.name) for field in dataclasses.fields(sent)}
        sent = FrameEncoding(**fields, columns=tuple(Column(name, "number") for name in sent.names))
    theirs = {column.name: column for column in sent.columns + sent.controls}
    remedy = " The rates depend on them: ask for rates whose features= or controls= omits them."
    require_columns(theirs, outcomes.columns, "outcomes", remedy)
    if roles.features is None:
        names = [column.name for column in sent.columns if column.name not in roles.controls]
    elif unknown := [name for name in roles.features if name not in theirs]:
        raise ValueError(f"The rates lack {checks.show(unknown)}. Name them in extra_features=.")
    else:
        names = roles.features
    names = listed(names + roles.extra)
    _check(names, roles)
    require_columns(names + roles.controls, outcomes.columns, "outcomes")

    def column(name: str) -> Column:
        if name in theirs:
            return theirs[name]
        return learn(name, {"outcomes": read(outcomes.get_column(name))}, roles.argument_of(name))

    # What the rates depend on has to be adjusted for, even if the uplift may not vary with it.
    controls = listed([name for name in theirs if name not in names] + roles.controls)
    return sent.with_columns([*map(column, names)], [*map(column, controls)], [*theirs.values()])


def check_roles(encoding: FrameEncoding, roles: Roles) -> None:
    """Names that are given beside an encoding must be its own."""
    features, controls = (
        {c.name for c in columns} for columns in (encoding.columns, encoding.controls)
    )
    extra = features - {column.name for column in encoding.shared(encoding.columns)}
    if roles.features is not None and {*roles.features, *roles.extra, *extra} != features:
        raise ValueError("features= differs from the encoding's columns. Leave it out.")
    if not (set(roles.extra) <= features and set(roles.controls) <= controls):
        raise ValueError(
            "extra_features= or controls= differs from the encoding's. Leave them out."
        )
