"""The measurement's errors on drawn ellipsoids, whose volume and axes follow from their geometry.

    python -m benchmarks.measurement_ellipsoids [WEIGHTS] [--repeats 2]

They are drawn by code that training does not use. Each starts from a cube that is up to 20% and 1 mm off.
"""

import itertools

import fire
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from lungdet.measurement.measurer import load_measurer
from lungdet.measurement.weights import SHIPPED
from lungdet.records import Scan

CENTRE = np.array([-61.3, 20.6, -140.2])
LUNG_HU = -850.0
GRIDS = {
    "0.7 mm cubes": np.eye(3) * 0.7,
    "0.6 x 0.9 x 2.5 mm": np.diag([0.6, -0.9, 2.5]),
    "oblique, 0.8 x 0.8 x 1.5 mm": Rotation.from_euler("xyz", [20, -12, 35], degrees=True).as_matrix()
    * [0.8, 0.8, 1.5],
}


def drawn(steps, *shapes, blur_mm=0.0, noise_hu=0.0, margin_mm=14.0, parts=3):
    """A scan whose voxels are the columns of `steps`. Each shape is (offset, 3 x 3 half axes as columns, HU).

    Later shapes cover earlier ones. A voxel is the mean of `parts` cubed samples.
    """
    spacing = np.linalg.norm(steps, axis=0)
    reach = np.linalg.norm(shapes[0][1], axis=0).max() + margin_mm
    shape = np.ceil(2 * reach / spacing).astype(int)
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = steps, CENTRE - steps @ (shape / 2 - [0.3, 0.6, 0.2])
    points = (np.moveaxis(np.indices(shape), 0, -1) @ steps.T + affine[:3, 3] - CENTRE).astype(np.float32)
    hu = np.full(shape, LUNG_HU, np.float32)
    for offset, axes, value in shapes:
        inverse = np.linalg.inv(axes)
        unit = (points - offset) @ inverse.T
        radius = np.linalg.norm(unit, axis=-1)
        filled, edge = (radius < 1).astype(np.float32), np.abs(radius - 1) < np.abs(inverse @ steps).sum() / 2
        within = (np.array(list(itertools.product(range(parts), repeat=3))) + 0.5) / parts - 0.5
        filled[edge] = (np.linalg.norm(unit[edge][:, None] + within @ (inverse @ steps).T, axis=-1) < 1).mean(1)
        hu += filled * (value - hu)
    hu = ndimage.gaussian_filter(hu, blur_mm / spacing)
    return Scan(hu + np.random.default_rng(0).normal(0, noise_hu, hu.shape).astype(np.float32), affine)


def true_sizes(axes):
    """(volume, long axis, short axis). The largest axial section of an ellipsoid passes through its centre."""
    quadric = np.linalg.inv(axes @ axes.T)
    long, short = 2 / np.sqrt(np.linalg.eigvalsh(quadric[:2, :2]))
    return 4 / 3 * np.pi * abs(np.linalg.det(axes)), long, short


def main(weights=SHIPPED, repeats=2):
    measurer, rng = load_measurer(weights), np.random.default_rng(0)
    print("Mean absolute error (largest), over three grids, sharp and blurred")
    print("| Interior | Diameter | Volume, % | Long axis, mm | Short axis, mm | Solid part, mm | Right type |")
    sizes = {"solid": (5, 8, 15, 30, 60), "ground-glass": (8, 15, 30), "part-solid": (15, 30)}
    for kind, diameter in ((name, one) for name, own in sizes.items() for one in own):
        errors, right = [], []
        for steps, blur_mm, _ in itertools.product(GRIDS.values(), (0, 0.8), range(repeats)):
            shares = rng.uniform(0.6, 1, 3)
            axes = Rotation.random(random_state=rng).as_matrix() * shares / np.cbrt(shares.prod()) * diameter / 2
            shapes = [(0, axes, 30 if kind == "solid" else -600), *[(0, axes * 0.45, 30)] * (kind == "part-solid")]
            scan = drawn(steps, *shapes, blur_mm=blur_mm, noise_hu=25 * blur_mm)
            box = np.r_[CENTRE + rng.uniform(-1, 1, 3), [diameter * rng.uniform(0.8, 1.2)] * 3]
            (found,) = measurer.measure(scan, box)
            volume, long, short = true_sizes(axes)
            solid = long * {"solid": 1, "ground-glass": 0, "part-solid": 0.45}[kind]
            values = np.array([found.volume_mm3, found.long_axis_mm, found.short_axis_mm, found.solid_mm], float)
            errors.append(np.abs(values - [volume, long, short, solid]) * [100 / volume, 1, 1, 1])
            right.append(found.type == kind)
        cells = [f"{column.mean():.1f} ({column.max():.1f})" for column in np.array(errors).T]
        print(f"| {kind} | {diameter} mm | {' | '.join(cells)} | {sum(right)} of {len(right)} |")


if __name__ == "__main__":
    fire.Fire(main)
