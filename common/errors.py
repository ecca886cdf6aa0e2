"""Faults that the user can fix. Entry points print them without a traceback."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

_LONGEST_LIST = 30


class InputError(ValueError):
    """A setting or a file is wrong. The message names the cause and the fix."""


class NotApplicable(InputError):
    """Valid settings that cannot be combined. A sweep records the reason and goes on."""


class WorkFailed(Exception):
    """Runs or their launcher failed. The message says where the details are."""


@contextlib.contextmanager
def exit_as_failure() -> Iterator[None]:
    """A plug-in that ends the process, perhaps with code 0, has failed like any other."""
    try:
        yield
    except SystemExit as stop:
        raise RuntimeError(f"A plug-in called sys.exit({stop.code!r}).") from stop


def unknown(what: str, given: object, known: Iterable[str], hint: str = "") -> InputError:
    """The error for a misspelt name, with the nearest valid one."""
    names = list(known)
    by_folded = {name.casefold(): name for name in names}
    nearest = difflib.get_close_matches(str(given).casefold(), by_folded, n=1)
    guess = f" Did you mean '{by_folded[nearest[0]]}'?" if nearest else ""
    return InputError(f"Unknown {what} '{given}'.{guess} Choices: {listing(names)}.{hint}")


def listing(items: Iterable[object]) -> str:
    """Comma-separated, and cut short where it would flood the screen."""
    words = [str(item) for item in items]
    rest = len(words) - _LONGEST_LIST
    return (", ".join(words[:_LONGEST_LIST]) or "none") + (f" and {rest} more" if rest > 0 else "")
