"""Checks for scans that are not human chests: they are compared with the scans that the weights were trained on."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from lungdet.anatomy.continuity import check_continuity
from lungdet.anatomy.sampling import Region, evenly, is_textured, scanned_region, subgrid, take
from lungdet.anatomy.texture import MAD_PER_SIGMA
from lungdet.key_values import HU_RANGE
from lungdet.records import Event, ScanProfile
from lungdet.scans.grid import SPACING_MM, Grid

# For weights whose training scans a host brought, so that planning did not see them.
ANY_SCAN = ScanProfile(SPACING_MM, HU_RANGE, HU_RANGE, (0, HU_RANGE[1]))

_SIDE = 40  # points along each axis
_UNUSUAL_SCALE, _WRONG_SCALE = 2.0, 4.0  # a wrong unit is a factor of 10 or more
_SHIFT_SHARE, _MIN_SHIFT_HU = 0.2, 100.0  # of the usual range of values
_ROOM_AIR_HU, _MIN_CUT_SHARE = -900, 0.15
_MIN_BLANK_END, _PADDING_FACTOR = 0.02, 1.5
_NOISE_FACTOR, _MIN_NOISE_HU = 3.0, 30.0


def scan_profile(hu: np.ndarray, grid: Grid) -> ScanProfile:
    """Of one scan, so each range is a single value."""
    return _profile_within(hu, grid, scanned_region(hu))


def _profile_within(hu: np.ndarray, grid: Grid, region: Region) -> ScanProfile:
    blank_end = _blank_end(hu, region)
    hu = hu[region]
    indices = [evenly(length, _SIDE) for length in hu.shape]
    values = take(hu, indices).astype(np.float32)
    finest = int(grid.spacing.argmin())
    indices[finest] = (indices[finest] + 2) % hu.shape[finest]  # the next voxel shares much of the noise
    differences = np.abs(values - take(hu, indices))
    differences = differences[values > values.min()]  # padding has no noise
    noise = np.median(differences) / MAD_PER_SIGMA if differences.size else 0.0
    voxel_mm = round(float(grid.spacing.min()), 4)
    low_hu, high_hu, noise_hu = np.round([*np.percentile(values, [1, 99]), noise]).tolist()
    return ScanProfile(*((number, number) for number in (voxel_mm, low_hu, high_hu, noise_hu, blank_end)))


def _blank_end(hu: np.ndarray, region: Region) -> float:
    """Padding beside a round field of view, or beside room air, cuts nothing."""
    shares = [0.0]
    for axis, part in enumerate(region):
        slices = np.moveaxis(hu, axis, 0)
        for lost, edge, end in ((part.start, part.start, 0), (len(slices) - part.stop, part.stop - 1, -1)):
            values = slices[edge, ::2, ::2]
            body = (values > _ROOM_AIR_HU) & (values != slices[end, 0, 0])
            if lost > 1 and body.mean() > _MIN_CUT_SHARE and is_textured(values):
                shares.append(lost / len(slices))
    return round(float(max(shares)), 3)


def usual_profile(profiles: Sequence[ScanProfile]) -> ScanProfile:
    """The joint profile of those that resemble the median, so that one spoilt scan does not excuse its like."""
    medians = np.median([astuple(profile) for profile in profiles], axis=0)
    median = ScanProfile(*map(tuple, medians.tolist()))

    def is_usual(own: ScanProfile) -> bool:
        checks = (_check_voxels, _check_values, _check_ends)
        return not any(event.is_error for check in checks for event in check(own, median, ""))

    return joint_profile(list(filter(is_usual, profiles)) or profiles)


def joint_profile(profiles: Sequence[ScanProfile]) -> ScanProfile:
    """The narrowest ranges that hold those of all `profiles`."""
    ranges = np.array([astuple(profile) for profile in profiles])
    return ScanProfile(*zip(ranges.min(axis=(0, 2)).tolist(), ranges.max(axis=(0, 2)).tolist(), strict=True))


def check_against_profile(hu: np.ndarray, grid: Grid, profile: ScanProfile, name: str) -> list[Event]:
    """Compare a scan with the `profile` of the training scans, and check that its slices are continuous."""
    region = scanned_region(hu)
    own = _profile_within(hu, grid, region)
    events = _check_voxels(own, profile, name) + _check_values(own, profile, name) + _check_noise(own, profile, name)
    events += _check_ends(own, profile, name)
    whole = tuple(slice(0, part.stop - part.start) for part in region)
    # As in a crop, a flat surface may fill a slice, so a jump between two slices proves nothing.
    breaks, _ = check_continuity(hu[region], whole, subgrid(grid, region), [s.start for s in region], name, crop=True)
    return events + breaks


def _check_voxels(own: ScanProfile, profile: ScanProfile, name: str) -> list[Event]:
    voxel, (finest, coarsest) = own.voxel_mm[0], profile.voxel_mm
    factor = max(voxel / coarsest, finest / voxel)
    if factor <= _UNUSUAL_SCALE:
        return []
    message = (
        f"{name} has voxels of {voxel:.3g} mm, but the training scans had {_span(profile.voxel_mm)} mm. "
        "Check the spacing in its header, and that these weights are for such scans."
    )
    if factor > _WRONG_SCALE:
        return [Event("odd_spacing", message, "degenerate")]
    return [Event("unusual_size", message)]


def _check_values(own: ScanProfile, profile: ScanProfile, name: str) -> list[Event]:
    """Air or bone in the field of view moves one end of the range. Another calibration moves both."""
    tolerance = max(_MIN_SHIFT_HU, _SHIFT_SHARE * (profile.high_hu[1] - profile.low_hu[0]))
    ends = ((own.low_hu[0], profile.low_hu), (own.high_hu[0], profile.high_hu))
    moved = [not lowest - tolerance <= value <= highest + tolerance for value, (lowest, highest) in ends]
    if not any(moved):
        return []
    message = (
        f"{name} has values from {own.low_hu[0]:g} to {own.high_hu[0]:g} HU, but the training scans had "
        f"{np.mean(profile.low_hu):.0f} to {np.mean(profile.high_hu):.0f} HU. Check its rescale slope and intercept, "
        "and that these weights are for such scans."
    )
    if all(moved):
        return [Event("odd_intensities", message, "degenerate")]
    return [Event("unusual_intensities", message)]


def _check_ends(own: ScanProfile, profile: ScanProfile, name: str) -> list[Event]:
    """Some data sets are padded to one shape, each scan by another amount."""
    if (share := own.blank_end[0]) <= _PADDING_FACTOR * profile.blank_end[1] + _MIN_BLANK_END:
        return []
    message = (
        f"{name} breaks off in the body: {share:.0%} of its slices along one axis are blank or copies, unlike in the "
        "training scans. Copy or convert the scan again from its original."
    )
    return [Event("blank_slices", message, "degenerate")]


def _check_noise(own: ScanProfile, profile: ScanProfile, name: str) -> list[Event]:
    noise = own.noise_hu[0]
    if noise <= max(_MIN_NOISE_HU, _NOISE_FACTOR * profile.noise_hu[1]):
        return []
    message = (
        f"{name} has heavy noise ({noise:g} HU), where the training scans had {_span(profile.noise_hu)} HU, so lesions "
        "are easily missed. Use a reconstruction with a softer kernel if there is one."
    )
    return [Event("heavy_noise", message, "ok", {"noise_hu": round(noise)})]


def _span(ends: tuple[float, float]) -> str:
    return " to ".join(dict.fromkeys(f"{end:.3g}" for end in ends))
