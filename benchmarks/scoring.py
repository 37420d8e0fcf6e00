"""Time the scoring of DeepLung's LUNA16 marks, with intervals, and of ten times as many.

    python -m benchmarks.scoring ../shared/data/luna16

Only 100 marks a scan count, so the larger set is ten copies of every scan. Each copy's scores are nudged, which gives
the curve ten times the points too. The time covers reading, scoring and writing every file, but not imports.
"""

import argparse
import csv
import json
import logging
import tempfile
import time
from pathlib import Path

import lungdet.report.charts  # noqa: F401 (matplotlib belongs to start-up)
from lungdet.tasks.score import score

FILES = {
    "predictions": "deeplung_submission.csv",
    "annotations": "annotations.csv",
    "excluded": "annotations_excluded.csv",
    "scans": "seriesuids.csv",
}


def multiply(source: Path, target: Path, copies: int) -> Path:
    rows = list(csv.reader(source.read_text().splitlines()))
    header = rows.pop(0) if rows[0][0] == "seriesuid" else []
    with target.open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(header)
        for copy in range(copies):
            for name, *values in rows:
                if "probability" in header:
                    values[-1] = repr(float(values[-1]) - copy * 1e-12)
                writer.writerow([f"{name}.{copy}", *values])
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("luna16", type=Path, help=f"a folder with {', '.join(FILES.values())}")
    luna16 = parser.parse_args().luna16
    logging.disable(logging.WARNING)
    print("| Scans | Marks | CPM | Seconds |\n|---|---|---|---|")
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            paths = {key: multiply(luna16 / file, folder / file, copies) for key, file in FILES.items()}
            start = time.perf_counter()
            score(**paths, cases=None, compare=None, output_dir=folder, seed=0, threshold=None)
            seconds = time.perf_counter() - start
            m = json.loads((folder / "metrics.json").read_text())
        print(f"| {m['scans']:,} | {sum(m['marks'].values()):,} | {m['cpm']:.6f} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
