"""The errors that users are meant to read."""

import difflib
import logging
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

_NEAR_MATCH = 0.75  # difflib's ratio: one typo in four letters


class LungdetError(Exception):
    """A problem that the user can fix. The message names the file or key, the cause and the remedy."""


class WriteError(LungdetError):
    """A file could not be written. Unlike a bad scan, this always stops the run."""


class StoppedBySignalError(LungdetError):
    """Training was interrupted, and can be resumed."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=_NEAR_MATCH)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def require_choice(name: str, value: str, choices: Collection[str]) -> str:
    """Return `value`, or raise with the valid choices."""
    if value not in choices:
        raise LungdetError(
            f"{name} is {value!r}, but must be one of {', '.join(choices)}.{suggest(str(value), choices)}"
        )
    return value


def root_cause(error: BaseException) -> BaseException:
    """The first LungdetError behind `error`, or else the innermost error. MONAI wraps both in errors of its own."""
    while not isinstance(error, LungdetError) and error.__cause__ is not None:
        error = error.__cause__
    return error


def describe(error: BaseException) -> str:
    """The cause of an error, for the user. One that we did not foresee also gets its traceback in the log."""
    cause = root_cause(error)
    if isinstance(cause, LungdetError):
        return str(cause)
    log.error("%s", traceback_without_message(cause))
    return f"{type(cause).__name__}: {cause}"


def traceback_without_message(error: BaseException) -> str:
    """For the log. The message is left out because it may name a patient."""
    return f"Unexpected {type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End with a LungdetError's message alone. Any other error keeps its traceback."""
    try:
        yield
    except Exception as error:
        if not isinstance(cause := root_cause(error), LungdetError):
            raise
        raise SystemExit(f"lungdet: error: {' '.join(str(cause).splitlines())}") from None
