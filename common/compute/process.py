"""Changes to the process that last only as long as a `with` block."""

import contextlib
import gc
import logging
import os
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def attribute_set(owner: object, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def environment(**defaults: str) -> Iterator[None]:
    """Sets those variables that the user has not."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """A large import leaves next to no garbage, and spends a fifth of its time looking for it."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@contextlib.contextmanager
def quiet_ray() -> Iterator[dict[str, Any]]:
    """Turns off Ray's usage reports, and gives the arguments that keep it quiet."""
    with environment(RAY_USAGE_STATS_ENABLED="0", RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0"):
        yield {"include_dashboard": False, "log_to_driver": False, "logging_level": logging.ERROR}
