"""A progress bar that appears only once a run has become long."""

from typing import Any

from tqdm import tqdm


def progress_bar(shown: bool, name: str, **options: Any) -> tqdm:
    return tqdm(desc=name, disable=not shown, delay=5, leave=False, **options)
