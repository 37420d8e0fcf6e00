"""From a scan to its result, whatever the network does on the way."""

import torch

from lungdet.devices import DTYPES
from lungdet.geometry import to_world
from lungdet.inference.detector import Detections, Detector
from lungdet.model.recipe import Recipe
from lungdet.preprocess.volume import Volume, to_volume
from lungdet.records import Event, Findings, Result, Scan, Source

_SHRINKS = (1, 2, 4)


def prepare(scan: Scan, recipe: Recipe, *, crop: bool) -> Volume:
    return to_volume(scan, recipe.spacing_mm, recipe.window_hu, recipe.multiple, crop=crop)


def infer(detector: Detector, source: Source, volume: Volume, precision: str) -> Result:
    """Output that is unusable in half precision gets a second chance in fp32."""
    found, events = _within_memory(detector, volume, precision)
    if found and found.faults and precision != "fp32" and not detector.broken:
        first = found.faults[0]
        found, events = _within_memory(detector, volume, "fp32")
        if found and not found.faults:
            message = (
                f"{precision} gave {first.kind.replace('_', ' ')}, fp32 did not. If it recurs, use --precision fp32."
            )
            events.append(Event("precision_rerun", message, "recovered", first.details))
    if found is None:
        return Result(source, events=(*volume.events, *events))
    findings = Findings.of(to_world(found.boxes.numpy(), volume.affine), found.labels.numpy(), found.scores.numpy())
    return Result(source, findings, (*volume.events, *events, *found.faults))


def _within_memory(detector: Detector, volume: Volume, precision: str) -> tuple[Detections | None, list[Event]]:
    for shrink in _SHRINKS:
        try:
            found = detector(volume.image, DTYPES[precision], shrink=shrink)
        except torch.OutOfMemoryError:
            continue
        message = f"Memory ran out, so the windows' sides were divided by {shrink}. Lower the window size to match."
        return found, [Event("smaller_windows", message, "recovered", {"divisor": shrink})] if shrink > 1 else []
    return None, [Event("out_of_memory", "Memory ran out even with small windows. Free the GPU.", "failed")]
