"""Matching, tracking, numbers and categories, with scans that are only lists of places."""

from pathlib import Path

import numpy as np
import pytest

from lungdet.assessment.growth import Comparison, Measured
from lungdet.assessment.lung_rads import Size
from lungdet.followup.history import history
from lungdet.followup.numbering import number_tracks
from lungdet.followup.pairs import Link
from lungdet.followup.patient import rate_visit
from lungdet.followup.sightings import Sighting, assign
from lungdet.followup.tracking import Track, same_chest, track_nodules
from lungdet.geometry import ball_diameter
from lungdet.records import Event, Measurement, Result, ScanInfo, Source


def at(x, mm=5.0, state="seen", *, is_followed=True):
    sizes = Measurement(volume_mm3=np.pi / 6 * mm**3, type="solid", mean_axis_mm=mm, solid_mean_mm=mm)
    return Sighting(np.array([x, 0, 0, mm, mm, mm]), state, sizes, is_followed=is_followed)


def result(day, *events):
    return Result(Source(f"day{day}", Path(), info=ScanInfo(day=day)), events=events)


def test_matching_is_one_to_one_and_prefers_the_close_match():
    assert assign([at(0), at(4)], [at(3.8), at(40)]) == {1: 0}
    assert assign([at(0), at(4)], [at(4.5), at(0.5)]) == {0: 1, 1: 0}
    assert assign([at(0), at(4)], [at(0.1), at(-4)]) == {0: 0}  # not a chain of two loose ones
    assert assign([at(0)], [at(0.3, is_followed=False), at(0.6)]) == {0: 1}
    assert assign([at(0)], [at(9, mm=30)]) == {0: 0}
    assert assign([], [at(0)]) == assign([at(0)], []) == {}


def test_a_stranger_is_left_out_wherever_he_stands():
    for people, expected in (("aab", [0, 1]), ("aba", [0, 2]), ("baa", [1, 2]), ("ab", [0])):
        assert same_chest(range(len(people)), lambda i, j, people=people: people[i] == people[j]) == expected


def test_a_nodule_is_followed_across_a_visit_that_does_not_cover_it_and_back_from_where_it_is_first_found():
    asked = []

    def follow(origin, visit, nodules, candidates):
        asked.append((origin, visit))
        matches, unseen = assign(nodules, candidates), "not_covered" if visit == 1 else "absent"
        links = [Link(at(nodule.box[0], state=unseen)) for nodule in nodules]
        for index, match in matches.items():
            links[index] = Link(candidates[match], match)
        return links

    tracks = track_nodules({0: [at(0), at(50)], 1: [], 3: [at(90), at(0.5)]}, follow)
    visits = [result(0), result(100), result(200, Event("unreadable_scan", "Broken.", "failed")), result(300)]
    changes = [[entry.change for entry in history(track, visits)] for track in tracks]
    assert changes[1:] == [
        ["baseline", "not_covered", "indeterminate", "resolved"],
        ["absent", "not_covered", "indeterminate", "new"],
    ]
    assert tracks[0].sightings[3].box[0] == 0.5
    assert asked == [(0, 1), (0, 3), (3, 1), (3, 0)]


def test_nodules_keep_their_numbers_and_a_number_is_never_given_twice():
    _, places = number_tracks([Track({0: at(0)}), Track({0: at(20)}), Track({0: at(40)})], [[]])
    tracks = [Track({0: at(70), 1: at(70)}), Track({0: at(5), 1: at(21)})]  # an earlier visit was added
    numbered, places = number_tracks(tracks, [[], *places])
    assert numbered == {2: tracks[1], 4: tracks[0]}
    assert list(number_tracks([Track({1: at(40)}), Track({1: at(99)})], places)[0]) == [3, 5]


@pytest.mark.parametrize(
    "event",
    [
        Event("partial_lungs", ""),
        Event("unexplained_opacity", ""),
        Event("crop", ""),
        Event("no_lungs", "", "degenerate"),
        Event("unreadable_scan", "", "failed"),
    ],
)
def test_a_scan_that_was_not_read_whole_is_never_1_or_2(event):
    small = {1: history(Track({0: at(0)}), [result(0)])}
    assert [rate_visit(result(0), nodules, 0).category for nodules in ({}, small)] == ["1", "2"]
    assert [rate_visit(result(0, event), nodules, 0).category for nodules in ({}, small)] == ["0", "0"]


def test_a_suspicious_nodule_shows_through_an_incomplete_exam_and_one_that_was_not_looked_at_makes_it_incomplete():
    visits = [result(0, Event("partial_lungs", "")), result(90)]
    nodules = {7: history(Track({0: at(0, mm=16), 1: at(0, state="not_covered")}), visits)}
    first, second = (rate_visit(visit, nodules, index) for index, visit in enumerate(visits))
    assert first.category == "4B" and "Nodule 7" in first.rule and "cut off" in first.rule
    assert second.category == "0" and "nodule 7" in second.rule


def course(*steps):
    """Yearly visits. Each has a volume, a type, a solid part, and the share of its opacity that was there before."""
    sizes = [Size(kind, float(ball_diameter(volume)), solid_mm) for volume, kind, solid_mm, _ in steps]
    track = Track({})
    for index, ((volume, *_, kept), size) in enumerate(zip(steps, sizes, strict=True)):
        measured = Measurement(
            volume_mm3=volume, type=size.type, mean_axis_mm=size.total_mm, solid_mean_mm=size.solid_mm
        )
        track.sightings[index] = Sighting(np.ones(6), measurement=measured)
        if index:
            before = Measured(steps[index - 1][0], sizes[index - 1], 1 / kept)
            track.comparisons[index] = Comparison(before, Measured(volume, size, kept, 100.0))
    return history(track, [result(365 * index) for index in range(len(steps))])


def test_small_steps_add_up():
    denser = course((900, "ground-glass", 0, 1), (900, "part-solid", 3, 0.9), (900, "part-solid", 4.4, 0.9))
    assert [(one.change, one.rating.category) for one in denser] == [
        ("baseline", "2"),
        ("stable", "2"),
        ("growing", "4B"),
    ]
    larger = course((1000, "solid", 12.4, 1), (1200, "solid", 13.2, 0.87), (1440, "solid", 14.0, 0.87))
    assert larger[2].change == "stable" and "Since visit 1 it has grown by 44%" in larger[2].notes[0]


def test_a_point_that_cannot_be_outlined_gets_no_category_and_leaves_its_visit_incomplete():
    nodules = {1: history(Track({0: Sighting(np.full(6, 6.0), is_point=True)}), [result(0)])}
    assert nodules[1][0].rating is None and rate_visit(result(0), nodules, 0).category == "0"
