"""Finding the part of an array that was scanned, inside padding that is constant, repeated or mirrored."""

import numpy as np

from lungdet.anatomy.sampling import Region, slice_samples

_SIDE = 24  # points along each side of a slice
_MIN_LEVELS = 12  # a slice with fewer distinct values is drawn or nearly empty, and may equal another by chance


def scanned_region(hu: np.ndarray) -> Region:
    """The box inside the padding, or all of the array if it has none."""
    return tuple(_scanned_range(slice_samples(hu, axis, _SIDE)) for axis in range(3))


def is_textured(samples: np.ndarray) -> bool:
    """Whether the values vary like those of a real image."""
    return len(np.unique(samples)) >= _MIN_LEVELS


def _scanned_range(slices: np.ndarray) -> slice:
    filled = np.flatnonzero(np.ptp(slices, axis=1) > 0)
    if len(filled) < 2:
        return slice(0, len(slices))
    start, stop = int(filled[0]), int(filled[-1]) + 1

    same_as_next = (slices[:-1] == slices[1:]).all(axis=1)
    changes = start + np.flatnonzero(~same_as_next[start : stop - 1])
    if not len(changes):
        return slice(start, stop)
    if is_textured(slices[start]):
        start = int(changes[0])
    if is_textured(slices[stop - 1]):
        stop = int(changes[-1]) + 2

    # A mirror lies on a slice (a b c b a), or in a run of equal ones (a b c c b a).
    turns = np.flatnonzero((slices[changes[:-1]] == slices[changes[1:] + 1]).all(axis=1))
    starts, stops = [start], []
    for before, after in zip(changes[turns].tolist(), changes[turns + 1].tolist(), strict=True):
        if _is_mirror(slices[start:stop], before - start, after + 1 - start):
            stops.append(before + 2)
            starts.append(after)
    parts = map(slice, starts, [*stops, stop])
    return max(parts, key=lambda part: part.stop - part.start)


def _is_mirror(slices: np.ndarray, before: int, after: int) -> bool:
    """Whether the slices on one side reflect those on the other, all the way to the nearer end."""
    reach = min(before + 1, len(slices) - after)
    side = slices[after:][:reach]
    return reach > 1 and np.array_equal(slices[before::-1][:reach], side) and is_textured(side)
