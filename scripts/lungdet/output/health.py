"""health.jsonl: one JSON object for each event."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lungdet import distributed
from lungdet.files import write_text
from lungdet.records import Event

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FEW = 2  # warnings of one kind that are still logged one by one


def health_record(event: Event, **context: Any) -> dict[str, Any]:
    """One line of health.jsonl. `context` says where the event happened, such as a step or a scan_id."""
    fixed = {"format_version": FORMAT_VERSION, "kind": event.kind, "status": event.status, "message": event.message}
    return fixed | context | event.details


class HealthLog:
    """Appends as things happen, so that a killed run leaves its events behind."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "health.jsonl"
        self._held: dict[str, list[str]] | None = None  # the messages of each kind of warning

    @contextmanager
    def grouping_warnings(self) -> Iterator[None]:
        """Within this, warnings go to the file at once, but to the log only at the end, in one line for each kind."""
        self._held = held = defaultdict[str, list[str]](list)
        try:
            yield
        finally:
            self._held = None
            for kind, messages in held.items():
                if len(messages) <= _FEW:
                    for message in messages:
                        log.warning("%s", message)
                else:
                    log.warning(
                        "%d warnings of kind %s are in %s. The first: %s", len(messages), kind, self.path, messages[0]
                    )

    def add(self, event: Event, **context: Any) -> None:
        """Every rank calls this with the same event, and one writes it."""
        if not distributed.is_main_process():
            return
        if self._held is not None and not event.is_error:
            self._held[event.kind].append(event.message)
        else:
            log.log(logging.INFO if event.kind == "loss_scale_search" else logging.WARNING, "%s", event.message)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as stream:
                stream.write(json.dumps(health_record(event, **context)) + "\n")
        except OSError as error:  # a full disk is for the next checkpoint to report, with a remedy
            log.warning("%s could not be written: %s", self.path, error.strerror)

    def replace(self, records: Iterable[dict[str, Any]]) -> None:
        """Write the whole file anew, atomically."""
        write_text(self.path, "".join(json.dumps(record) + "\n" for record in records))

    def read(self) -> list[dict[str, Any]]:
        """Every whole line. A killed run may have left a partial one."""
        if not self.path.exists():
            return []
        records = []
        for line in self.path.read_text().splitlines():
            with suppress(ValueError):
                records.append(json.loads(line))
        return records
