"""The CPU time of each stage of a scan, on one thread. Prints a Markdown table.

python -m benchmarks.stages DATA [--precision fp32,bf16]
"""

import logging
import os
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import fire

from benchmarks.cohort import packed_series, write_cohort

REPEATS = 5
STAGES = {
    "Finding the series, and its headers": "lungdet.tasks.detect:cases_to_detect",
    "Reading": "lungdet.cohort.loading:read_scan",
    "Of that, the plausibility checks": "lungdet.anatomy.reading:check_plausibility",
    "Finding the lungs, and resampling": "lungdet.cohort.loading:preprocess",
    "The detector": "lungdet.pipeline.search:Search.run_detector",
    "The second stage": "lungdet.pipeline.search:Search.rescore",
    "Measuring the findings": "lungdet.measurement.findings:FindingMeasurer.detected",
    "The report's pictures": "lungdet.report.store:PictureStore.take",
}


def timed(function, times):
    def wrapper(*arguments, **options):
        start = time.thread_time()
        result = function(*arguments, **options)
        times.append(time.thread_time() - start)
        return result

    return wrapper


def stage_times(scans, precision, folder):
    """The least seconds of each stage."""
    from lungdet import cli
    from lungdet.scans import dicom

    times = defaultdict(list)
    with ExitStack() as stack:
        for name, place in STAGES.items():
            stack.enter_context(patch(place.replace(":", "."), timed(resolve_name(place), times[name])))
        for _ in range(REPEATS):
            dicom.remembered.clear()  # or only the first run would parse the headers
            cli.run("detect", {"weights": "shipped", "input": scans, "precision": precision, "output_dir": folder})
    return {name: min(seconds) for name, seconds in times.items()}


def main(data, precision=("fp32", "bf16")):
    os.environ |= {"OMP_NUM_THREADS": "1", "THP_MEM_ALLOC_ENABLE": "1"}  # before torch is imported
    logging.disable(logging.INFO)
    precisions = [precision] if isinstance(precision, str) else precision
    with tempfile.TemporaryDirectory() as name:
        write_cohort(packed_series(data), Path(name, "scans"), 1)
        columns = [stage_times(f"{name}/scans", one, f"{name}/found") for one in precisions]
    print(f"| CPU seconds, least of {REPEATS} |", *(f"{one} |" for one in precisions))
    print("|---" * (1 + len(columns)) + "|")
    for stage in STAGES:
        print(f"| {stage} |", *(f"{column[stage]:.2f} |" for column in columns))


if __name__ == "__main__":
    fire.Fire(main)
