"""A progress bar that appears only once a run has become long, and never in a log."""

import sys
from typing import Any

from tqdm import tqdm

from jaxuplift.arrays.tracing import is_transformed


def progress_bar(shown: bool, name: str, **options: Any) -> tqdm:
    # A notebook's output is no terminal, but somebody is watching it.
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    shown = shown and watched and not is_transformed(())
    return tqdm(desc=name, disable=not shown, delay=5, leave=False, **options)
