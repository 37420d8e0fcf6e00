"""Saves each scan's result as soon as it is known, so that an interrupted run can resume."""

import base64
import json
import zlib
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lungdet.files import write_json
from lungdet.records import Event, Findings, Measurement, Outline, PackedOutline, Result, Source
from lungdet.scans.reading import content_digest

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Journal:
    """One JSON file per scan. Its name is a hash of the scan, weights and settings, so a stale entry never matches."""

    folder: Path

    def save(self, name: str, result: Result) -> None:
        """Write the entry atomically, with its outlines compressed."""
        entry: dict[str, Any] = {"format_version": FORMAT_VERSION}
        if result.source.original is None:  # for a review, to find and recognise the scan. A pseudonym has its key
            entry |= {"content": content_digest(result.source), "path": str(result.source.path.absolute())}
        write_json(self.folder / f"{name}.json", entry | stored_result(result))

    def load(self, name: str, source: Source) -> Result | None:
        """None if the entry is absent or damaged. The scan is then run again."""
        try:
            return restored_result(json.loads((self.folder / f"{name}.json").read_text()), source)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, zlib.error):
            return None


def stored_result(result: Result) -> dict[str, Any]:
    """As plain JSON values."""
    parts = {name: stored(getattr(result, name)) for name in ("findings", "events", "measurements")}
    return {"scan_id": result.source.scan_id, **parts}


def restored_result(entry: dict[str, Any], source: Source) -> Result:
    """The inverse of `stored_result`."""
    events = tuple(Event(**event) for event in entry["events"])
    measurements = tuple(map(restored_measurement, entry.get("measurements", ())))  # format 1 has none
    return Result(source, Findings.of(**entry["findings"]), events, measurements)


def restored_measurement(entry: dict[str, Any]) -> Measurement:
    """From what `stored` made of it."""
    return Measurement(**{name: _restored(value) for name, value in entry.items()})


def stored(value: Any) -> Any:
    """Records, outlines and arrays as plain JSON values."""
    if isinstance(value, Outline):
        packed = value if isinstance(value, PackedOutline) else PackedOutline(value.fraction, value.affine)
        return {"shape": packed.shape, "affine": packed.affine.tolist(), "data": base64.b64encode(packed.data).decode()}
    if is_dataclass(value):
        return {field.name: stored(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, list | tuple):
        return [stored(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        fraction = PackedOutline.unpack(base64.b64decode(value["data"]), value["shape"])
        return PackedOutline(fraction, np.array(value["affine"]))
    return np.array(value) if isinstance(value, list) else value
