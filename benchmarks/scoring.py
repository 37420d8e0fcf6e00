"""`lungdet score` on ten copies of DeepLung's LUNA16 marks, alone or beside a git revision. It times whole processes.

python -m benchmarks.scoring DATA [--against REVISION] [--repeats 3]
"""

import csv
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fire

from benchmarks.cohort import ROOT, unpack_revision

COPIES = 10
FILES = {
    "predictions": "deeplung_submission.csv",
    "annotations": "annotations.csv",
    "excluded": "annotations_excluded.csv",
    "scans": "seriesuids.csv",
}


def multiply(source, target):
    """Each copy's scores are nudged, which gives the curve ten times the points too."""
    rows = list(csv.reader(source.read_text().splitlines()))
    header = [rows.pop(0)] if rows[0][0] == "seriesuid" else []
    copies = [[f"{name}.{copy}", *values] for copy in range(COPIES) for name, *values in rows]
    if header and header[0][-1] == "probability":
        for index, row in enumerate(copies):
            row[-1] = repr(float(row[-1]) - index // len(rows) * 1e-12)
    with target.open("w", newline="") as stream:
        csv.writer(stream).writerows(header + copies)
    return target


def score(tree, keys, folder):
    """The seconds, and the CPM."""
    outputs = Path(tempfile.mkdtemp(dir=folder))
    command = [sys.executable, "-m", "lungdet", "score", *keys, "--output_dir", outputs]
    start = time.perf_counter()
    subprocess.run(command, cwd=tree, check=True, capture_output=True)
    return time.perf_counter() - start, json.loads((outputs / "metrics.json").read_text())["cpm"]


def main(data, against=None, repeats=3):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trees = {f"Revision {against}": unpack_revision(str(against), folder / "revision")} if against else {}
        trees["This version"] = ROOT
        keys = [f"--{key}={multiply(Path(data, 'luna16', file), folder / file)}" for key, file in FILES.items()]
        rounds = [[score(tree, keys, folder) for tree in trees.values()] for _ in range(repeats)]
    for version, own in zip(trees, zip(*rounds, strict=True), strict=True):
        print(f"{version}: {statistics.median(seconds for seconds, _ in own):.1f} s, CPM {own[0][1]:.6f}")


if __name__ == "__main__":
    fire.Fire(main)
