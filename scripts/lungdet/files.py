"""Writing files so that a crash or a full disk loses nothing."""

import filecmp
import glob
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from lungdet.errors import WriteError

log = logging.getLogger(__name__)


@contextmanager
def atomic(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is whole and on disk. Only its owner may read a `private` one."""
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
        try:
            draft.touch(0o600 if private else 0o666)
            with draft.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(
            f"{path} could not be written ({error.strerror or error}); any earlier version is intact. "
            "Free some space or choose a writable folder, then run again with --resume True."
        ) from error


def write_bytes(path: Path, content: bytes) -> None:
    """Through `atomic`."""
    with atomic(path) as stream:
        stream.write(content)


def write_text(path: Path, text: str) -> None:
    """As UTF-8. A file name that is not valid text is escaped."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Any, *, private: bool = False) -> None:
    """Indented. NaN raises, as JSON has none."""
    with atomic(path, private=private) as stream:
        stream.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def unused_name(path: Path) -> Path:
    """The first of `model.1.pt`, `model.2.pt`, ... that does not exist."""
    number = 1
    while (name := path.with_name(f"{path.stem}.{number}{path.suffix}")).exists():
        number += 1
    return name


def keep_copy(path: Path) -> None:
    """Before `path` is replaced, copy it to a numbered name, unless such a copy exists."""
    if not path.exists():
        return
    numbered = path.parent.glob(f"{glob.escape(path.stem)}.[0-9]*{path.suffix}")
    if not any(filecmp.cmp(path, copy, shallow=False) for copy in numbered):
        name = unused_name(path)
        with path.open("rb") as source, atomic(name) as copy:
            shutil.copyfileobj(source, copy)
        log.warning("%s is about to be replaced, and is kept as %s.", path, name.name)
