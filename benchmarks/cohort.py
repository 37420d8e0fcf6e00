"""`lungdet detect` on the nine real scans, alone or beside a git revision and with its weights. Prints a table.

python -m benchmarks.cohort DATA [--precision fp32] [--repeats 3] [--against REVISION]
"""

import csv
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import fire
import pydicom
from pydicom.uid import generate_uid

ROOT = Path(__file__).parents[1]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gb: float


def packed_series(data):
    if not (packed := Path(data, "dicom", "LIDC-IDRI-0001.tar.xz")).exists():
        sys.exit(f"{packed} does not exist. Give the folder that holds that DICOM series, packed; to make, as DATA.")
    return packed


def unpack_revision(revision, folder):
    packed = subprocess.run(["git", "archive", revision], cwd=ROOT, capture_output=True)
    if packed.returncode:
        sys.exit(f"git cannot unpack {revision}: {packed.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def write_cohort(packed, folder, scans):
    """Copies of one series, each as another patient's."""
    with tarfile.open(packed) as archive:
        for member in archive:
            if not member.name.endswith(".dcm"):
                continue
            dataset = pydicom.dcmread(io.BytesIO(archive.extractfile(member).read()))
            for number in range(scans):
                dataset.PatientID = patient = f"patient{number}"
                dataset.StudyInstanceUID = generate_uid(entropy_srcs=[patient, "study"])
                dataset.SeriesInstanceUID = generate_uid(entropy_srcs=[patient, "series"])
                dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = generate_uid()
                (folder / patient).mkdir(parents=True, exist_ok=True)
                dataset.save_as(folder / patient / Path(member.name).name)
    os.sync()


def detect(tree, scans, precision, models, folder):
    """Runs the code in `tree`. This process stays small, as a child's peak memory starts from its parent's."""
    outputs = Path(tempfile.mkdtemp(dir=folder))
    keys = ["--input", scans, "--output_dir", outputs, "--precision", precision, "--device", "cpu"]
    # Both versions get compiled bytecode, as an installed package has, and neither tree is written to.
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(folder / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-m", "lungdet", "detect", "--weights", models / "model.pt", *keys]
    command += ["--measurement", models / "measurement.pt"]
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        child = subprocess.Popen(command, cwd=tree, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if child.returncode:
            log.seek(0)
            sys.exit(f"lungdet detect failed in {tree}:\n{log.read()}")
    with (outputs / "scans.csv").open(encoding="utf-8-sig") as table:
        statuses = [row["status"] for row in csv.DictReader(table)]
    if set(statuses) != {"ok"}:
        sys.exit(f"Not every scan is ok in {tree}: {statuses}.")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)


def main(data, precision="fp32", repeats=3, against=None):
    cohort = Path(data, "scans").absolute()
    scans = sorted(cohort.glob("*.nii.gz"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trees = {}
        if against is not None:
            trees[f"Revision {against}"] = unpack_revision(str(against), folder / "revision")
        trees["This version"] = ROOT
        models = next(iter(trees.values())) / "models"
        for tree in trees.values():  # so that no row pays for a cold disk or for compiling
            detect(tree, scans[0], precision, models, folder)
        # In turns, so that a change in the machine's load affects both alike.
        rounds = [[detect(tree, cohort, precision, models, folder) for tree in trees.values()] for _ in range(repeats)]

    print(
        f"| {len(scans)} scans in {precision}, median of {repeats} | Seconds | Range | CPU seconds | Speed | Peak GB |"
    )
    print("|---|---|---|---|---|---|")
    baseline = statistics.median(costs[0].seconds for costs in rounds)
    for version, costs in zip(trees, zip(*rounds, strict=True), strict=True):
        seconds, cpu_seconds, peak_gb = zip(*costs, strict=True)
        median = statistics.median(seconds)
        print(
            f"| {version} | {median:.1f} | {min(seconds):.1f} to {max(seconds):.1f} "
            f"| {statistics.median(cpu_seconds):.1f} | {baseline / median:.2f} | {max(peak_gb):.2f} |"
        )


if __name__ == "__main__":
    fire.Fire(main)
