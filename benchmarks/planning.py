"""Planned against fixed spacing, window, anchors and patch, on three kinds of generated data.

python -m benchmarks.planning [--epochs N] [--folder DIR] [KIND ...]

Each run gets only the data and its length. The fixed runs keep the planned domain: as lung nodules, the first two
kinds are refused.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.other_scans import KINDS, write_data
from lungdet.planning.description import sides_text
from lungdet.scoring.froc import RATES

FIXED = ("--spacing=1", "--window_hu=-1024,400", "--anchors=4,6,9,13,19,28", "--patch_size=64,64,64")
TRAINING_SCANS, TEST_SCANS = 16, 16


def lungdet(task: str, folder: Path, *keys: object) -> tuple[bool, float]:
    """Whether the task succeeded, and its CPU seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "lungdet", task, "--ckpt_dir", folder, "--output_dir", folder / task, *keys]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        print(done.stderr.splitlines()[-1], file=sys.stderr)
    return not done.returncode, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def row(data_list: Path, folder: Path, epochs: int, keys: tuple[str, ...]) -> str:
    data = ("--data_list_file_path", data_list)
    _, training = lungdet("train", folder, *data, "--epochs", epochs, "--cache_dir", folder / "cache", *keys)
    evaluated, seconds = lungdet("evaluate", folder, *data)
    if not evaluated:
        return "no result"
    metrics, run = (json.loads((folder / "evaluate" / name).read_text()) for name in ("metrics.json", "run.json"))
    plan, sensitivity = run["plan"], metrics["sensitivity"][RATES.index(1)]
    cells = (
        sides_text(plan["spacing_mm"]),
        "{:g} to {:g}".format(*plan["window_hu"]),
        f"{plan['coverage']:.0%}",
        f"{sensitivity:.2f} of {metrics['nodules']}",
        f"{metrics['cpm']:.2f}",
        f"{error['median_absolute']:.1f}" if (error := metrics["diameter_error_mm"]) else "",
        f"{training:.0f}",
        f"{seconds:.0f}",
    )
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=", ".join(KINDS))
    parser.add_argument("--epochs", type=int, default=12, help="of 25 steps")
    parser.add_argument("--folder", type=Path, help="keep the data and the runs here")
    parser.add_argument("--plans", nargs="+", choices=("planned", "fixed"), default=("planned", "fixed"))
    arguments = parser.parse_args()
    titles = ["Data", "Plan", "Spacing, mm", "Window, HU", "Covered", "Sensitivity at 1 false positive a scan", "CPM"]
    titles += ["Median error in diameter, mm", "Training, CPU s", "Evaluation, CPU s"]
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    with tempfile.TemporaryDirectory() as scratch:
        for kind in arguments.kinds:
            folder = (arguments.folder or Path(scratch)) / kind
            data_list = write_data(KINDS[kind], folder / "data", training=TRAINING_SCANS, test=TEST_SCANS)
            for plan in arguments.plans:
                cells = row(data_list, folder / plan, arguments.epochs, FIXED if plan == "fixed" else ())
                print(f"| {kind} | {plan} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
