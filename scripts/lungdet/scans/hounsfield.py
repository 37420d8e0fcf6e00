"""Converting stored values to Hounsfield units, repairing them, and refusing values that are not HU."""

import numpy as np

from lungdet.errors import LungdetError
from lungdet.records import Event

AIR = -1024
SAMPLE_SIZE = 200_000
_MIN_NOISE_RANGE_HU = 30  # z-scores span less


def rescale(stored: np.ndarray, slope: float = 1.0, intercept: float = 0.0) -> np.ndarray:
    """`stored * slope + intercept` in a new array: int16 where that is exact, else float32."""
    if stored.dtype.kind in "iub" and float(slope).is_integer() and float(intercept).is_integer():
        ends = (int(stored.min()) * slope + intercept, int(stored.max()) * slope + intercept)
        if all(-(2**15) <= value < 2**15 for value in (*ends, slope, intercept)):
            values: np.ndarray = stored.astype(np.int16)  # may wrap around on the way, but ends in range
            if slope != 1:
                values *= int(slope)
            if intercept:
                values += int(intercept)
            return values
    with np.errstate(over="ignore", invalid="ignore"):  # what overflows is repaired as non-finite
        values = stored.astype(np.float32)
        values *= np.float32(slope)
        values += np.float32(intercept)
    return values


def clean(hu: np.ndarray, name: str, *, needs_air: bool = True) -> tuple[np.ndarray, list[Event]]:
    """Check a finite array that `rescale` made. Its padding becomes air, in place."""
    events = []
    sample = _sample(hu)
    corner = hu[0, 0, 0]
    if corner > 4095 and np.mean(sample == corner) > 0.01:  # padding above the scale, such as -2000 read as unsigned
        hu[hu == corner] = AIR
        sample = _sample(hu)
    low, high = float(hu.min()), float(hu.max())
    is_plain_tissue = not needs_air and low < 0 and _MIN_NOISE_RANGE_HU < high - low < 100
    if not is_plain_tissue and (cause := _why_not_ct(sample, low, high)):
        raise LungdetError(
            f"{name} is not CT in Hounsfield units: its values run from {low:g} to {high:g}, so {cause}. "
            "Give the scan as the scanner wrote it, with air near -1000 and water near 0."
        )
    if low > -300 and needs_air:
        message = (
            f"{name} holds no air (its lowest value is {low:g}), so it shows no lung. It may be windowed, or not CT. "
            "Give the chest CT in Hounsfield units."
        )
        events.append(Event("no_air", message, "degenerate", {"lowest": low}))
    np.maximum(hu, AIR, out=hu)
    if hu.dtype.kind == "f" and high < 2**15 and not np.any(sample % 1):
        whole = hu.astype(np.int16)
        if np.array_equal(whole, hu):
            return whole, events
    return hu, events


def _sample(hu: np.ndarray) -> np.ndarray:
    step = max(1, round((hu.size / SAMPLE_SIZE) ** (1 / 3)))
    return hu[::step, ::step, ::step].ravel()


def _why_not_ct(sample: np.ndarray, low: float, high: float) -> str | None:
    def share(start: float, stop: float) -> float:
        return float(np.mean((sample > start) & (sample < stop)))

    # Padding has one value. Negative HU that were read as unsigned have many.
    wrapped = sample[(sample > 2**16 - 1100) & (sample < 2**16)]
    if len(np.unique(wrapped)) > 50 and wrapped.size / sample.size > 0.05:
        return "it looks like signed values whose header calls them unsigned"
    if low == high or high <= AIR:
        return "it is blank"
    if low >= 0 and len(np.unique(sample)) <= 16:
        return "it looks like a mask"
    if low > -50 and high < 50:
        return "it looks normalised, to 0..1 or the like"
    if low >= 0 and high <= 255:
        return "it looks scaled to 0..255"
    # Judged by where the tissue lies, as padding hides a shift from the lowest value.
    if share(800, 1300) > max(0.1, 10 * share(-990, -400)):
        return "it looks offset by 1024 (the rescale intercept was not applied), or is MR"
    if low >= 0:
        return "it looks like MR or PET, or is offset by 1024"
    far_below_air = sample[(sample > -2100) & (sample < -1600)]
    if far_below_air.size and share(-200, np.inf) < 0.05:
        unlike_padding = np.count_nonzero(far_below_air != np.median(far_below_air))
        if unlike_padding > 0.05 * sample.size:
            return "it looks offset by -1024 (the rescale intercept was applied twice)"
    return None
