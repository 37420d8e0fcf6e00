import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from lungdet.cohort.evaluator import DetectionEvaluator
from lungdet.cohort.loading import ScanDataset, ScanLoader
from lungdet.cohort.loop import Cohort
from lungdet.detector.cpu import compact
from lungdet.detector.cpu.threads import ahead, stop_if_cancelled, two_at_once
from lungdet.detector.network import RetinaNet
from lungdet.detector.recipe import DEFAULT_RECIPE
from lungdet.pipeline.pipeline import Pipeline
from lungdet.pipeline.transforms import PrepareScand
from tests.running import SHIPPED, read_json, run


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def threads_of_a_new_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.get_num_threads).result()


def test_two_items_share_the_threads_and_a_slow_one_holds_back_no_other():
    others_came_back, outputs = threading.Event(), []

    def work(item):
        assert item or others_came_back.wait(60)
        return item, torch.get_num_threads()

    for output in two_at_once(work, iter(range(7)), 7):
        outputs.append(output)
        if len(outputs) == 6:
            others_came_back.set()
    items, threads = zip(*outputs, strict=True)
    assert items == (1, 2, 3, 4, 5, 6, 0)
    assert {*threads} == {1, 2}
    assert torch.get_num_threads() == threads_of_a_new_thread() == 3


def test_an_error_reaches_the_caller_and_ends_the_reading():
    items = iter(range(100))
    with pytest.raises(ZeroDivisionError):
        list(two_at_once(lambda item: 1 / 0, items, 100))
    assert next(items) <= 3
    assert torch.get_num_threads() == threads_of_a_new_thread() == 3


def test_a_slow_read_holds_back_no_finished_item():
    first_came_back = threading.Event()

    def items():
        yield "first"
        yield first_came_back.wait(60)

    outputs = two_at_once(lambda item: item, items(), 2)
    assert next(outputs) == "first"
    first_came_back.set()
    assert list(outputs) == [True]


def test_running_work_is_cancelled_when_the_caller_stops():
    is_running, finished = threading.Event(), []

    def work(item):
        if item == 0:
            return is_running.wait(60)
        is_running.set()
        for _ in range(6000):
            stop_if_cancelled()
            time.sleep(0.01)
        return finished.append(item)

    outputs = two_at_once(work, iter(range(2)), 2)
    assert next(outputs)
    outputs.close()
    assert not finished


def test_several_items_are_worked_on_ahead_and_come_in_order():
    three_at_once, begun = threading.Barrier(3, timeout=60), []

    def work(item):
        begun.append(item)
        three_at_once.wait()
        return item

    for number, output in enumerate(ahead(work, range(9), 3)):
        assert output == number
        assert max(begun) <= number + 3
    assert number == 8
    assert torch.get_num_threads() == threads_of_a_new_thread() == 3


@pytest.mark.parametrize(
    ("device", "threads", "is_own", "readers"),
    [("meta", 16, False, 4), ("meta", 4, False, 2), ("meta", 16, True, 1), ("cpu", 16, False, 1)],
)
def test_several_threads_read_for_another_device_unless_the_preprocessing_is_a_users(device, threads, is_own, readers):
    network = RetinaNet(DEFAULT_RECIPE).to(device)
    loader = ScanLoader(ScanDataset([], dict if is_own else PrepareScand(network)))
    torch.set_num_threads(threads)
    assert Cohort(SimpleNamespace(network=network), loader)._readers() == readers


@pytest.fixture
def cohort(phantoms, tmp_path):
    (folder := tmp_path / "scans").mkdir()
    for scan in sorted(phantoms.parent.glob("phantom-*.nii.gz"))[:5]:
        shutil.copy(scan, folder)
    return folder


@pytest.fixture
def detecting_threads(monkeypatch):
    threads, detect = set(), Pipeline.detect

    def recorded(*arguments):
        threads.add(threading.current_thread())
        return detect(*arguments)

    monkeypatch.setattr(Pipeline, "detect", recorded)
    return threads


def detect(cohort, name, **keys):
    run("detect", {"weights": str(SHIPPED)} | keys, input=str(cohort), output_dir=str(cohort.parent / name))


def results_with_a_failure(cohort, name, precision):
    with pytest.raises(SystemExit, match="1 of 5 scans failed"):
        detect(cohort, name, precision=precision)
    return read_json(cohort.parent / name / "detections.json"), (cohort.parent / name / "findings.csv").read_text()


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_two_scans_at_once_give_exactly_the_results_of_one_at_a_time(cohort, detecting_threads, monkeypatch, precision):
    monkeypatch.setattr(compact, "_MIN_PLANE", 0)
    torch.set_num_threads(2)
    (cohort / "phantom-01.nii.gz").write_bytes((cohort / "phantom-01.nii.gz").read_bytes()[:2000])
    together = results_with_a_failure(cohort, "together", precision)
    assert threading.main_thread() not in detecting_threads
    assert [scan["status"] for scan in together[0]] == ["ok", "failed", "ok", "ok", "ok"]
    assert len(together[1].splitlines()) > 8

    monkeypatch.setattr(Pipeline, "runs_two_at_once", False)
    assert results_with_a_failure(cohort, "alone", precision) == together
    assert threading.main_thread() in detecting_threads

    monkeypatch.setattr(Cohort, "_readers", lambda _: 3)
    assert results_with_a_failure(cohort, "read_ahead", precision) == together


def test_no_more_than_two_scans_are_in_memory(cohort, monkeypatch):
    held, counts, prepare = weakref.WeakSet(), [], ScanDataset.prepare

    def counted(dataset, case, scan):
        held.add(scan)
        counts.append(len(held))
        return prepare(dataset, case, scan)

    monkeypatch.setattr(ScanDataset, "prepare", counted)
    torch.set_num_threads(2)
    detect(cohort, "found", measurement=False, second_stage=False)
    assert len(counts) == 5
    assert max(counts) <= 2


class OwnEvaluator(DetectionEvaluator):
    pass


@pytest.mark.parametrize(
    "part",
    [
        {"postprocessing#transforms": [{"_target_": "Identityd", "keys": "box"}]},
        {"inferer": {"_target_": "SimpleInferer"}},
        {"handlers": [{"_target_": "GarbageCollector", "trigger_event": "iteration"}]},
        {"evaluator#_target_": f"{__name__}.OwnEvaluator"},
        {"measurer": "$__import__('types').SimpleNamespace(measure=lambda scan, boxes: [])"},
    ],
    ids=lambda part: next(iter(part)),
)
def test_a_users_own_part_sees_one_scan_at_a_time(cohort, detecting_threads, part):
    for scan in sorted(cohort.iterdir())[1:4]:
        scan.unlink()
    torch.set_num_threads(2)
    detect(cohort, "found", second_stage=False, **part)
    assert detecting_threads == {threading.main_thread()}
