"""Plans for generated scans, and what the tasks do with them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import lungdet
from benchmarks.other_scans import KINDS, write_data
from lungdet.anatomy.reading import checked_scan, read_scan
from lungdet.detector.recipe import DEFAULT_RECIPE
from lungdet.detector.weights import read_weights
from lungdet.errors import LungdetError
from lungdet.labels.common import LabelOptions
from lungdet.labels.datalist import cases_from_entries
from lungdet.planning.description import describe_plan
from lungdet.planning.survey import survey
from lungdet.records import Source
from lungdet.scans.phantoms import save_nifti
from tests.planning.test_rules import changed, plan
from tests.running import build_trainer, edited_list, events, identical, read_csv, read_json, run, weights_of

pytestmark = pytest.mark.usefixtures("blank_charts")
BRIEF = {"device": "cpu", "epochs": 2, "steps_per_epoch": 2, "batch_size": 1, "patch_size": [24] * 3, "val_share": 0}
BRIEF["precision"] = "fp32"  # after so few steps the scores differ by less than bf16 resolves


def cases_of(data_list):
    return cases_from_entries(read_json(data_list)["training"], data_list.parent, LabelOptions())


@pytest.fixture(scope="module")
def mice(tmp_path_factory):
    return write_data(KINDS["micro_ct"], tmp_path_factory.mktemp("mice"), training=2, test=1)


@pytest.fixture(scope="module")
def trained(mice, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run("train", BRIEF, data_list_file_path=str(mice), bundle_root=str(folder))
    return folder


@pytest.fixture(scope="module")
def mouse(mice):
    return read_scan(Source("mouse", mice.parent / "scan-100.nii"))


def test_the_plan_for_micro_ct(mice):
    recipe = plan(survey(cases_of(mice)))
    assert (recipe.domain, changed(recipe)) == ("other", {"domain", "spacing", "anchors"})
    assert np.allclose(recipe.spacing_mm, 0.12, atol=0.04)
    assert 0.3 < np.min(recipe.anchors_mm) < np.max(recipe.anchors_mm) < 2.5


@pytest.fixture(scope="module")
def abdomens(tmp_path_factory):
    return write_data(KINDS["large_lesions"], tmp_path_factory.mktemp("abdomens"), training=2, test=0)


@pytest.mark.parametrize(("precision", "allowed"), [("fp32", set()), ("auto", {"precision_rerun"})])
def test_a_scan_that_an_offset_moves_out_of_a_narrow_window_is_degenerate(abdomens, tmp_path, precision, allowed):
    run("train", BRIEF, data_list_file_path=str(abdomens), bundle_root=str(tmp_path), precision=precision)
    model, scan = lungdet.load_model(tmp_path / "models/model.pt", precision=precision), KINDS["large_lesions"](7)[0]
    assert {event.kind for event in model.detect(scan.hu, scan.affine).events} <= allowed
    shifted = model.detect(scan.hu - 180, scan.affine)
    assert (shifted.status, shifted.events[0].kind) == ("degenerate", "outside_window")


def test_labels_without_a_size_are_refused_at_another_scale(mice, tmp_path):
    (tmp_path / "points.csv").write_text(
        "seriesuid,coordX,coordY,coordZ\nscan-00,{},{},{}\n".format(*cases_of(mice)[0].nodules.centres[0])
    )
    keys = {"dataset_dir": str(mice.parent), "annotations": str(tmp_path / "points.csv"), "output_dir": str(tmp_path)}
    with pytest.raises(SystemExit, match="labels without a size"):
        run("check", keys, test_share=0)


def test_the_plan_for_large_lesions(abdomens):
    recipe = plan(survey(cases_of(abdomens)))
    assert (recipe.domain, changed(recipe) - {"patch_size"}) == ("other", {"domain", "spacing", "window_hu", "anchors"})
    assert np.allclose(recipe.spacing_mm, 3.5, atol=1)
    assert -100 < recipe.window_hu[0] < 0 < 100 < recipe.window_hu[1] < 200
    assert 25 < np.min(recipe.anchors_mm) < np.max(recipe.anchors_mm) < 130


def test_the_plan_for_thick_slices(tmp_path):
    recipe = plan(survey(cases_of(write_data(KINDS["thick_slices"], tmp_path, training=1, test=0))))
    assert (recipe.domain, changed(recipe)) == ("lung_nodules", {"spacing", "anchors"})
    assert recipe.spacing_mm[:2] == (1, 1)
    assert 1.5 <= recipe.spacing_mm[2] <= 2.5
    assert np.allclose(np.array(recipe.anchors_mm)[:, 2] / np.array(recipe.anchors_mm)[:, 0], 1, atol=0.15)


@pytest.mark.parametrize("folder", ["scans", "luna_cubes"])
def test_real_chests_and_cubes_keep_the_defaults(real_data, folder):
    recipe = plan(survey(cases_of(real_data / folder / "datalist.json")[:40]))
    assert changed(recipe) == set()


def test_the_weights_the_log_and_both_reports_have_the_plan(mice, trained, tmp_path):
    recipe = read_weights(trained / "models/model.pt").recipe
    assert (recipe.domain, recipe.origin("spacing"), recipe.coverage) == ("other", "planned", 1)
    assert [event["kind"] for event in events(trained / "eval")] == ["not_lung_nodules"]
    run("check", data_list_file_path=str(mice), output_dir=str(tmp_path))
    for folder in (trained / "eval", tmp_path):
        for text in ((folder / name).read_text() for name in ("lungdet.log", "report.html")):
            assert f"{recipe.spacing_mm[2]:g} mm" in text
            assert "as in micro-CT" in text
            assert "anchors cover 100%" in text


def test_detection_assumes_no_lungs(mice, trained, tmp_path):
    keys = {
        "input": str(mice.parent / "scan-100.nii"),
        "ckpt_dir": str(trained / "models"),
        "output_dir": str(tmp_path),
        "precision": "fp32",
    }
    run("detect", keys)
    assert [(row["status"], row["warnings"]) for row in read_csv(tmp_path / "findings.csv")][:1] == [("ok", "")]
    automatic = lungdet.load_model(trained / "models/model.pt").detect(keys["input"])
    assert {event.kind for event in automatic.events} <= {"precision_rerun"}
    about = read_json(tmp_path / "run.json")
    assert (about["plan"]["domain"], about["measurement"], about["settings"]["crop_to_lungs"]) == (
        "other",
        "off",
        False,
    )
    with pytest.raises(SystemExit, match=r"not for lung nodules.*--measurement shipped"):
        run("detect", keys, export="masks")


def test_evaluation_plans_nothing(mice, trained, tmp_path):
    run("evaluate", data_list_file_path=str(mice), ckpt_dir=str(trained / "models"), output_dir=str(tmp_path))
    assert read_json(tmp_path / "run.json")["plan"] == describe_plan(read_weights(trained / "models/model.pt").recipe)
    assert "Window of the plan (L -312, W 1424)" in (tmp_path / "report.html").read_text()


def spoilt(scan, how):
    hu, affine = scan.hu.copy(), scan.affine
    if how == "blank":
        hu[:, :, 30:40] = -1024
    elif how == "truncated":
        hu[:, :, 40:] = 0
    elif how == "shuffled":
        hu = hu[:, :, np.random.default_rng(0).permutation(hu.shape[2])]
    elif how == "noisy":
        hu = hu + np.random.default_rng(0).normal(0, 200, hu.shape)
    elif how == "halved":
        hu //= 2
    else:
        affine = np.diag([how, how, how, 1]) @ affine
    return hu, affine


@pytest.mark.parametrize(
    ("how", "kind", "status"),
    [
        (10, "odd_spacing", "degenerate"),
        (3, "unusual_size", "ok"),
        ("blank", "blank_slices", "degenerate"),
        ("truncated", "blank_slices", "degenerate"),
        ("shuffled", "slice_order", "degenerate"),
        ("halved", "odd_intensities", "degenerate"),
        ("noisy", "heavy_noise", "ok"),
    ],
)
def test_a_scan_unlike_the_training_scans_is_flagged(trained, mouse, how, kind, status):
    profile = read_weights(trained / "models/model.pt").recipe.profile
    found = checked_scan(*spoilt(mouse, how), "a", profile).events
    assert (kind, status) in [(event.kind, event.status) for event in found]


def test_one_scan_in_the_wrong_unit_neither_shapes_the_plan_nor_is_trained_on(mice, mouse, tmp_path):
    save_nifti(replace(mouse, affine=spoilt(mouse, 5)[1]), tmp_path / "odd.nii")
    box = [[5 * value for value in read_json(mice)["validation"][0]["box"][0]]]
    entry = {"image": str(tmp_path / "odd.nii"), "box": box}
    data_list = edited_list(mice, tmp_path, lambda content: content["training"].append(entry))
    trainer = build_trainer(BRIEF, data_list_file_path=data_list, bundle_root=str(tmp_path))
    assert [case.source.scan_id for case in trainer.dataset.cases] == ["scan-00", "scan-01"]
    assert trainer.network.recipe.profile.voxel_mm[1] < 0.2


def test_lung_weights_catch_a_chest_in_the_wrong_unit_and_warn_of_fine_voxels(mouse):
    assert [(event.kind, event.status) for event in mouse.events] == [("odd_spacing", "degenerate")]
    piece = checked_scan(mouse.hu[30:60, 50:80, 30:60].clip(-900), np.diag([0.18, 0.18, 0.18, 1]), "a")
    assert "fine_voxels" in [event.kind for event in piece.events]


def test_fine_tuning_lung_weights_warns_before_it_refuses_the_scans(mice, tmp_path):
    keys = BRIEF | {"data_list_file_path": str(mice), "bundle_root": str(tmp_path), "weights": "shipped"}
    with pytest.raises(SystemExit, match="training scans are unusable"):
        run("train", keys)
    assert {event["key"] for event in events(tmp_path / "eval", "plan_mismatch")} == {"domain", "spacing", "anchors"}
    run("train", keys, domain="auto", spacing="auto", anchors="0.5,0.8,1.2,1.8")
    assert not events(tmp_path / "eval", "plan_mismatch")
    state = weights_of(tmp_path / "models/model.pt")
    assert len(state["classification_head.cls_logits.bias"]) == len(state["regression_head.bbox_reg.bias"]) / 6 == 2


def test_a_resumed_run_keeps_its_plan_and_refuses_another(mice, tmp_path, monkeypatch):
    keys = BRIEF | {"data_list_file_path": str(mice), "bundle_root": str(tmp_path), "lr_scheduler": None}
    keys["train#trainer#freeze_norm_at"] = 2  # nothing then depends on the run's length
    run("train", keys, ckpt_dir=str(tmp_path / "unbroken"))
    run("train", keys, epochs=1)
    monkeypatch.setattr("lungdet.planning.anchors._SCALES", (1.0, 2.0))  # as a later release might
    with pytest.raises(SystemExit, match="a run with other spacing"):
        run("train", keys, resume=True, spacing=0.2)
    run("train", keys, resume=True)
    assert identical(torch.load(tmp_path / "models/model.pt"), torch.load(tmp_path / "unbroken/model.pt"))


def test_the_test_set_shapes_no_plan(tiny, phantoms, tmp_path):
    def enlarge(content):
        for entry in content["validation"]:
            entry["box"] = [[*box[:3], 70, 70, 70] for box in entry["box"]] * 10
            del entry["label"]

    recipe = build_trainer(tiny, data_list_file_path=edited_list(phantoms, tmp_path, enlarge)).network.recipe
    assert recipe.other_plan_than(DEFAULT_RECIPE) == []


def test_a_custom_network_gets_the_planned_anchors_on_its_own_levels(mice, trained, tmp_path):
    keys = BRIEF | {"data_list_file_path": str(mice), "bundle_root": str(tmp_path)}
    keys |= {"feature_extractor": {"_target_": "tests.custom_parts.SmallUNet"}}
    recipe, built_in = build_trainer(keys).network.recipe, read_weights(trained / "models/model.pt").recipe
    assert recipe.strides != built_in.strides
    assert np.allclose(np.array(recipe.anchors_mm)[[0, -1]], np.array(built_in.anchors_mm)[[0, -1]])


def test_anchors_that_the_levels_cannot_share_and_a_library_for_other_lesions_are_refused(tiny):
    for task in ("check", "train"):
        with pytest.raises(SystemExit, match="anchors has 3 sizes, but the network has 2 levels"):
            run(task, tiny, anchors="4,8,16")
    with pytest.raises(SystemExit, match="A library holds lung nodules, but domain is chest"):
        run("train", tiny, domain="chest", library=tiny["bundle_root"])


def test_a_stock_loader_gives_a_bare_network_the_plan_and_cannot_change_that_of_a_trainer(trained, tiny):
    state, network = torch.load(trained / "models/model.pt"), lungdet.RetinaNet(DEFAULT_RECIPE)
    network.load_state_dict(state)
    assert network.recipe.other_plan_than(read_weights(trained / "models/model.pt").recipe) == []
    with pytest.raises(LungdetError, match="trained with other domain, spacing, anchors"):
        build_trainer(tiny).network.load_state_dict(state)


def test_a_reference_to_a_planned_key_gives_the_value_in_use(mice, trained, tmp_path):
    keys = BRIEF | {"data_list_file_path": str(mice), "bundle_root": str(tmp_path), "spacing": "auto"}
    trainer = build_trainer(keys | {"train#trainer#max_gradient_norm": "$@spacing[2]"})
    assert trainer.optimization.max_gradient_norm == read_weights(trained / "models/model.pt").recipe.spacing_mm[2]
