"""The plausibility checks on real CT: their events on every scan and cube, and their share of a scan's CPU time.

python -m benchmarks.plausibility ../shared/data
"""

import statistics
import sys
import tarfile
import tempfile
import time
from collections import Counter
from pathlib import Path

from lungdet.api import load_model
from lungdet.scans.discovery import find_scans
from lungdet.scans.grid import Grid
from lungdet.scans.plausibility import check_plausibility
from lungdet.scans.reading import read_scan


def cpu_seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def checks(scan):
    return check_plausibility(scan.hu, Grid(scan.hu.shape, scan.affine), 0, "scan")


def events(scan):
    return ", ".join(f"`{event.kind}` ({event.status})" for event in scan.events) or "None"


def main(data, unpacked):
    for archive in data.glob("dicom/*.tar.xz"):
        with tarfile.open(archive) as tar:
            tar.extractall(unpacked, filter="data")
    files = [path for folder in ("scans", "more_scans") for path in sorted(data.glob(f"{folder}/*.nii.gz"))]
    sources = [source for path in [*files, unpacked] if "mask" not in path.name for source in find_scans(path)]
    model = load_model()
    model.detect(files[0])  # the first scan also pays for starting the network
    print("| Scan | Events | Checks, ms | Reading and detecting, s | Share |\n|---|---|---|---|---|")
    for source in sources:
        scan = read_scan(source)
        own = statistics.median(cpu_seconds(checks, scan) for _ in range(3))
        whole = cpu_seconds(read_scan, source) + cpu_seconds(model.detect, scan.hu, scan.affine) - own
        print(f"| {source.scan_id[-16:]} | {events(scan)} | {own * 1000:.0f} | {whole:.1f} | {own / whole:.1%} |")
    cubes = [*data.glob("cubes/*.nii.gz"), *data.glob("luna_cubes/images/*.nii.gz")]
    print("\n| Events | Cubes |\n|---|---|")
    for found, count in Counter(events(read_scan(find_scans(path)[0])) for path in cubes).most_common():
        print(f"| {found} | {count} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), Path(name))
