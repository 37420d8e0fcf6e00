"""Training the measurement on masks."""

import itertools
import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.measurement_ellipsoids import CENTRE, drawn
from lungdet.anatomy.reading import read_scan
from lungdet.errors import LungdetError
from lungdet.geometry import ellipsoid, shifted_affine, to_indices, voxel_spacing
from lungdet.identities import patient_hash
from lungdet.labels.leakage import knows
from lungdet.labels.study import Study, load_study
from lungdet.measurement.density import Region, TypeRule
from lungdet.measurement.outlines import volume_mm3
from lungdet.measurement.weights import SHIPPED, read_measurement_weights
from lungdet.records import Case, Findings, Lungs, Outline, Scan, Source
from lungdet.scans.phantoms import save_nifti
from lungdet.tasks import train_measurement
from lungdet.training.measurement import trainer
from lungdet.training.measurement.examples import background, library_examples, nodule_example
from lungdet.training.measurement.intake import split_by_patient
from lungdet.training.measurement.objective import OutlineObjective
from lungdet.training.measurement.textures import fit_type_rule, read_textures
from lungdet.training.measurement.trainer import validate
from tests.running import identical, run

MM = np.eye(3)


@pytest.fixture(scope="module")
def masks(phantoms, tmp_path_factory):
    """The first nodule of each phantom, as a ball."""
    folder, study = tmp_path_factory.mktemp("masks"), load_study(data_list=phantoms)
    for case in (*study.training[:3], study.validation[0]):
        scan, box = read_scan(case.source), case.nodules.boxes[0]
        ball = ellipsoid(scan.hu.shape, to_indices(box[:3], scan.affine), box[3:] / 2 / voxel_spacing(scan.affine))
        save_nifti(Scan(ball.astype(np.uint8), scan.affine), folder / f"{case.source.scan_id}_mask.nii.gz")
    return folder


@pytest.fixture
def keys(phantoms, masks, tmp_path):
    return {"bundle_root": str(tmp_path), "data_list_file_path": str(phantoms), "masks": str(masks), "steps": 1}


def ball(radius, hu, texture=None, margin_mm=8):
    scan = drawn(MM, (0, MM * radius, hu), margin_mm=margin_mm, parts=2)
    return nodule_example(scan, Outline(((scan.hu + 850) / (hu + 850)).clip(0, 1), scan.affine), set(), texture)


def outlined_case(name, patient=None, centres=((0, 0, 0),)):
    source, outline = Source(name, SHIPPED.with_name(name), patient=patient_hash(patient or name)), ball(2, 0).outline
    nodules = Findings.of([(*centre, 6, 6, 6) for centre in centres])
    return Case(source, nodules, outlines=(outline,) * len(centres))


def test_fine_tuning_that_lowers_the_dice_keeps_the_network_that_it_started_from(keys, tmp_path):
    run("train_measurement", keys, learning_rate=0.1)
    shipped, tuned = map(read_measurement_weights, (SHIPPED, tmp_path / "models/measurement.pt"))
    assert identical(shipped.network.state_dict(), tuned.network.state_dict())


def test_fine_tuning_validates_resumes_and_keeps_earlier_weights(keys, phantoms, tmp_path, monkeypatch):
    rising = itertools.count()  # one step helps only by chance
    monkeypatch.setattr(trainer, "validate", lambda *given: (next(rising), validate(*given)[1]))
    (path := tmp_path / "models" / "measurement.pt").parent.mkdir()
    path.write_bytes(b"earlier work")
    run("train_measurement", keys)
    shipped, tuned, study = *map(read_measurement_weights, (SHIPPED, path)), load_study(data_list=phantoms)
    assert not identical(shipped.network.state_dict(), tuned.network.state_dict())
    assert all(knows(tuned.patients, [one]) for one in shipped.patients | study.training[0].source.identities)
    assert not knows(tuned.patients, study.validation[0].source.identities)
    assert tuned.rule == shipped.rule
    assert path.with_name("measurement.1.pt").read_bytes() == b"earlier work"

    path.unlink()
    run("train_measurement", keys, resume=True)
    assert identical(tuned.network.state_dict(), read_measurement_weights(path).network.state_dict())
    log = "".join(file.read_text() for file in (tmp_path / "eval").glob("*.log"))
    assert "After training: mean Dice 0." in log
    assert "after step 1" in log


def test_training_from_scratch_leaves_the_shipped_file_alone(keys, tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.setattr(
        train_measurement, "SHIPPED", shipped := shutil.copy(SHIPPED, tmp_path / "models/measurement.pt")
    )
    run("train_measurement", keys, measurement=False)
    assert shipped.read_bytes() == SHIPPED.read_bytes()
    own = read_measurement_weights(tmp_path / "models/own_measurement.pt")
    assert not knows(own.patients, read_measurement_weights(SHIPPED).patients)


def test_boxes_alone_are_refused(keys):
    with pytest.raises(SystemExit, match="boxes and points are not enough"):
        run("train_measurement", keys, masks=None)


def test_no_patient_is_on_both_sides():
    cases = [outlined_case(f"scan{n}", f"patient{n // 2}") for n in range(12)]
    training, validation, _ = split_by_patient(Study(cases, [], listed=False), 0.3, 0)
    assert len(training) + len(validation) == 12
    assert validation
    assert {case.source.group for case in training}.isdisjoint(case.source.group for case in validation)
    assert split_by_patient(Study(cases[1:], cases[:1], listed=True), 0.3, 0)[:2] == (cases[2:], cases[:1])


def test_stray_voxels_are_not_nodules():
    case = outlined_case("a", centres=[(0, 0, 0), (4, 0, 0)])
    case = replace(case, outlines=(case.outlines[0], Outline(np.ones((1, 1, 2)), np.eye(4))))
    (kept,), _, _ = split_by_patient(Study([case], [], listed=True), 0, 0)
    assert kept.outlines == (case.outlines[0], None)


@pytest.mark.parametrize("kind", ["real", "enlarged", "library", "ellipsoid", "mass"])
def test_each_kind_of_crop_shows_its_nodule_where_its_target_is(kind, monkeypatch):
    for name in ("_ZOOM", "_STRETCH"):  # both change a real nodule's volume
        monkeypatch.setattr(f"lungdet.training.measurement.objective.{name}", 0)
    lung = replace(
        drawn(MM * 3, (0, MM, -850), margin_mm=100),
        lungs=Lungs(*np.ones((3, 1, 1, 1), bool), shifted_affine(np.eye(4), CENTRE)),
    )
    chest = background(lung, np.zeros((0, 6)))
    objective = OutlineObjective(torch.nn.Identity(), [ball(10, 30, margin_mm=30)], [ball(4, 30)], [chest])
    for seed in range(4):
        hu, fraction, voxel_mm, _ = objective.sample(kind, np.random.default_rng(seed))
        rim = (fraction > 0.5) & (fraction < 1)
        assert hu[rim].mean() > hu[fraction == 0].quantile(0.25) + 50
        if kind == "real":
            assert float(fraction.sum()) * voxel_mm**3 == pytest.approx(4189, rel=0.01)


def test_the_library_gives_its_readers_mean_volume_and_no_held_out_patient(tmp_path):
    votes = np.zeros((2, 12, 12), np.uint8)
    votes[:, 4:8, 4:8], votes[:, 5:7, 5:7] = 1, 2
    arrays = {"hu": np.where(votes, 0, -850).astype(np.int16), "votes": votes}
    np.savez(tmp_path / "nodules.npz", **{f"{name}/{key}": arrays[key] for name in "ab" for key in arrays})
    (tmp_path / "nodules.csv").write_text("name,patient,pixel_mm,dz_mm\na,first,0.5,2\nb,second,0.5,2\n")
    (example,) = library_examples(tmp_path, outlined_case("second").source.identities)
    assert volume_mm3(example.outline) == pytest.approx((16 + 4) / 2)


@pytest.mark.parametrize("factor", [0.8, 1.3])
def test_calibration_moves_volumes_towards_the_masks(monkeypatch, factor):
    monkeypatch.setattr(trainer, "_MIN_NODULES", 1)
    network, example = read_measurement_weights(SHIPPED).network, ball(9, 30)
    example = replace(example, outline=Outline(example.outline.fraction * factor, example.outline.affine))
    small, _ = network.logit_shifts
    trainer.calibrate(network, [example])
    assert network.logit_shifts == (small, 0.5 if factor > 1 else -0.5)


def test_the_type_rule_follows_the_ratings():
    examples = [ball(radius, hu, 5 if hu > -500 else 1) for hu in (-420, -700) for radius in np.linspace(2, 3, 10)]
    regions = [Region.of(one.scan, one.outline) for one in examples]
    assert all(map(TypeRule().is_subsolid, regions[5:]))
    rule = fit_type_rule(examples * 20, TypeRule())
    assert list(map(rule.is_subsolid, regions)) == [False] * 10 + [True] * 10
    assert fit_type_rule(examples[1:], TypeRule()) is None


def test_types_are_matched_by_scan_and_position(tmp_path, caplog):
    cases = [outlined_case("a"), outlined_case("b", centres=[(0, 0, 0), (30, 0, 0)])]
    (path := tmp_path / "types.csv").write_text(
        "scan_id,coordX,coordY,coordZ,type\na,,,,Ground glass\nb,29,1,0,solid\nb,0,0,0,\nb,90,0,0,solid\n"
    )
    with caplog.at_level(logging.WARNING):
        assert read_textures(path, cases) == {("a", 0): 1, ("b", 1): 5}
    assert "line 5" in caplog.text
    path.write_text("name,texture\na.nii.gz,4.25\n")
    assert read_textures(path, cases) == {("a", 0): 4.25}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("name,texture\nb,3\n", "line 2: it could mean 2 nodules"),
        ("name,texture\na,7\n", "line 2: texture is 7"),
        ("name,type\na,soft\n", "line 2: type is 'soft'"),
        ("name,type\na,solid\na,part-solid\n", "line 3: an earlier row"),
        ("name,size\na,3\n", "has no types"),
        ("name,type\nc,solid\n", "No row"),
    ],
)
def test_a_bad_table_of_types_is_refused(tmp_path, text, words):
    (path := tmp_path / "types.csv").write_text(text)
    with pytest.raises(LungdetError, match=words):
        read_textures(path, [outlined_case("a"), outlined_case("b", centres=[(0, 0, 0), (30, 0, 0)])])
