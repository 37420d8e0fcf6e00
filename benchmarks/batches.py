"""The CPU time that a loader worker takes for one training batch, beside that of another checkout.

python -m benchmarks.batches --data_list_file_path L [--against FOLDER] [--steps 30] [--KEY VALUE ...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

# It runs in either checkout, with that checkout's package and configs, and makes the batch of each step that it reads.
PROGRAM = """
import copy, json, sys, time, zlib
import lungdet, torch
from monai.bundle import ConfigWorkflow
torch.set_num_threads(1)
workflow = ConfigWorkflow("configs/train.json", workflow_type="train", logging_file=False, **json.loads(sys.argv[1]))
workflow.initialize()
datasets = {"CPU": workflow.parser.get_parsed_content("train#dataset")}
if hasattr(datasets["CPU"], "for_gpu"):
    datasets["GPU"] = copy.copy(datasets["CPU"])
    datasets["GPU"].for_gpu()
for line in sys.stdin:
    seconds, batches = {}, {}
    for name, dataset in datasets.items():
        start = time.process_time()
        batches[name] = dataset[int(line)]
        seconds[name] = time.process_time() - start
    print("batch", json.dumps([seconds, zlib.crc32(batches["CPU"].images.numpy())]), flush=True)
"""
WARM_UP_STEPS = 3


def make_batch(process: subprocess.Popen, step: int) -> tuple[dict[str, float], int]:
    assert process.stdin
    assert process.stdout
    print(step, file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith("batch "):
            return json.loads(line.removeprefix("batch "))
    raise SystemExit("The batch could not be made. See the error above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--against", type=Path, help="another checkout, such as that of a release")
    parser.add_argument("--steps", type=int, default=30)
    arguments, rest = parser.parse_known_args()
    keys = {name.removeprefix("--"): value for name, value in zip(rest[::2], rest[1::2], strict=True)}
    keys = {name: str(Path(value).resolve()) if Path(value).exists() else value for name, value in keys.items()}
    checkouts = [Path(__file__).parents[1], *filter(None, [arguments.against])]
    totals, equal = [Counter[str]() for _ in checkouts], 0
    with ExitStack() as stack:
        keys |= {"bundle_root": stack.enter_context(tempfile.TemporaryDirectory()), "device": "cpu", "val_share": "0"}
        command, pipe = [sys.executable, "-c", PROGRAM, json.dumps(keys)], subprocess.PIPE
        processes = [
            stack.enter_context(subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, text=True))
            for folder in checkouts
        ]
        for step in range(WARM_UP_STEPS + arguments.steps):  # in turns, so that all meet the same load
            results = [make_batch(process, step) for process in processes]
            if step >= WARM_UP_STEPS:
                equal += results[0][1] == results[-1][1]
                for total, (seconds, _) in zip(totals, results, strict=True):
                    total.update(seconds)
    if arguments.against:
        print(f"{arguments.against}: {totals[1]['CPU'] / arguments.steps:.3f} s a batch.")
        print(f"{equal} of its {arguments.steps} batches are bit-equal to this checkout's for a CPU.")
    for name, seconds in totals[0].items():
        ratio = f", {totals[1]['CPU'] / seconds:.1f} times as fast" if arguments.against else ""
        print(f"This checkout, for a {name}: {seconds / arguments.steps:.3f} s a batch{ratio}.")


if __name__ == "__main__":
    main()
