"""The plan for a given survey. No scan is read."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data.box_utils import box_iou

from lungdet.detector.architectures import ARCHITECTURES
from lungdet.detector.recipe import DEFAULT_PATCH, DEFAULT_RECIPE, Recipe
from lungdet.errors import LungdetError
from lungdet.planning.anchors import COVERING_IOU, coverage
from lungdet.planning.planner import planned_recipe
from lungdet.planning.survey import Lesion, Survey, SurveyedScan
from lungdet.records import ScanProfile
from lungdet.settings import Settings

START = replace(DEFAULT_RECIPE, patch_size=DEFAULT_PATCH)
IN_LUNG, IN_LIVER = Lesion(20, -820, 0.9), Lesion(50, 100, 0.0)


def surveyed(diameters, voxel=(0.7, 0.7, 1.25), extent=(350, 350, 300), lacks="", lesion=IN_LUNG):
    profile = ScanProfile((min(voxel),) * 2, (-1000, -1000), (400, 400), (15, 15))
    scan = SurveyedScan(
        np.array(voxel), np.array(extent), lacks, False, profile, [lesion], np.array(lesion[:2]), bool(lacks)
    )
    sizes = np.asarray(diameters, float)
    return Survey(sizes if sizes.ndim == 2 else sizes[:, None].repeat(3, axis=1), [scan] * 5)


def plan(survey, start=START, **keys):
    return planned_recipe(start, Settings.of(keys), survey, automatic="weights" not in keys)


def changed(recipe):
    return {decision.key for decision in recipe.decisions if decision.origin == "planned"}


def unsuited(recipe):
    return {decision.key: decision.reason for decision in recipe.decisions if not decision.suits}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_luna16_keeps_every_default(real_data, name):
    rows = csv.DictReader((real_data / "luna16/annotations.csv").read_text().splitlines())
    start = replace(ARCHITECTURES[name].recipe, patch_size=ARCHITECTURES[name].plan.patch_size)
    assert replace(plan(surveyed([row["diameter_mm"] for row in rows]), start), decisions=()) == start


@pytest.mark.parametrize(
    ("survey", "domain", "keys"),
    [
        (surveyed(np.geomspace(3, 30, 50)), "lung_nodules", set()),
        (surveyed([7]), "lung_nodules", set()),
        (surveyed([]), "lung_nodules", set()),
        (surveyed([5, 9, 20], voxel=(0.9, 0.9, 3)), "lung_nodules", set()),
        (surveyed([5, 9, 20], voxel=(0.2, 0.2, 0.2)), "lung_nodules", set()),  # a photon-counting chest
        (surveyed([5, 9], lesion=Lesion(-720, -830, 1.0)), "lung_nodules", set()),  # faint ground glass
        (surveyed([5, 6, 8, 9, 12, 55]), "lung_nodules", {"anchors", "patch_size"}),
        (surveyed([55, 60, 65]), "chest", {"domain", "spacing", "anchors"}),
        (surveyed([10, 15, 20], lesion=IN_LIVER), "chest", {"domain", "window_hu"}),
        (surveyed([10, 15, 20], lacks="no lungs", lesion=IN_LIVER), "other", {"domain", "window_hu"}),
        (surveyed([10, 15, 20], lacks="no lungs", lesion=Lesion(900, 300, 0)), "other", {"domain", "window_hu"}),
        (surveyed([3], (0.18,) * 3, (25,) * 3, "no lungs"), "other", {"domain", "spacing", "anchors"}),
        (surveyed([], (0.1,) * 3, (25,) * 3, "no lungs"), "other", {"domain", "spacing"}),
    ],
)
def test_only_what_does_not_suit_is_planned(survey, domain, keys):
    recipe = plan(survey)
    assert (recipe.domain, changed(recipe), unsuited(recipe)) == (domain, keys, {})
    assert (recipe.profile is not None) == (domain == "other")


@pytest.mark.parametrize("axis", range(3))
def test_only_the_axis_of_thick_slices_gets_coarser(axis):
    recipe = plan(surveyed([10, 14, 20], voxel=np.roll([5, 0.7, 0.7], axis).tolist()))
    assert recipe.spacing_mm == tuple(np.roll([2.5, 1, 1], axis))


@given(st.floats(0.02, 2), st.floats(1, 8), st.floats(4, 60), st.floats(1, 4))
def test_at_any_scale_the_plan_resolves_covers_and_holds_the_lesions(pixel, thickness, smallest, spread):
    diameters = np.geomspace(1, spread, 20) * min(smallest * pixel * thickness**0.5, 60)
    survey = surveyed(diameters, (pixel, pixel, pixel * thickness), (400 * pixel,) * 3, "no lungs")
    recipe = plan(survey)
    voxels = survey.sizes_mm / recipe.spacing_mm
    assert np.median(voxels, axis=0).min() >= 2.5
    assert (voxels.max(axis=0) < recipe.patch_size).all()
    assert coverage(recipe, survey.sizes_mm) >= 0.9
    assert Recipe.from_json(recipe.to_json(), "a") == recipe
    assert unsuited(plan(survey, recipe, weights="a.pt")) == {}


def test_coverage_is_by_monais_iou_and_anchors_take_the_shape_of_the_labels():
    sizes = np.random.default_rng(0).uniform(0.7, 1.4, (60, 3)) * (6, 6, 30)

    def covered(recipe):
        first, second = (torch.tensor(np.c_[-np.array(s) / 2, np.array(s) / 2]) for s in (sizes, recipe.anchors_mm))
        return float((box_iou(first, second).amax(1) >= COVERING_IOU).double().mean())

    recipe = plan(surveyed(sizes, lacks="no lungs"))
    assert coverage(START, sizes) == covered(START) < 0.5
    assert coverage(recipe, sizes) == covered(recipe) == 1
    assert all(z > 3 * x for x, _, z in recipe.anchors_mm)


def test_anchors_for_a_few_large_nodules_still_cover_the_pasted_ones():
    recipe = plan(surveyed([20, 25, 50]))
    assert recipe.origin("anchors") == "planned"
    assert coverage(recipe, np.array([[4] * 3, [10] * 3, [50] * 3])) == 1


def test_fine_tuning_keeps_the_weights_plan_and_says_what_would_suit():
    survey = surveyed([55, 60, 65])
    recipe = plan(survey, weights="a.pt")
    assert (recipe.other_plan_than(START), recipe.patch_size) == ([], DEFAULT_PATCH)
    assert unsuited(recipe).keys() == {"domain", "spacing", "anchors"}
    assert "--spacing auto gives 4 x 4 x 4 mm" in unsuited(recipe)["spacing"]
    again = plan(survey, weights="a.pt", spacing="auto", domain="auto")
    assert (again.spacing_mm, again.anchors, unsuited(again)) == ((4, 4, 4), START.anchors, {})


def test_fine_tuning_the_lung_window_warns_of_lesions_that_hardly_show_in_it():
    assert unsuited(plan(surveyed([10, 20], lesion=IN_LIVER), weights="a.pt")).keys() == {"domain", "window_hu"}


def test_given_values_are_kept_with_a_warning_where_they_do_not_suit():
    keys = {"spacing": 2, "window_hu": "500,900", "anchors": "2,4", "patch_size": "16,16,16", "domain": "other"}
    recipe = plan(surveyed([40, 50]), **keys)
    assert (recipe.spacing_mm, recipe.window_hu, recipe.domain) == ((2, 2, 2), (500, 900), "other")
    assert recipe.anchors == (((1, 1, 1),), ((2, 2, 2),))
    assert unsuited(recipe).keys() == {"window_hu", "anchors", "patch_size"}


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("spacing", ".5", (0.5, 0.5, 0.5)),
        ("spacing", "0.7, 0.7, 2", (0.7, 0.7, 2)),
        ("spacing", "(1,1,2.5)", (1, 1, 2.5)),
        ("spacing", ["1e-1", 0.1, 0.1], (0.1, 0.1, 0.1)),
        ("window_hu", "[-160,240]", (-160, 240)),
        ("anchors", "4,6", ((4, 4, 4), (6, 6, 6))),
        ("anchors", "[4,4,6],[9,9,12]", ((4, 4, 6), (9, 9, 12))),
        ("anchors", [[[4, 4, 6]], [[9, 9, 12]]], ((4, 4, 6), (9, 9, 12))),
        ("anchors", "auto", "auto"),
    ],
)
def test_the_forms_of_a_value(key, value, expected):
    assert getattr(Settings.of({key: value}), key) == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("spacing", value) for value in (0, -1, "1,2", "1mm", "NaN", True, 500, [], {"x": 1})),
        *(("window_hu", value) for value in ("400,-1024", 400, "1,2,3", "5,5", "lung")),
        *(("anchors", value) for value in ("4,0", [[4, 4], [6, 6]], [], [[]], "[4,6")),
        ("domain", "liver"),
    ],
)
def test_a_bad_value_is_refused_with_an_example(key, value):
    with pytest.raises(LungdetError, match=f"{key} is .* but must be .*auto"):
        Settings.of({key: value})


def test_auto_without_data_is_refused():
    with pytest.raises(LungdetError, match="spacing is auto, but there is no readable training scan"):
        plan(None, spacing="auto")
