"""One scan through every member of an ensemble. A member whose output is unusable is left out."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from lungdet.detector.clustering import cluster_boxes
from lungdet.detector.detector import Detections
from lungdet.detector.flips import distinct, errors_of, transformed
from lungdet.detector.recipe import Recipe
from lungdet.errors import describe
from lungdet.geometry import to_world
from lungdet.pipeline.search import Search
from lungdet.preprocess.volume import Volume
from lungdet.records import Event
from lungdet.second_stage.lumps import MIN_MASS_MM
from lungdet.second_stage.stage import rescaled

Spacing = tuple[float, float, float]

_OPACITY = "unexplained_opacity"


@dataclass(frozen=True)
class _Vote:
    """The detections of one member, or of several that share a second stage."""

    members: list[int]
    found: Detections


@dataclass(frozen=True)
class EnsembleSearch:
    """Searches with each member, and fuses their detections."""

    members: Sequence[Search]
    recipe: Recipe  # the ensemble's
    threshold: float | None

    def __call__(self, volume: Volume, resample: Callable[[Spacing], Volume]) -> Detections:
        """The result is on the grid of `volume`. `resample` gives the same scan and window at another spacing."""
        votes: list[_Vote] = []
        for spacing in sorted({member.network.recipe.spacing_mm for member in self.members}):
            members = [n for n, member in enumerate(self.members) if member.network.recipe.spacing_mm == spacing]
            if spacing == self.recipe.spacing_mm:
                votes += self._votes(members, volume)
                continue
            try:
                other = resample(spacing)  # one at a time, for memory's sake
            except Exception as error:
                votes.append(_Vote(members, _failure(error)))
                continue
            known = {event.kind for event in volume.events}
            events = [event for event in other.events if event.kind not in known]
            for vote in self._votes(members, other):
                found = transformed(vote.found, np.linalg.solve(volume.affine, other.affine))
                votes.append(_Vote(vote.members, replace(found, events=(*events, *found.events))))
        return self._fused(votes, volume)

    def _votes(self, members: list[int], volume: Volume) -> Iterator[_Vote]:
        """Members that have the same second stage are fused first, so that it runs once."""
        by_stage: dict[int, dict[int, Detections]] = {}
        for index in members:
            member = self.members[index]
            try:
                image = rescaled(volume.image, self.recipe.window_hu, member.network.recipe.window_hu)
                found = member.run_detector(replace(volume, image=image))
            except Exception as error:
                found = _failure(error)
            if errors_of(found) or member.stage is None:
                yield _Vote([index], found)
            else:
                by_stage.setdefault(id(member.stage), {})[index] = found
        for group in by_stage.values():
            events = distinct([event for found in group.values() for event in found.events])
            found = replace(cluster_boxes(list(group.values()), self.recipe.nms_iou), events=tuple(events))
            try:
                found = self.members[min(group)].rescore(volume, found, self.recipe.window_hu, self.threshold)
            except Exception as error:
                found = _failure(error)
            yield _Vote(list(group), found)

    def _fused(self, votes: list[_Vote], volume: Volume) -> Detections:
        """Without a usable member, the errors of all are the scan's."""
        usable = [vote for vote in votes if not errors_of(vote.found)]
        counted = usable or votes
        fused = cluster_boxes([v.found for v in counted], self.recipe.nms_iou, [len(v.members) for v in counted])
        events = [event for vote in counted for event in vote.found.events]
        if usable:
            events += [event for vote in usable for event in self._outvoted_masses(vote, fused, volume)]
            errors = {index: errors_of(vote.found) for vote in votes for index in vote.members}
            events += [self._left_out(index, errors[index]) for index in sorted(errors) if errors[index]]
        if len(counted) > 1:
            events = _one_for_each_opacity(events)
        return replace(fused, events=tuple(distinct(events)))

    def _left_out(self, index: int, errors: list[Event]) -> Event:
        name = self.members[index].network.origin.get("weights")
        message = (
            f"Member {index + 1} of {len(self.members)} ({name}) was left out of the ensemble. {errors[0].message}"
        )
        failed = any(error.status == "failed" for error in errors)
        return Event(
            "member_left_out", message, "recovered", {"member": index + 1, "cause": errors[0].kind, "failed": failed}
        )

    def _outvoted_masses(self, vote: _Vote, fused: Detections, volume: Volume) -> Iterator[Event]:
        """A member does not warn of an opacity that its own finding explains, but the others may outvote that."""
        if not self.members[vote.members[0]].finds_masses:
            return
        own, kept = (
            to_world(found.boxes[found.scores >= (self.threshold or 0)].numpy(), volume.affine)
            for found in (vote.found, fused)
        )
        large = kept[kept[:, 3:].mean(1) >= MIN_MASS_MM / 2]
        for box in own[own[:, 3:].mean(1) >= MIN_MASS_MM]:
            if not (np.abs(large[:, :3] - box[:3]) <= box[3:] / 2).all(1).any():
                volume_ml, centre = round(math.pi / 6 * float(box[3:].prod()) / 1000), box[:3].round().tolist()
                message = (
                    f"A mass of about {volume_ml} ml, around LPS ({', '.join(f'{value:.0f}' for value in centre)}) mm, "
                    "was found by too few of the ensemble's members to be a finding. Look at the scan there."
                )
                yield Event(_OPACITY, message, details={"volume_ml": volume_ml, "centre_mm": centre})


def _one_for_each_opacity(events: list[Event]) -> list[Event]:
    """Members describe one opacity with slightly different numbers. The largest description stays."""
    kept: list[Event] = []
    for event in sorted((e for e in events if e.kind == _OPACITY), key=lambda e: (-e.details["volume_ml"], e.message)):
        if not any(_covers(larger, event) for larger in kept):
            kept.append(event)
    return [event for event in events if event.kind != _OPACITY or event in kept]


def _covers(larger: Event, other: Event) -> bool:
    radius_mm = 10 * (3 * larger.details["volume_ml"] / (4 * math.pi)) ** (1 / 3)
    return math.dist(larger.details["centre_mm"], other.details["centre_mm"]) < radius_mm


def _failure(error: Exception) -> Detections:
    failure = Event("detection_failed", describe(error), "failed")
    return Detections(torch.zeros(0, 6), torch.zeros(0), torch.zeros(0, dtype=torch.long), (failure,))
