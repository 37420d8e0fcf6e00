"""Files of the wrong kind, and files that would exhaust time or memory."""

import os
import pickle
import zipfile
from pathlib import Path

import openpyxl
import pytest

from lungdet.errors import LungdetError
from lungdet.labels.study import load_study
from lungdet.output.predictions import read_predictions, read_scan_ids
from tests.labels.writing import load, messages, write
from tests.writing import write_series

READERS = {
    "annotations": lambda scan, path: load(scan, path),
    "list": lambda _, path: load_study(data_list=path),
    "predictions": lambda _, path: read_predictions(path),
    "scans": lambda _, path: read_scan_ids(path),
}
every_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


@every_reader
@pytest.mark.parametrize(
    ("content", "kind"),
    [
        ("<annotation>\n<object/></annotation>", "XML"),
        (pickle.dumps({}), "pickle"),
        (None, "DICOM"),
        (b"\1\2\3\0\0\0", "binary"),
    ],
)
def test_a_file_of_another_kind_is_called_what_it_is(scan, read, content, kind):
    path = write(scan.parent / "file", content) if content else write_series(scan.parent / "ct")[0]
    with pytest.raises(LungdetError, match=f"is [a-zA-Z ]*{kind}"):
        read(scan, path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"1.2.3": {"1.2.4": []}}', r"is JSON, but neither.*Labels are read from"),
        ('{"training": []}', "--data_list_file_path"),
        ("Lesion,Position\nfirst,left", "headings are not known: 'Lesion', 'Position'"),
    ],
)
def test_unknown_labels_are_told_what_is_accepted(scan, content, message):
    with pytest.raises(LungdetError, match=message):
        load(scan, write(scan.parent / "file", content))


@every_reader
def test_a_pipe_is_refused_without_waiting(scan, read):
    os.mkfifo(scan.parent / "pipe.csv")
    with pytest.raises(LungdetError, match=r"pipe\.csv is a pipe"):
        read(scan, scan.parent / "pipe.csv")


@every_reader
def test_a_huge_file_is_refused_unread(scan, read):
    path = write(scan.parent / "huge.csv", "a," * 2**20)
    os.truncate(path, 10**9)
    with pytest.raises(LungdetError, match=r"huge\.csv has (1,000 MB|a line of over 1 MB)"):
        read(scan, path)


@every_reader
def test_deeply_nested_json_is_refused(scan, read):
    with pytest.raises(LungdetError, match=r"deep\.json is JSON"):
        read(scan, write(scan.parent / "deep.json", "[" * 200_000 + "]" * 200_000))


@every_reader
def test_a_lack_of_permission_is_called_so(scan, read, monkeypatch):
    path, real_open = write(scan.parent / "locked.csv", "a"), Path.open

    def locked(self, *arguments, **keys):  # permissions do not stop root
        if self == path:
            raise PermissionError(13, "Permission denied")
        return real_open(self, *arguments, **keys)

    monkeypatch.setattr(Path, "open", locked)
    with pytest.raises(LungdetError, match=r"(?i)locked\.csv cannot be opened: permission denied"):
        read(scan, path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<LidcReadMessage>" + "<a>" * 200_000, "nested too deeply"),
        ('<!DOCTYPE x [<!ENTITY a "b">]>\n<LidcReadMessage></LidcReadMessage>', "entities"),
    ],
    ids=["nesting", "entities"],
)
def test_xml_that_could_exhaust_memory_is_refused(scan, text, cause):
    assert cause in messages(load(scan, write(scan.parent / "a.xml", text)).problems)


def test_a_bloated_workbook_is_refused(scan):
    path = scan.parent / "rows.xlsx"
    openpyxl.Workbook().save(path)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(61 * 10**6))
    with pytest.raises(LungdetError, match="too large a workbook"):
        load(scan, path)
