import numpy as np
import pytest

import lungdet
from benchmarks.spoilt_scans import X, Z, adult_chest, affine, lung_mask
from lungdet.anatomy import segmentation
from lungdet.anatomy.lungs import lungs_of
from lungdet.anatomy.reading import checked_scan, read_scan
from lungdet.geometry import to_voxels, transform_points
from lungdet.labels.study import load_study
from lungdet.preprocess.resampling import covering_grid
from lungdet.preprocess.volume import crop_to_lungs, to_volume
from lungdet.records import Scan
from lungdet.scans.discovery import find_scans
from lungdet.scans.phantoms import phantom


def test_no_real_nodule_is_lost_to_the_crop(real_data, real_dicom):
    study = load_study(data_list=real_data / "scans/datalist.json")
    pairs = [(case.source, case.nodules.boxes) for case in study.training + study.validation if len(case.nodules)]
    pairs.append((find_scans(real_dicom / "LIDC-IDRI-0001")[0], np.array([[56.2, 86.3, -115.9, 23.4, 23.4, 23.4]])))
    for source, boxes in pairs:
        scan = read_scan(source)
        crop = crop_to_lungs(scan, whole := covering_grid(scan, (1, 1, 1)), (8, 8, 8))
        voxels = to_voxels(boxes, crop.affine)
        assert (voxels[:, :3] > 0).all()
        assert (voxels[:, 3:] < crop.shape).all()
    assert np.prod(crop.shape) < 0.5 * np.prod(whole.shape)


def test_a_tumour_in_the_wall_is_kept_and_one_airless_lung_stops_the_crop():
    chest = phantom(0, extent_mm=(300, 190, 130), nodules=0)[0]
    scan = Scan(np.pad(chest.hu, 20, constant_values=-1000), chest.affine)
    volume = to_volume(scan, (2, 2, 2), (-1024, 400), (8, 8, 8), crop=True)
    assert volume.note.startswith("lungs")
    outermost = scan.affine @ [20 + 0.115 * chest.hu.shape[0], 0, 0, 1]
    assert volume.affine[0, 3] - 2 * len(volume.image) < outermost[0] - 12
    scan.hu[len(scan.hu) // 2 :] = 40
    assert "no pair of lungs" in to_volume(scan, (2, 2, 2), (-1024, 400), (8, 8, 8), crop=True).note


def test_gas_below_the_lungs_is_not_searched_and_gas_beside_them_is_not_pasted_into():
    hu = np.full((60, 60, 80), 40, np.int16)
    hu[5:35, 10:50, 30:70], hu[20:32, 20:32, 5:17], hu[42:54, 20:32, 32:44] = -850, -1000, -1000
    lungs = lungs_of(Scan(hu, np.diag([3.0, 3, 3, 1])))
    searched = lungs.points(lungs.air)
    assert searched[:, 2].min() > 60
    assert searched[:, 0].max() > 120 > lungs.points()[:, 0].max()


def test_a_lung_that_fills_a_crop_is_found_without_walls():
    hu = np.random.default_rng(0).normal(-850, 30, (50, 50, 50))
    assert checked_scan(hu, np.eye(4), "a").lungs.volume_ml == pytest.approx(125, rel=0.05)


def test_a_scan_is_segmented_once_from_its_file_to_its_findings(monkeypatch):
    calls, walls = [], segmentation._walls
    monkeypatch.setattr(segmentation, "_walls", lambda tissue: calls.append(1) or walls(tissue))
    scan = phantom(0, extent_mm=(300, 190, 130))[0]
    result = lungdet.load_model("shipped").detect(scan.hu, scan.affine)
    assert result.measurements[0].side and len(calls) == 1


def test_the_crop_holds_emphysema_that_is_open_to_the_edge_of_the_scan():
    upper = lung_mask() & (adult_chest() < -500) & (Z > 0)
    hu = np.where(upper, -965, adult_chest()).astype(np.int16)
    kept = np.s_[:, 80:148]  # the front and the table are outside the field of view
    scan = Scan(hu[kept], affine())
    crop = crop_to_lungs(scan, covering_grid(scan, (2, 2, 2)), (8, 8, 8))
    voxels = crop.to_indices(transform_points(np.argwhere(lung_mask()[kept]), affine()))
    assert (voxels > -1).all()
    assert (voxels < crop.shape).all()


def test_the_whole_volume_is_searched_if_one_lung_is_airless():
    hu = np.where(lung_mask() & (X > 0), 20, adult_chest())
    volume = to_volume(checked_scan(hu, affine(), "a"), (3, 3, 2.5), (-1024, 400), (8, 8, 8), crop=True)
    assert volume.image.shape[1:] == (84, 120)
    assert volume.note == "whole volume, as the lungs may not all be visible"


def test_a_scan_whose_spacing_is_too_large_is_still_cropped():
    scan = checked_scan(adult_chest()[10:-10], affine((1.7, 1.7, 1.7)), "a")
    assert scan.events[-1].kind == "odd_spacing"
    assert to_volume(scan, (4, 4, 4), (-1024, 400), (8, 8, 8), crop=True).note.startswith("lungs")
