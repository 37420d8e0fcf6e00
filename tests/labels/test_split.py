from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lungdet.identities import patient_hash
from lungdet.labels.split import fold, hold_out
from lungdet.records import Case, Findings, Source

NODULE = Findings.of([[0, 0, 0, 5, 5, 5]])


def cases_of(rows):
    return [
        Case(Source(str(n), Path(), patient=f"p{patient}"), NODULE[:count]) for n, (patient, count) in enumerate(rows)
    ]


def patients(cases):
    return {case.source.patient for case in cases}


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1, max_size=20), st.floats(0.01, 0.9))
def test_no_patient_is_on_both_sides_and_neither_side_is_empty(rows, share):
    cases = cases_of(rows)
    rest, held = hold_out(cases, share, seed=0)
    assert len(rest) + len(held) == len(cases)
    assert not patients(rest) & patients(held)
    assert rest
    assert bool(held) == (len(patients(cases)) > 1)


def test_the_split_is_stratified_and_depends_on_the_seed_but_not_the_order():
    cases = cases_of([(n, n < 10) for n in range(40)])
    held = [hold_out(order, 0.2, seed)[1] for order, seed in ((cases, 0), (cases[::-1], 0), (cases, 1))]
    assert [(len(part), sum(len(case.nodules) for case in part)) for part in held] == [(8, 2)] * 3
    assert patients(held[0]) == patients(held[1]) != patients(held[2])


def test_each_patient_is_in_one_fold_and_folds_are_stratified():
    cases = cases_of([(n // 2, n < 6) for n in range(22)])
    held = [fold(cases, index, 3, seed=0)[1] for index in range(3)]
    assert sorted(patient for part in held for patient in patients(part)) == sorted(patients(cases))
    assert [sum(len(case.nodules) for case in part) for part in held] == [2, 2, 2]


@pytest.mark.parametrize("seed", range(4))
def test_spellings_of_one_patient_id_stay_on_one_side(seed):
    names = [f"{name}-{n}" for n in range(6) for name in ("Müller", "MÜLLER", "mu\u0308ller")]
    cases = [Case(Source(str(n), Path(), patient=patient_hash(name)), NODULE) for n, name in enumerate(names)]
    for _, held in (hold_out(cases, 0.34, seed), fold(cases, 0, 3, seed)):
        assert len(held) == 6
        assert len({int(case.source.scan_id) // 3 for case in held}) == 2


def test_a_seed_gives_the_split_that_version_0_1_0_gave():
    cases = [
        Case(Source(f"Scan{n}", Path(), patient=patient_hash(f"Patient-{n // 2}") if n < 16 else None), nodules)
        for n, nodules in enumerate([NODULE, NODULE[:0], NODULE[:0]] * 8)
    ]
    assert [cases.index(case) for case in hold_out(cases, 0.3, seed=0)[1]] == [0, 1, 2, 3, 4, 5, 16, 23]
    assert [cases.index(case) for case in fold(cases, 1, 3, seed=7)[1]] == [4, 5, 6, 7, 12, 13, 14, 15, 20]
