"""The host's CPU time for one default training batch on a GPU, beside a git revision's. It needs no GPU.

python -m benchmarks.batches DATA [--against REVISION] [--steps 200]
"""

import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import fire

from benchmarks.cohort import ROOT, unpack_revision

# It runs in either tree, and makes the batch of each step that it reads.
PROGRAM = """
import json, sys, time
import lungdet, torch
from monai.bundle import ConfigWorkflow
torch.set_num_threads(1)
workflow = ConfigWorkflow("configs/train.json", workflow_type="train", logging_file=False, **json.loads(sys.argv[1]))
workflow.initialize()
dataset = workflow.parser.get_parsed_content("train#dataset")
dataset.for_gpu()
for line in sys.stdin:
    start = time.process_time()
    dataset[int(line)]
    print("seconds", time.process_time() - start, flush=True)
"""
WARM_UP_STEPS = 5


def seconds(process, step):
    print(step, file=process.stdin, flush=True)
    return next(float(line.split()[1]) for line in process.stdout if line.startswith("seconds "))


def main(data, against=None, steps=200):
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        trees = {f"Revision {against}": unpack_revision(str(against), folder / "revision")} if against else {}
        trees["This version"] = ROOT
        processes = []
        for index, tree in enumerate(trees.values()):
            keys = {"data_list_file_path": str(Path(data, "scans", "datalist.json").absolute()), "val_share": 0}
            keys |= {"bundle_root": str(folder / str(index)), "cache_dir": str(folder / f"cache{index}")}
            command = [sys.executable, "-c", PROGRAM, json.dumps(keys)]
            process = subprocess.Popen(command, cwd=tree, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
        # In turns, so that a change in the machine's load affects both alike.
        rounds = [[seconds(process, step) for process in processes] for step in range(WARM_UP_STEPS + steps)]
    means = [1000 * statistics.fmean(own) for own in zip(*rounds[WARM_UP_STEPS:], strict=True)]
    for version, mean in zip(trees, means, strict=True):
        print(f"{version}: {mean:.1f} ms, {mean / means[0]:.2f} times the first")


if __name__ == "__main__":
    fire.Fire(main)
