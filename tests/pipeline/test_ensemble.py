import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.bundle import run as run_bundle

import lungdet
from lungdet.anatomy.profile import scan_profile
from lungdet.detector.detector import Detections
from lungdet.detector.weights import file_sha256, read_weights, save_tensors, with_recipe
from lungdet.geometry import ellipsoid, to_voxels
from lungdet.identities import text_hash
from lungdet.pipeline import search, transforms
from lungdet.pipeline.transforms import load_image
from lungdet.pipeline.weights_files import split_names
from lungdet.records import Event
from lungdet.scans.grid import Grid
from lungdet.scans.phantoms import phantom, save_nifti
from tests.running import ROOT, SHIPPED, events, read_json, run, write_overlay

KEYS = {"precision": "fp32", "device": "cpu", "measurement": False}
BIAS = "classification_head.cls_logits.bias"


@pytest.fixture(scope="module")
def nodules():
    return phantom(1, extent_mm=(94, 74, 60), nodules=2)[1]


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    """No side is a multiple of the stride."""
    save_nifti(phantom(1, extent_mm=(94, 74, 60), nodules=2)[0], path := tmp_path_factory.mktemp("scan") / "a.nii")
    return path


@pytest.fixture
def member(tmp_path):
    """Writes the shipped detector, with `shift` added to its logits and with changes to its recipe."""

    def write(name, shift=0.0, **changes):
        weights = read_weights(SHIPPED)
        state = weights.state | {BIAS: weights.state[BIAS] + shift}
        save_tensors(tmp_path / name, with_recipe(state, replace(weights.recipe, **changes)))
        return tmp_path / name

    return write


def detect(weights, scan, **keys):
    return lungdet.load_model(weights, **KEYS | keys).detect(scan)


def assert_same_findings(result, expected):
    assert len(expected.findings) >= 2
    np.testing.assert_equal(vars(result.findings), vars(expected.findings))


def calls_of(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **keys: calls.append(args) or function(*args, **keys))
    return calls


def test_a_model_with_itself_gives_that_models_result_and_runs_its_second_stage_once(scan, monkeypatch):
    alone, together = (
        lungdet.load_model(weights, precision="fp32") for weights in (SHIPPED, ["shipped", SHIPPED, SHIPPED])
    )
    expected, stages = alone.detect(scan), calls_of(monkeypatch, search, "apply_second_stage")
    result = together.detect(scan)
    assert_same_findings(result, expected)
    assert (together.threshold, result.events, result.rows()) == (alone.threshold, expected.events, expected.rows())
    assert expected.rows()[0]["volume_mm3"] > 0
    assert len(stages) == 1


def test_members_on_other_grids_vote_with_their_own_scores(member, scan, nodules, monkeypatch):
    coarser = {"spacing_mm": (1.1, 1.1, 1.25)}
    files = [member("a.pt", -0.5, threshold=0.2), member("b.pt", 1, threshold=0.4, **coarser)]
    files.append(member("c.pt", 0.5, threshold=0.9, window_hu=(-1000, 200), **coarser))

    def at_nodules(found):
        return found[np.linalg.norm(found.centres - nodules.centres[:, None], axis=2).argmin(1)]

    own = [at_nodules(detect(file, scan).findings) for file in files]
    model, grids = lungdet.load_model(files, **KEYS), calls_of(monkeypatch, transforms, "to_volume")
    result = model.detect(scan)
    assert len(grids) == 2
    assert (result.status, model.threshold) == ("ok", pytest.approx(0.5))
    fused = at_nodules(result.findings)
    np.testing.assert_allclose(fused.scores, np.mean([found.scores for found in own], 0), atol=1e-5)
    boxes = np.array([found.boxes[:, :3] for found in own])
    assert ((boxes.min(0) <= fused.centres) & (fused.centres <= boxes.max(0))).all()
    assert_same_findings(detect(files[::-1], scan), result)


def test_flips_find_a_ball_that_is_central_exactly_there(member):
    shape, centre = (45, 38, 30), np.array([22, 18.5, 14.5])
    hu = np.where(ellipsoid(shape, centre, np.full(3, 4.5)), 30, -850)
    plain, flipped = (
        lungdet.load_model(member("a.pt"), flips=flips, **KEYS).detect(hu, np.eye(4)).findings
        for flips in (False, True)
    )
    assert np.abs(flipped.centres[0] - centre).max() < 0.1 < np.abs(plain.centres[0] - centre).max()
    assert flipped.scores[0] == pytest.approx(plain.scores[0], abs=1e-5)  # every pass sees the same image


def test_a_degenerate_member_is_logged_and_left_out(member, scan, tmp_path):
    good, broken = member("Smith/a.pt"), member("Jones/b.pt", math.nan, threshold=0.01)
    keys = KEYS | {"output_dir": tmp_path / "out", "pseudonyms": tmp_path / "key.json"}
    run("detect", keys, input=scan, weights=f"{broken},{good}")
    (entry,), about = read_json(tmp_path / "out/detections.json"), read_json(tmp_path / "out/run.json")
    assert (entry["status"], entry["box"]) == ("recovered", detect(good, scan).findings.boxes.tolist())
    (event,) = events(tmp_path / "out", "member_left_out")
    assert event["message"].startswith("Member 1 of 2 (b.pt) was left out of the ensemble. The weights hold NaN")
    assert about["settings"]["threshold"] == read_weights(good).recipe.threshold
    assert [one["weights_sha256"] for one in about["members"]] == [file_sha256(broken), file_sha256(good)]
    assert file_sha256(good) in (tmp_path / "out/report.html").read_text()
    written = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert b"Smith" not in written
    assert b"Jones" not in written


def test_a_member_without_a_threshold_counts_as_zero(member):
    files = [member("a.pt", threshold=None), member("b.pt", threshold=0.6)]
    assert [lungdet.load_model(weights, **KEYS).threshold for weights in (files, files[:1] * 2)] == [0.3, None]


def test_a_scan_is_degenerate_if_every_member_is(member, scan):
    result = detect([member("a.pt", math.nan), member("b.pt", nothing_learnt=True), member("c.pt", math.nan)], scan)
    assert result.status == "degenerate"
    assert [event.kind for event in result.events if event.is_error] == ["nonfinite_weights", "nothing_learnt"]


def test_resume_runs_a_scan_again_for_other_members_for_flips_and_after_a_failure(member, scan, tmp_path, monkeypatch):
    a, b = member("a.pt"), member("b.pt", -1)
    passes, failures = [], [MemoryError("full")]

    def one_pass(self, volume):
        passes.append(volume)
        if failures:
            raise failures.pop()
        return Detections(torch.zeros(0, 6), torch.zeros(0), torch.zeros(0, dtype=torch.long), ())

    def resumed(**keys):
        passes.clear()
        run("detect", KEYS | keys, input=scan, weights=f"{a},{b}", output_dir=tmp_path / "out", resume=True)
        return len(passes), read_json(tmp_path / "out/detections.json")[0]["status"]

    monkeypatch.setattr(search.Search, "run_one_pass", one_pass)
    assert [resumed(), resumed(), resumed(), resumed(flips=True)] == [
        (2, "recovered"),
        (2, "ok"),
        (0, "ok"),
        (16, "ok"),
    ]
    member("b.pt", -2)
    assert resumed() == (2, "ok")


def test_an_opacity_is_reported_once_and_an_outvoted_mass_is_not_lost(member, scan, tmp_path, monkeypatch):
    other = torch.load(SHIPPED)
    name = next(name for name in other if name.startswith("second_stage.classifiers"))
    torch.save(other | {name: other[name] * 0.5}, tmp_path / "other.pt")
    volumes_ml, centre = [60, 64], [50, 60, 70]

    def second_stage(stage, volume, found, *_):
        details = {"volume_ml": volumes_ml.pop(), "centre_mm": [200, 0, len(volumes_ml)]}
        mass = torch.from_numpy(to_voxels(np.array([[*centre, 40, 40, 40]]), volume.affine)).float()
        warning = Event("unexplained_opacity", str(details), details=details)
        return Detections(mass, torch.tensor([0.95]), torch.tensor([0]), (warning,))

    monkeypatch.setattr(search, "apply_second_stage", second_stage)
    result = detect([SHIPPED, tmp_path / "other.pt", member("a.pt")], scan, threshold=0.8)
    opacities = [event.details for event in result.events if event.kind == "unexplained_opacity"]
    assert opacities == [{"volume_ml": 64, "centre_mm": [200, 0, 1]}, {"volume_ml": 34, "centre_mm": centre}]


def test_leakage_is_judged_against_every_member(member, phantoms, tmp_path):
    files = [member(f"{n}.pt", patients=(text_hash(f"phantom-0{n}"),)) for n in (5, 7)]
    overlay = write_overlay(tmp_path, {"weights": list(map(str, files))})
    configs = [str(ROOT / "configs" / name) for name in ("train.json", "evaluate.json")]
    run_bundle(config_file=[*configs, overlay], data_list_file_path=str(phantoms), output_dir=str(tmp_path), **KEYS)
    assert read_json(tmp_path / "metrics.json")["leakage"]["scans"] == ["phantom-05", "phantom-07"]


def test_each_member_gets_its_own_copy_of_a_custom_network(member, scan, tmp_path):
    wrapper = {"_target_": "tests.custom_parts.Wrapper", "inner": "@network_def", "shift": 1}
    files = [member("a.pt"), member("b.pt", -1, spacing_mm=(1.2, 1.2, 1.2))]
    result = detect(files, scan, preset=write_overlay(tmp_path, {"network": wrapper}))
    expected = detect([member("c.pt", 1), member("d.pt", spacing_mm=(1.2, 1.2, 1.2))], scan)
    assert len(expected.findings) >= 2
    np.testing.assert_allclose(result.findings.scores[:2], expected.findings.scores[:2], atol=1e-4)
    np.testing.assert_allclose(result.findings.boxes[:2], expected.findings.boxes[:2], atol=1e-2)
    unet = write_overlay(tmp_path, {"feature_extractor": {"_target_": "tests.custom_parts.SmallUNet"}})
    with pytest.raises(lungdet.LungdetError, match="does not fit the SmallUNet"):
        lungdet.load_model(files, preset=unet)


def test_monai_labels_parts_run_the_ensemble(member, scan):
    files = [member("a.pt"), member("b.pt", 0.5, spacing_mm=(1.2, 1.2, 1.2))]
    parser = ConfigParser(read_json(ROOT / "configs/inference.json") | KEYS | {"weights": list(map(str, files))})
    _, prepare, detector = map(parser.get_parsed_content, ("network_def", "preprocessing", "detector"))
    (shown,) = detector(prepare({"image": str(scan)})["image"][None])
    found = detect(files, scan).findings
    expected = found[found.scores >= read_weights(SHIPPED).recipe.threshold]
    assert len(expected) >= 2
    np.testing.assert_allclose(shown["box"], expected.boxes, atol=0.5)
    np.testing.assert_allclose(shown["label_scores"], expected.scores, atol=0.03)


def test_members_that_do_not_go_together_are_refused(member, tmp_path):
    with pytest.raises(lungdet.LungdetError, match=r"a\.pt has the classes nodule, but .*b\.pt has cyst"):
        lungdet.load_model([member("a.pt"), member("b.pt", classes=("cyst",))])
    with pytest.raises(lungdet.LungdetError, match=r"absent\.pt does not exist"):
        lungdet.load_model([tmp_path / "a.pt", tmp_path / "absent.pt"])
    stock = write_overlay(tmp_path, {"preprocessing": {"_target_": "LoadImaged", "keys": "image"}})
    with pytest.raises(lungdet.LungdetError, match="different intensity windows"):
        lungdet.load_model([tmp_path / "a.pt", member("b.pt", window_hu=(-900, 0))], preset=stock)


def test_members_for_other_scans_cannot_outvote_one_for_lungs(member, scan):
    image = load_image(scan)[1]
    profile = scan_profile(image.hu, Grid(image.hu.shape, image.affine))
    lungs, other = member("a.pt"), member("b.pt", domain="other", profile=profile)
    with pytest.raises(lungdet.LungdetError, match=r"a\.pt is for human chests, but .*b\.pt is for other scans"):
        lungdet.load_model([other, lungs, other])
    with pytest.raises(lungdet.LungdetError, match=r"a\.pt has voxels .* over 4 times those of .*c\.pt"):
        lungdet.load_model([member("c.pt", spacing_mm=(1, 0.2, 1)), lungs])
    assert detect([other, other], scan).status == "ok"


def test_a_second_stage_is_only_for_lung_nodules(member):
    with pytest.raises(lungdet.LungdetError, match=r"would discard the findings of .*a\.pt, whose domain is chest"):
        lungdet.load_model(member("a.pt", domain="chest"), second_stage="shipped")


def test_a_comma_separates_files_unless_a_name_holds_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.pt", "lr 1,2.pt"):
        shutil.copy(__file__, name)
    names = ["lr 1,2.pt", "shipped", "a.pt"]
    assert split_names("lr 1,2.pt") == names[:1]
    for text in (",".join(names), ", ".join(names), json.dumps(names), str(tuple(names)), f"[{','.join(names)}]"):
        assert split_names(text) == names
    with pytest.raises(lungdet.LungdetError, match="an empty name"):
        split_names("a.pt,")
