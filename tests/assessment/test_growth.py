import pytest
from hypothesis import given, strategies

from lungdet.assessment.growth import Comparison, Measured, doubling_days, growth_limit, judge
from lungdet.assessment.lung_rads import Size
from lungdet.geometry import ball_diameter


def ball(volume, kept=1.0, kind="solid", solid_mm=None, denser_hu=0.0):
    diameter = float(ball_diameter(volume))
    return Measured(volume, Size(kind, diameter, diameter if solid_mm is None else solid_mm), kept, denser_hu)


def real_change(before, after):
    """The smaller ball holds its share of the larger one's opacity."""
    return Comparison(ball(before, min(1, after / before)), ball(after, min(1, before / after)))


def test_the_doubling_time_is_that_of_exponential_growth():
    assert doubling_days(100, 125, 90) == pytest.approx(280, abs=0.5)
    assert doubling_days(100, 400, 300) == pytest.approx(150)


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        (113, 150, "stable"),
        (268, 450, "growing"),
        (450, 268, "shrinking"),
        (113, 226, "growing"),
        (5000, 6200, "stable"),
    ],
)
def test_a_change_must_exceed_both_the_guidelines_and_chance(before, after, change):
    assert judge(real_change(before, after), 365).change == change


@given(strategies.floats(10, 1e5), strategies.floats(10, 1e5))
def test_growth_backwards_in_time_is_shrinking(before, after):
    comparison = real_change(before, after)
    opposite = {"growing": "shrinking", "shrinking": "growing"}
    forwards = judge(comparison, 100).change
    assert judge(comparison.reversed(), 100).change == opposite.get(forwards, forwards)


def test_the_limit_is_wider_for_small_and_subsolid_nodules_and_thick_slices():
    usual = growth_limit(268, "solid", 1.25)
    assert (
        min(growth_limit(60, "solid", 1.25), growth_limit(268, "ground-glass", 1.25), growth_limit(268, "solid", 5))
        > usual
    )
    assert growth_limit(1e5, "solid", 1) == 0.25


def test_an_outline_that_jumps_in_an_unchanged_image_is_no_growth_for_lung_rads_either():
    verdict = judge(Comparison(ball(100), ball(400, kept=0.97)), 365)
    assert (verdict.change, verdict.size_rise) == ("stable", ("solid", 0, 0))


@pytest.mark.parametrize(
    ("comparison", "days"),
    [
        (Comparison(ball(100, None), ball(400, None)), 365),  # the images could not be compared
        (Comparison(ball(100), ball(105, kept=0.4)), 365),  # they differ, and the outlines do not
        (real_change(100, 400), 0),
        (Comparison(ball(1000), ball(1400, kept=0.75), contrast_hu=200), 365),
    ],
)
def test_witnesses_that_disagree_are_indeterminate(comparison, days):
    verdict = judge(comparison, days)
    assert verdict.change == "indeterminate"
    assert verdict.note and not verdict.has_volume_grown and verdict.size_rise is None


def test_a_new_solid_part_is_growth_only_if_the_image_is_denser():
    before = ball(900, kind="ground-glass", solid_mm=0)
    real, flipped = (judge(Comparison(before, ball(900, 0.9, "part-solid", 4, hu)), 365) for hu in (400, 60))
    assert (real.change, real.has_volume_grown, real.size_rise) == ("growing", False, ("ground-glass", 0, 4))
    assert (flipped.change, flipped.size_rise) == ("stable", ("part-solid", 0, 0))


@pytest.mark.parametrize(("volume", "change"), [(400, "growing"), (360, "stable")])
def test_the_same_opacity_in_a_smaller_outline_is_not_a_larger_solid_part(volume, change):
    assert judge(Comparison(ball(400, kind="part-solid", solid_mm=5), ball(volume, 0.83)), 365).change == change
