"""The plausibility checks on real CT: the events of every scan and cube, the lungs' sizes, and what damage is noticed.

python -m benchmarks.plausibility DATA
"""

import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.spoilt_scans import ACCIDENTS
from lungdet.anatomy.reading import checked_scan, read_scan
from lungdet.anatomy.sampling import scanned_region, subgrid
from lungdet.anatomy.segmentation import segment
from lungdet.anatomy.shape import measure_lungs
from lungdet.scans.discovery import find_scans
from lungdet.scans.grid import Grid

_ANY_SHAPE = ("HU halved", "HU offset by 500", "HU clipped to -400..400", "Half the rescale slope")
DAMAGE = {name: ACCIDENTS[name].change for name in _ANY_SHAPE} | {
    "HU offset by -500": lambda hu: hu - 500,
    "Slices shuffled": lambda hu: np.random.default_rng(0).permutation(hu, axis=2),
}
DAMAGED_CUBES = 100


def events(scan):
    return ", ".join(f"`{event.kind}` ({event.status})" for event in scan.events) or "None"


def lung_sizes(scan):
    region = scanned_region(scan.hu)
    lungs = measure_lungs(segment(scan.hu[region], subgrid(Grid(scan.hu.shape, scan.affine), region)))
    width, depth, height = lungs.size_mm
    return {
        "Width, mm": width,
        "Depth, mm": depth,
        "Height, mm": height,
        "Volume, litres": lungs.volume_ml / 1000,
        "Height over width": height / width,
        "Depth over width": depth / width,
    }


def whole_scans(data, unpacked):
    """Every real whole scan. The DICOM series are unpacked into the folder `unpacked`."""
    for archive in data.glob("dicom/*.tar.xz"):
        with tarfile.open(archive) as tar:
            tar.extractall(unpacked, filter="data")
    files = [path for folder in ("scans", "more_scans") for path in sorted(data.glob(f"{folder}/*.nii.gz"))]
    return [source for path in [*files, unpacked] if "mask" not in path.name for source in find_scans(path)]


def print_scans(sources):
    print("| Scan | Events | Of its mirror image |\n|---|---|---|")
    sizes = []
    for source in sources:
        scan = read_scan(source)
        sizes.append(lung_sizes(scan))
        mirrored = checked_scan(scan.hu[::-1], scan.affine, source.scan_id)
        print(f"| {source.scan_id[-16:]} | {events(scan)} | {events(mirrored)} |")
    print("\n| Both lungs | Range |\n|---|---|")
    for name in sizes[0]:
        values = [one[name] for one in sizes]
        print(f"| {name} | {min(values):.3g} to {max(values):.3g} |")


def print_cubes(paths):
    cubes = [read_scan(find_scans(path)[0]) for path in paths]
    print("\n| Events | Cubes |\n|---|---|")
    for found, count in Counter(map(events, cubes)).most_common():
        print(f"| {found} | {count} |")
    chosen = cubes[:: len(cubes) // DAMAGED_CUBES][:DAMAGED_CUBES]
    print(f"\n| Damage | Degenerate, of {len(chosen)} cubes |\n|---|---|")
    for name, change in DAMAGE.items():
        damaged = (checked_scan(change(cube.hu), cube.affine, name) for cube in chosen)
        print(f"| {name} | {sum(any(event.is_error for event in one.events) for one in damaged)} |")


def main(data):
    with tempfile.TemporaryDirectory() as folder:
        print_scans(whole_scans(data, Path(folder)))
    print_cubes(sorted([*data.glob("cubes/*.nii.gz"), *data.glob("luna_cubes/images/*.nii.gz")]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
