"""The CPU time that a loader worker takes for one training batch, beside that of another checkout.

python -m benchmarks.batches --data_list_file_path L [--against FOLDER] [--steps 30] [--KEY VALUE ...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

# It runs in either checkout, with that checkout's package and configs.
PROGRAM = """
import json, sys, time, zlib
import lungdet, torch
from monai.bundle import ConfigWorkflow
keys, steps = json.loads(sys.argv[1]), int(sys.argv[2])
torch.set_num_threads(1)
workflow = ConfigWorkflow("configs/train.json", workflow_type="train", logging_file=False, **keys)
workflow.initialize()
dataset = workflow.parser.get_parsed_content("train#dataset")
def timed():
    dataset[steps]
    start = time.process_time()
    batches = [dataset[step] for step in range(steps)]
    return (time.process_time() - start) / steps, batches
seconds, batches = timed()
results = {"for a CPU": seconds, "checksums": [zlib.crc32(batch.images.numpy()) for batch in batches]}
if hasattr(dataset, "for_gpu"):
    dataset.for_gpu()
    results["for a GPU"] = timed()[0]
print(json.dumps(results))
"""


def measure(checkout: Path, keys: dict, steps: int) -> dict:
    command = [sys.executable, "-c", PROGRAM, json.dumps(keys), str(steps)]
    done = subprocess.run(command, cwd=checkout, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--against", type=Path, help="another checkout, such as that of a release")
    parser.add_argument("--steps", type=int, default=30)
    arguments, rest = parser.parse_known_args()
    keys = {name.removeprefix("--"): value for name, value in zip(rest[::2], rest[1::2], strict=True)}
    keys = {name: str(Path(value).resolve()) if Path(value).exists() else value for name, value in keys.items()}
    with tempfile.TemporaryDirectory() as folder:
        keys |= {"bundle_root": folder, "device": "cpu", "val_share": 0}
        ours = measure(Path(__file__).parents[1], keys, arguments.steps)
        theirs = measure(arguments.against, keys, arguments.steps) if arguments.against else None
    if theirs:
        same = sum(a == b for a, b in zip(ours["checksums"], theirs["checksums"], strict=True))
        print(f"{arguments.against}: {theirs['for a CPU']:.3f} s a batch; {same} of {arguments.steps} are bit-equal")
    for name in ("for a CPU", "for a GPU"):
        ratio = f", {theirs['for a CPU'] / ours[name]:.1f} times as fast" if theirs else ""
        print(f"This checkout, {name}: {ours[name]:.3f} s a batch{ratio}")


if __name__ == "__main__":
    main()
