"""A function that an engine runs on its own threads or in other processes."""

import dataclasses
import pickle
from collections.abc import Callable
from typing import Any

from jaxuplift.numerics.settings import callers_settings, under
from jaxuplift.numerics.threads import single_thread


@dataclasses.dataclass(frozen=True)
class Task:
    """It runs on one thread, under the settings that JAX had when it was made."""

    function: Callable[..., Any]
    settings: dict[str, Any] = dataclasses.field(default_factory=callers_settings)

    def __call__(self, *arguments: Any) -> Any:
        with under(self.settings), single_thread():
            return self.function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        """JAX rounds an array to float32 as it unpickles it, so the settings must arrive first."""
        import cloudpickle

        # A device belongs to its process, but the name of its platform means the same in another.
        device = self.settings["default_device"]
        settings = self.settings | {"default_device": device if isinstance(device, str) else None}
        return _arrived, (cloudpickle.dumps(self.function), settings)


def _arrived(function: bytes, settings: dict[str, Any]) -> Task:
    with under(settings):
        return Task(pickle.loads(function), settings)
