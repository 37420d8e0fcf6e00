"""The expected categories are worked examples of Lung-RADS v2022."""

import pytest

from lungdet.assessment.lung_rads import Observation, Rating, Size, rate, tenths, worst


def solid(mm):
    return Size("solid", mm, mm)


def part(total, core):
    return Size("part-solid", total, core)


def glass(mm):
    return Size("ground-glass", mm, 0.0)


def ratings(*course, new=False):
    """`course` is the first size, then a day and a size for each later scan."""
    days, sizes = [0, *course[1::2]], course[::2]
    befores = [None, *sizes[:-1]]
    return rate([Observation(day, size, before, new) for day, size, before in zip(days, sizes, befores, strict=True)])


def categories(*course, new=False):
    return " ".join(rating.category for rating in ratings(*course, new=new))


@pytest.mark.parametrize(
    ("sizes", "is_new", "expected"),
    [
        ([*map(solid, (5.9, 6.0, 7.9, 8.0, 14.9, 15.0))], False, "2 3 3 4A 4A 4B"),
        ([solid((7.0 + 4.8) / 2), solid((6.4 + 5.5) / 2)], False, "2 3"),
        ([*map(solid, (3.9, 4.0, 5.9, 6.0, 7.9, 8.0))], True, "2 3 3 4A 4A 4B"),
        ([part(5.9, 3), part(6, 3), part(12, 5.9), part(12, 6), part(12, 8)], False, "2 3 3 4A 4B"),
        ([part(5.9, 2), part(9, 3.9), part(9, 4)], True, "3 4A 4B"),
        ([glass(29.9), glass(30)], False, "2 3"),
        ([glass(29.9), glass(30)], True, "2 3"),
    ],
)
def test_a_nodule_at_its_first_scan(sizes, is_new, expected):
    assert " ".join(categories(size, new=is_new) for size in sizes) == expected


@pytest.mark.parametrize(
    ("course", "expected"),
    [
        ((solid(4.0), 365, solid(5.5)), "2 2"),
        ((solid(4.0), 365, solid(5.6)), "2 4A"),
        ((solid(5.5), 365, solid(6.3)), "2 3"),
        ((solid(6.0), 182, solid(7.9)), "3 4A"),
        ((solid(6.4), 182, solid(8.0)), "3 4B"),
        ((solid(7.5), 182, solid(8.2)), "3 4A"),
        ((solid(7.0), 182, solid(7.0)), "3 2"),
        ((solid(7.0), 60, solid(7.0), 182, solid(7.0)), "3 3 2"),
        ((solid(10.0), 91, solid(10.0), 273, solid(10.0)), "4A 3 2"),
        ((solid(10.0), 30, solid(10.0), 91, solid(10.0), 182, solid(10.0)), "4A 4A 3 3"),
        ((solid(10.0), 91, solid(5.0)), "4A 3"),
        ((solid(16.0), 91, solid(16.0)), "4B 4B"),
        ((solid(4.0), 365, solid(4.9), 730, solid(5.8)), "2 2 4B"),
        ((solid(4.0), 180, solid(4.9), 360, solid(5.8)), "2 2 4A"),  # within 12 months, so not slow
        ((solid(4.0), 200, solid(5.6), 291, solid(5.6), 480, solid(5.6)), "2 4A 3 2"),  # one rise counts once
        ((glass(12.0), 365, part(12.0, 3.9)), "2 4A"),
        ((glass(12.0), 365, part(12.0, 4.0)), "2 4B"),
        ((glass(7.0), 365, solid(7.0)), "2 4B"),
        ((part(12.0, 2.0), 182, part(12.0, 3.6)), "3 4A"),
        ((part(12.0, 3.0), 182, part(16.0, 3.0)), "3 3"),  # only the ground glass grows: the baseline row
        ((glass(32.0), 365, glass(32.0)), "3 2"),
        ((glass(10.0), 365, glass(14.0)), "2 2"),
        ((glass(32.0), 365, glass(35.0)), "3 3"),
        ((glass(10.0), 365, glass(11.0), 730, glass(12.0)), "2 2 2"),
    ],
)
def test_a_nodule_over_time(course, expected):
    assert categories(*course) == expected


def test_the_rule_gives_the_row_the_size_and_its_range():
    assert ratings(solid(8.04))[0] == ("4A", "solid at baseline: 8.0 mm (8 to under 15 mm)")
    assert "over 12 months old" in ratings(solid(4.0), 700, solid(5.6))[1].rule


def test_a_nodule_whose_change_is_not_known_never_steps_down():
    history = [Observation(0, solid(10.0)), Observation(365, solid(5.0))]
    assert [rating.category for rating in rate(history)] == ["4A", "4A"]


def test_a_nodule_that_has_grown_in_volume_alone_keeps_its_category():
    history = [Observation(0, solid(6.1)), Observation(182, solid(7.5), solid(6.1), has_volume_grown=True)]
    assert [rating.category for rating in rate(history)] == ["3", "3"]


def test_an_exam_takes_its_worst_nodule_and_being_incomplete_hides_no_suspicious_one():
    assert worst([ratings(size)[0] for size in (glass(20.0), solid(6.5), solid(9.0))]).category == "4A"
    incomplete = Rating("0", "")
    assert [worst([Rating(own, ""), incomplete]).category for own in ("1", "2", "3", "4A")] == ["0", "0", "0", "4A"]


def test_halves_round_up():
    assert [tenths(mm) for mm in (5.94, 5.95, 7.85, 14.95)] == [59, 60, 79, 150]
