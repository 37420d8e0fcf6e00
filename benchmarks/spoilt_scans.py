"""A generated chest of an adult's size, and accidents that can happen to it, for the fault drill and the tests."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage

SHAPE, SPACING = (224, 168, 120), (1.5, 1.5, 2.5)
MIDDLE = 60  # a slice through the middle of the lungs, which span slices 14 to 106
# LPS millimetres from the centre of the scan
X, Y, Z = np.meshgrid(
    *((np.arange(n) - n / 2) * mm for n, mm in zip(SHAPE, SPACING, strict=True)), indexing="ij", sparse=True
)


def noise(sigma, shape=SHAPE, seed=1):
    return sigma * np.random.default_rng(seed).standard_normal(shape, np.float32)


def trunk():
    """Fat, muscle and a spine, on a hollow table."""
    radius = np.hypot(X / 160, (Y + 8) / 108)
    table = np.select([(Y > 104) & (Y < 120), (Y > 101) & (Y < 123)], [-940, -200], -1000)
    section = np.select([np.hypot(X, Y - 62) < 17, radius < 0.9, radius < 1], [400, 45, -100], table)
    return np.broadcast_to(section, SHAPE).astype(np.float32)


def lung_mask():
    """Two domes that narrow upwards, over a domed diaphragm and beside a heart: 250 x 160 x 230 mm."""
    lungs = ((abs(X) - 62) / 66) ** 2 + ((Y + 8) / 82) ** 2 + (np.maximum(Z + 70, 0) / 190) ** 2 < 1
    lungs &= (abs(X) > 18) & (-75 - ((abs(X) - 62) ** 2 + (Y + 8) ** 2) / 150 < Z)
    return lungs & (np.sqrt((X - 18) ** 2 + (Y + 35) ** 2 + (Z + 45) ** 2) > 52)


@cache
def adult_chest():
    """Hounsfield units, read-only."""
    hu, lungs = trunk(), lung_mask()
    ribs = (abs(np.hypot(X / 160, (Y + 8) / 108) - 0.85) < 0.035) & ((Z - 0.4 * Y) % 25 < 11)
    hu[ribs] = 600
    field = ndimage.gaussian_filter(noise(1, seed=2), (1.5, 1.5, 2))
    hu[lungs] = np.where(field[lungs] > 1.5 * field.std(), 30, -860)  # blobs stand for vessels
    hu = (ndimage.gaussian_filter(hu, 0.5) + noise(18, seed=3)).clip(-1024).round().astype(np.int16)
    hu.flags.writeable = False
    return hu


def affine(factors=(1, 1, 1)):
    return np.diag([*np.multiply(SPACING, factors), 1.0])


def replaced(hu, where, values):
    hu = hu.copy()
    hu[where] = values
    return hu


def abdomen(_):
    gas = (np.hypot(Y + 40, Z - 60) < 25) & (abs(X) < 110)
    return np.where(gas, -1000, trunk()) + noise(15)


def head(_):
    radius = np.sqrt((X / 75) ** 2 + (Y / 95) ** 2 + (Z / 110) ** 2)
    sinus = np.sqrt(X**2 + (Y + 60) ** 2 + (Z + 30) ** 2) < 20
    return np.select([sinus, radius < 0.88, radius < 0.95, radius < 1], [-1000, 35, 1000, 30], -1000) + noise(8)


def lung_bases(hu):
    """An abdomen, with the lowest 40 mm of the lungs at its top."""
    return np.concatenate([(trunk() + noise(18))[:, :, :85], hu[:, :, :30]], axis=2)


class Accident(NamedTuple):
    kind: str  # of the event that it must cause
    status: str
    change: Callable[[np.ndarray], np.ndarray] = lambda hu: hu
    affine: np.ndarray = affine()


def unusable(kind, *arguments, **keywords):
    return Accident(kind, "degenerate", *arguments, **keywords)


def limited(kind, *arguments, **keywords):
    return Accident(kind, "ok", *arguments, **keywords)


SLAB, TAIL = np.s_[:, :, MIDDLE : MIDDLE + 10], np.s_[:, :, MIDDLE:]
AROUND_LUNGS = np.s_[22:-22, 20:-30, 10:-10]
ACCIDENTS = {
    "HU halved": unusable("odd_intensities", lambda hu: hu // 2),
    "HU doubled": unusable("odd_intensities", lambda hu: hu * 2),
    "HU offset by 500": unusable("odd_intensities", lambda hu: hu + 500),
    "HU offset by -250": unusable("odd_intensities", lambda hu: hu - 250),
    "Half the rescale slope": unusable("odd_intensities", lambda hu: (hu + 1024) // 2 - 1024),
    "HU clipped to -400..400": unusable("odd_intensities", lambda hu: hu.clip(-400, 400)),
    "HU clipped to -1000..-200": unusable("odd_intensities", lambda hu: hu.clip(-1000, -200)),
    "Random bytes": unusable(
        "odd_intensities", lambda hu: np.frombuffer(np.random.default_rng(0).bytes(hu.nbytes), np.int16).reshape(SHAPE)
    ),
    "A lung window": limited("clipped_intensities", lambda hu: hu.clip(-1350, 150)),
    "Noise of 200 HU": limited("heavy_noise", lambda hu: hu + noise(200)),
    "Noise of 400 HU in 25 mm of slices": limited(
        "heavy_noise", lambda hu: replaced(hu, SLAB, (hu + noise(400) * lung_mask())[SLAB])
    ),
    "A MIP over 10 mm": limited("thick_slices", lambda hu: ndimage.maximum_filter1d(hu, 4, axis=2)),
    "A blank cube of 30 mm in a lung": unusable("blank_region", lambda hu: replaced(hu, np.s_[60:80, 70:90, 55:67], 0)),
    "A blank slab": unusable("blank_slices", lambda hu: replaced(hu, SLAB, 0)),
    "A blank sagittal slab": unusable("blank_slices", lambda hu: replaced(hu, np.s_[60:70], -1024)),
    "A blank block in one lung": unusable("blank_slices", lambda hu: replaced(hu, np.s_[130:, 60:, 60:70], 0)),
    "The second half blank": unusable("blank_slices", lambda hu: replaced(hu, TAIL, -1024)),
    "One slice repeated to the end": unusable("blank_slices", lambda hu: replaced(hu, TAIL, hu[:, :, [MIDDLE]])),
    "One slice repeated 10 times": unusable("repeated_slices", lambda hu: replaced(hu, SLAB, hu[:, :, [MIDDLE]])),
    "One slice repeated once": limited("repeated_slices", lambda hu: hu[:, :, np.r_[:61, 60, 62:120]]),
    "A slab of random values": unusable("slice_order", lambda hu: replaced(hu, SLAB, noise(2000)[SLAB])),
    "Slices shuffled": unusable("slice_order", lambda hu: hu[:, :, np.random.default_rng(0).permutation(120)]),
    "Slices in the order 1, 10, 100, ...": unusable("slice_order", lambda hu: hu[:, :, sorted(range(120), key=str)]),
    "50 mm of slices absent": unusable("slice_order", lambda hu: np.delete(hu, np.s_[50:70], axis=2)),
    "Two slices absent": limited("slice_step", lambda hu: np.delete(hu, np.s_[58:60], axis=2)),
    "Slices in reverse": limited("odd_orientation", lambda hu: hu[:, :, ::-1]),
    "Slices 5 mm apart": limited("thick_slices", lambda hu: hu[:, :, ::2], affine((1, 1, 2))),
    "Every slice stored twice": limited("thick_slices", lambda hu: hu[:, :, ::2].repeat(2, axis=2)),
    "Spacings doubled": unusable("odd_spacing", lambda hu: hu[AROUND_LUNGS], affine((2, 2, 2))),
    "Spacings halved": unusable("odd_spacing", affine=affine((0.5, 0.5, 0.5))),
    "Spacings in centimetres": unusable("odd_spacing", affine=affine((0.1, 0.1, 0.1))),
    "Spacings swapped": unusable("odd_spacing", affine=np.diag([*SPACING[::-1], 1])),
    "Slices said to be half as far apart": limited("unusual_size", affine=affine((1, 1, 0.55))),
    "A z, y, x array under an x, y, z header": unusable("wrong_axes", lambda hu: hu.T),
    "A y, x, z array under an x, y, z header": limited("odd_orientation", lambda hu: hu.transpose(1, 0, 2)),
    "An x, z, y array with its spacings": limited("odd_orientation", affine=affine()[[0, 2, 1, 3]]),
    "An abdomen": unusable("no_lungs", abdomen),
    "An abdomen with the bases of the lungs": unusable("no_lungs", lung_bases),
    "A head": unusable("no_lungs", head),
    "Only air": unusable("odd_intensities", lambda _: noise(12) - 1000),
    "One lung full of fluid": limited("one_lung", lambda hu: np.where(lung_mask() & (X > 0), 15 + noise(18), hu)),
    "The upper half of the lungs cut off": limited("partial_lungs", lambda hu: hu[:, :, :MIDDLE]),
    "A field of view of 200 mm": limited("partial_lungs", lambda hu: np.where(np.hypot(X, Y) > 100, -2048, hu)),
    "A 50 mm cube": limited("crop", lambda hu: hu[35:68, 70:103, 50:70]),
}
