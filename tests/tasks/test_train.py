import json

import numpy as np
import pytest

from lungdet.detector.weights import load_network
from lungdet.identities import text_hash
from lungdet.labels.leakage import knows
from tests.running import SHIPPED, edited_list, read_csv, read_json, run

pytestmark = pytest.mark.usefixtures("blank_charts")


def test_no_fold_learns_from_the_patients_that_it_is_scored_on(tiny, tmp_path):
    names = [f"phantom-0{n}" for n in range(8)]
    votes = np.pad(np.ones((5, 5, 5), np.uint8), 4)
    (library := tmp_path / "library").mkdir()
    (library / "nodules.csv").write_text(
        "name,patient,pixel_mm,dz_mm\n" + "".join(f"n,{p},1,1\n" for p in [*names, "x"])
    )
    np.savez(library / "nodules.npz", **{"n/hu": np.where(votes, 0, -850), "n/votes": votes})
    run("train", tiny, folds=2, library=str(library), mining_interval=1, weights=str(SHIPPED))

    seen = [load_network(tmp_path / f"models/fold-{n}/model.pt").recipe.patients for n in (1, 2)]
    assert [sum(knows(fold, [text_hash(name)]) for fold in seen) for name in [*names, "x"]] == [1] * 5 + [0] * 3 + [2]
    metrics = read_json(tmp_path / "eval/metrics.json")
    assert (metrics["scans"], metrics["nodules"], metrics["leakage"]["patients"]) == (5, 16, 0)
    assert sorted(row["scan_id"] for row in read_csv(tmp_path / "eval/scans.csv")) == names[:5]


def test_a_spreadsheet_needs_no_list_and_evaluation_takes_the_test_set(tiny, phantoms, tmp_path):
    entries = [entry for section in read_json(phantoms).values() for entry in section]
    rows = [";".join([entry["image"], *map(str, box[:4])]) for entry in entries for box in entry["box"]]
    (tmp_path / "nodules.csv").write_text("\n".join(["File;x;y;z;Diameter", *rows]))
    keys = {"dataset_dir": str(phantoms.parent), "annotations": str(tmp_path / "nodules.csv")}
    run("train", tiny | keys, data_list_file_path=None, weights=str(SHIPPED))
    run("evaluate", keys, bundle_root=str(tmp_path))
    metrics = read_json(tmp_path / "eval/metrics.json")
    assert (metrics["scans"], metrics["leakage"]["patients"]) == (2, 0)
    split = read_json(tmp_path / "models/split.json")
    assert len(split["training"]) == 6

    keys |= {"data_list_file_path": None}
    with pytest.raises(SystemExit, match="a run with other seed"):
        run("train", tiny | keys, weights=str(SHIPPED), resume=True, seed=1)
    assert read_json(tmp_path / "models/split.json") == split
    (tmp_path / "nodules.csv").write_text("\n".join(["File;x;y;z;Diameter", *rows, "mistyped;0;0;0;5"]))
    with pytest.raises(SystemExit, match="would falsify the figures"):
        run("train", tiny | keys, folds=2)


def test_evaluating_on_training_patients_is_flagged(tiny, phantoms, tmp_path):
    run("train", tiny, weights=str(SHIPPED), second_stage=False, epochs=1, steps_per_epoch=1)
    path = edited_list(phantoms, tmp_path, lambda content: content["validation"].append(content["training"][0]))
    run("evaluate", bundle_root=str(tmp_path), data_list_file_path=path, measurement=False)
    assert read_json(tmp_path / "eval/metrics.json")["leakage"] == {"patients": 1, "scans": ["phantom-00"]}


@pytest.mark.parametrize(
    ("preset", "architecture"), [("quick", "compact"), ("shipped", "compact"), ("zoo", "resnet50")]
)
def test_each_preset_trains(tiny, tmp_path, preset, architecture):
    run("train", tiny, preset=preset, epochs=1, steps_per_epoch=2, batch_size=1, patch_size=[16] * 3, val_share=0)
    assert load_network(tmp_path / "models/model.pt").recipe.architecture == architecture


@pytest.mark.long
def test_the_demo_learns_to_find_nodules(tmp_path):
    run("demo", output_dir=str(tmp_path))
    assert read_json(tmp_path / "evaluate/metrics.json")["sensitivity"][3] >= 0.9
    assert read_json(tmp_path / "detect/detections.json")[0]["status"] == "ok"


def test_a_fold_that_stops_leaves_the_results_of_the_others(tiny, tmp_path):
    handler = {"_target_": "tests.custom_parts.StopInFolder", "output_dir": "@output_dir", "name": "fold-1"}
    (tmp_path / "stop.json").write_text(json.dumps({"+train#handlers": [handler]}))
    with pytest.raises(SystemExit, match=r"1 of 2 folds stopped.*Fold 1: stopped on purpose"):
        run("train", tiny, folds=2, weights=str(SHIPPED), second_stage=False, preset=str(tmp_path / "stop.json"))
    metrics = read_json(tmp_path / "eval/metrics.json")
    assert (metrics["statuses"]["failed"], metrics["statuses"]["ok"]) == (3, 2)
    assert metrics["found"] > 0
