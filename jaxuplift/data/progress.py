"""A progress bar that appears only once a run has become long, and never in a log."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(shown: bool, name: str, **options: Any) -> tqdm:
    # A notebook's output is no terminal, but somebody is watching it.
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(desc=name, disable=not (shown and watched), delay=5, leave=False, **options)
