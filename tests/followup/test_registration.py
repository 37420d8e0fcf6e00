from dataclasses import replace

import numpy as np
import pytest

from benchmarks.simulated_visits import Motion, Protocol, visit
from lungdet.anatomy.lungs import lungs_of
from lungdet.followup.elastix import register
from lungdet.followup.images import correlations
from lungdet.followup.pairs import Pair
from lungdet.followup.places import align
from lungdet.followup.registration import Registration
from lungdet.followup.sightings import Sighting
from lungdet.geometry import ellipsoid, to_indices, transform_points, voxel_spacing
from lungdet.records import Measurement, Scan
from tests.followup.chests import chest, free_places, visit_of
from tests.writing import read_only_scan


def test_correlations_are_those_of_the_overlapping_masked_voxels():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(4, 5, 6)), rng.normal(size=(7, 6, 8))
    ours, theirs = rng.random(first.shape) > 0.2, rng.random(second.shape) > 0.2
    scores, counts = correlations(first, ours, second, theirs)
    shifted = np.s_[2:6, 1:6, 0:6]
    both = ours & theirs[shifted]
    assert counts[5, 5, 5] == pytest.approx(both.sum())
    assert scores[5, 5, 5] == pytest.approx(np.corrcoef(first[both], second[shifted][both])[0, 1])


def test_a_part_of_a_real_chest_in_another_breath_and_stored_another_way_is_found_in_the_whole(
    real_data, capfd, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    scan, rng = read_only_scan(real_data / "scans" / "LIDC-IDRI-0005.nii.gz"), np.random.default_rng(0)
    motion = Motion(scan, rng, -25)
    part = visit(scan, motion, Protocol(5.0, 1.3, kernel=1.0, noise_hu=40, heights=(0.15, 0.5)), [], rng)
    flipped = np.array([[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, part.hu.shape[2] - 1], [0, 0, 0, 1]])
    part = Scan(part.hu.transpose(1, 0, 2)[..., ::-1], part.affine @ flipped)
    there = rng.choice(lungs_of(part).points(), 500)
    here = motion.to_original(there)

    found = register(scan, part)
    assert found.is_trusted
    assert np.median(np.linalg.norm(found(here) - there, axis=1)) < 1
    assert np.median(np.linalg.norm(found.inverted()(there) - here, axis=1)) < 1
    assert capfd.readouterr().out == "" and not list(tmp_path.iterdir())


def test_two_real_people_are_not_one_chest(real_data):
    scans = [read_only_scan(real_data / "scans" / f"LIDC-IDRI-{number}.nii.gz") for number in ("0001", "0005")]
    assert not register(*scans).is_trusted


def test_a_scan_without_lungs_is_not_trusted():
    assert not register(chest(), Scan(np.zeros((40, 40, 40), np.int16), np.eye(4))).is_trusted


def test_a_place_is_refined_by_its_surroundings_and_judged_by_them():
    scan, place = chest(), free_places()[2]
    off = Registration(1.0, np.reshape([3.0, -2.0, 2.5], (3, 1, 1, 1)), np.eye(4))
    refined = align(scan, scan, off, place, 4.0)
    assert np.linalg.norm(transform_points(place, refined.affine) - place) < 0.7
    noise = Scan(np.random.default_rng(0).normal(-850, 60, scan.hu.shape).astype(np.int16), scan.affine)
    assert align(scan, noise, off, place, 4.0).similarity < 0.3 < 0.8 < refined.similarity


def test_a_scan_that_fits_already_stays_where_it_is():
    found = register(chest(), chest())
    assert found.is_trusted and np.abs(found(free_places()) - free_places()).max() < 0.3


def test_contrast_agent_in_one_scan_is_noticed():
    plain, enhanced = (register(chest(), visit_of(1, (), contrast_hu=hu)[0]).contrast_hu for hu in (0, 150))
    assert plain < 30 and enhanced > 120


def test_a_nodule_under_a_new_opacity_is_neither_gone_nor_stable():
    scan, places = visit_of(0, (0, 0, 6))
    around = ellipsoid(scan.hu.shape, to_indices(places[2], scan.affine), 22 / voxel_spacing(scan.affine))
    hazy = Scan(np.where(around, scan.hu.clip(-450, -400), scan.hu), scan.affine)
    same_places = Registration(1.0, np.zeros((3, 1, 1, 1)), np.eye(4))
    pair = Pair(scan, hazy, same_places, lambda *_: Measurement())
    (link,) = pair.follow([Sighting(np.r_[places[2], 6, 6, 6])], [])
    assert link.sighting.state == "unknown"


def test_a_solid_nodule_stays_solid_where_thicker_slices_make_it_look_part_solid():
    scan, places = visit_of(0, (0, 0, 8))
    solid = Measurement(volume_mm3=268.0, mean_axis_mm=8.0, solid_mean_mm=8.0, type="solid")
    blurred = replace(solid, solid_mean_mm=5.0, type="part-solid")
    thick = replace(scan, info=replace(scan.info, slice_mm=5.0))
    pair = Pair(scan, thick, Registration(1.0, np.zeros((3, 1, 1, 1)), np.eye(4)), lambda *_: blurred)
    nodule = Sighting(np.r_[places[2], 8, 8, 8], measurement=solid, finding=1)
    (link,) = pair.follow([nodule], [nodule])
    assert "slices of 5 mm" in link.comparison.note
    assert link.comparison.before.size == ("solid", 8, 8)
