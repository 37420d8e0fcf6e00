"""The last step of the cards' recipes: copies trained weights into models/.

    python -m benchmarks.ship new/model.pt
    python -m benchmarks.ship new/measurement.pt

It leaves out what holds only in the account and for the files that trained them: the split, the reasons for the plan,
and every trace but those of LIDC-IDRI's public patients. No network changes.
"""

import sys
from dataclasses import replace
from pathlib import Path

from lungdet.detector.weights import file_sha256, read_weights, save_tensors
from lungdet.measurement.weights import SHIPPED, read_measurement_weights
from lungdet.second_stage.stage import SecondStage, weights_entries


def public(traces):
    return tuple(sorted(one for one in traces if ":" not in one))


def main(path):
    target = SHIPPED.with_name(path.name)
    if target == SHIPPED:
        weights = read_measurement_weights(path)
        target.write_bytes(replace(weights, patients=frozenset(public(weights.patients))).to_bytes())
    else:
        weights = read_weights(path)
        stage = SecondStage.from_entries(weights.second_stage, path)
        recipe = replace(weights.recipe, patients=public(weights.recipe.patients))
        recipe = replace(recipe, split=(), decisions=(), coverage=None, patch_size=None)
        save_tensors(target, weights_entries(weights.state, recipe, replace(stage, patients=public(stage.patients))))
    print(target, file_sha256(target))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
