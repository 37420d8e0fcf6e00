"""Matching, tracking, numbers and categories, with scans that are only lists of places."""

from pathlib import Path

import numpy as np
import pytest

from lungdet.followup.history import history
from lungdet.followup.numbering import number_tracks
from lungdet.followup.pairs import Link
from lungdet.followup.patient import rate_visit
from lungdet.followup.sightings import Sighting, assign
from lungdet.followup.tracking import Track, same_chest, track_nodules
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
