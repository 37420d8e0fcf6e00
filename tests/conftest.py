import functools
import gc
import logging
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

from lungdet.anatomy.reading import read_scan
from lungdet.planning import survey
from lungdet.scans.phantoms import write_phantoms

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting garbage among the objects of torch's and MONAI's modules takes half a second each time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The longest tests start first, so that the workers can share out the others and end together."""
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A captured log may name a file that is not UTF-8, which xdist cannot send."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report


@pytest.fixture(autouse=True)
def unconfigured_logging():
    """A task configures logging for its whole process, which must not reach the next test."""
    yield
    logging.getLogger("lungdet").setLevel(logging.NOTSET)
    logging.root.handlers = [handler for handler in logging.root.handlers if handler.name != "console"]


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real CT in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def real_dicom(real_data, tmp_path_factory):
    """A folder that holds LIDC-IDRI-0001/ and Lung_Dx-A0002/."""
    folder = tmp_path_factory.mktemp("dicom")
    for archive in (real_data / "dicom").glob("*.tar.xz"):
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("startup")), prepend=os.pathsep)
        yield


@pytest.fixture
def tmp_path(tmp_path, request):
    """Emptied unless the test fails, as a run writes gigabytes. The folder stays, so that its name is not reused."""
    failures = request.session.testsfailed
    yield tmp_path
    if request.session.testsfailed == failures:
        shutil.rmtree(tmp_path, ignore_errors=True)
        tmp_path.mkdir(exist_ok=True)


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """The data list of five small training phantoms, the last without nodules, and three for validation."""
    folder = tmp_path_factory.mktemp("phantoms")
    # Every training run surveys its scans. These never change, so the survey reads each only once.
    read_once = functools.cache(read_scan)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(survey, "read_scan", lambda one: (read_once if one.path.parent == folder else read_scan)(one))
        yield write_phantoms(folder, training=5, validation=3, extent_mm=(96, 72, 64))


@pytest.fixture
def blank_charts(monkeypatch):
    """For tests that never look at a chart: it is plotted but not rendered, which is a quarter of a tiny run."""
    monkeypatch.setattr("lungdet.report.charts._save", lambda *_: b"")


@pytest.fixture
def tiny(phantoms, tmp_path):
    """The keys of a training run that takes a second, in `tmp_path`."""
    return {
        "bundle_root": str(tmp_path),
        "data_list_file_path": str(phantoms),
        "device": "cpu",
        "precision": "fp32",
        "epochs": 2,
        "steps_per_epoch": 4,
        "batch_size": 2,
        "patch_size": [24, 24, 24],
    }
