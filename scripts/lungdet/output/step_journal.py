"""Saves the work on each study and each pair of scans, so that a new visit costs only its own."""

import hashlib
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from lungdet.files import write_text
from lungdet.output.journal import stored

T = TypeVar("T")

FORMAT_VERSION = 1


@dataclass(frozen=True)
class StepJournal:
    """One JSON file for each step. Its name is a hash of all that the step depends on."""

    folder: Path
    resume: bool  # if not, nothing that an earlier run saved is read

    def load(self, kind: str, key: object, restore: Callable[[Any], T]) -> T | None:
        """None if the entry is absent or damaged."""
        try:
            return restore(json.loads(self._path(kind, key).read_text())["value"]) if self.resume else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, zlib.error):
            return None

    def save(self, kind: str, key: object, value: object) -> None:
        """Atomically."""
        write_text(self._path(kind, key), json.dumps({"format_version": FORMAT_VERSION, "value": stored(value)}))

    def once(self, kind: str, key: object, work: Callable[[], T], restore: Callable[[Any], T]) -> T:
        """What was saved, or else the result of `work`, which is then saved."""
        if (value := self.load(kind, key, restore)) is None:
            value = work()
            self.save(kind, key, value)
        return value

    def _path(self, kind: str, key: object) -> Path:
        return self.folder / f"{hashlib.sha256(json.dumps(stored(key)).encode()).hexdigest()[:32]}.{kind}"
