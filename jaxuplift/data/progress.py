"""A progress bar that appears only once a run has become long, and never in a log."""

import sys
import threading
from typing import Any

from tqdm import tqdm

from jaxuplift.numerics.tracing import is_transformed


class _Bar(tqdm):
    """tqdm's own would start a thread, and its lock would fix multiprocessing's start method."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


def progress_bar(shown: bool, name: str, **options: Any) -> tqdm:
    # A notebook's output is no terminal, but somebody is watching it.
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    watched = hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())
    shown = shown and watched and not is_transformed(())
    return _Bar(desc=name, disable=not shown, delay=5, leave=False, **options)
