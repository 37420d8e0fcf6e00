"""The error that users are meant to read."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class LungdetError(Exception):
    """A problem that the user can mend. The message names the file or key, the cause and the remedy."""


class WriteError(LungdetError):
    """A file could not be written. Unlike a bad scan, that is never passed over."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End with the message alone, which MONAI would wrap in tracebacks and errors of its own."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, LungdetError):
            cause = cause.__cause__
        if cause is None:
            raise
        raise SystemExit(f"lungdet: error: {' '.join(str(cause).splitlines())}") from None
