from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from lungdet.labels.split import fold, hold_out
from lungdet.records import Case, Findings, Source

NODULE = Findings.of([[0, 0, 0, 5, 5, 5]])


def cases_of(rows):
    return [
        Case(Source(str(n), Path(), patient=f"p{patient}"), NODULE[:sick]) for n, (patient, sick) in enumerate(rows)
    ]


def patients(cases):
    return {case.source.patient for case in cases}


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1, max_size=20), st.floats(0.01, 0.9))
def test_no_patient_is_on_both_sides_and_neither_side_is_empty(rows, share):
    cases = cases_of(rows)
    kept, held = hold_out(cases, share, seed=0)
    assert len(kept) + len(held) == len(cases)
    assert not patients(kept) & patients(held)
    assert kept
    assert bool(held) == (len(patients(cases)) > 1)


def test_the_split_is_stratified_and_depends_on_the_seed_but_not_the_order():
    cases = cases_of([(n, n < 10) for n in range(40)])
    held = [hold_out(order, 0.2, seed)[1] for order, seed in ((cases, 0), (cases[::-1], 0), (cases, 1))]
    assert [(len(part), sum(len(case.nodules) for case in part)) for part in held] == [(8, 2)] * 3
    assert patients(held[0]) == patients(held[1]) != patients(held[2])


def test_folds_hold_every_patient_once_and_share_the_nodules():
    cases = cases_of([(n // 2, n < 6) for n in range(22)])
    held = [fold(cases, index, 3, seed=0)[1] for index in range(3)]
    assert sorted(patient for part in held for patient in patients(part)) == sorted(patients(cases))
    assert [sum(len(case.nodules) for case in part) for part in held] == [2, 2, 2]
