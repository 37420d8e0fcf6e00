from pathlib import Path

from lungdet.records import Case, Findings, Source
from lungdet.training.intake import _save_split
from tests.running import read_json


def test_an_earlier_split_is_kept_only_if_it_differs(tmp_path):
    a, b = (Case(Source(name, Path(name)), Findings.of([[0, 0, 0, 5, 5, 5]])) for name in "ab")
    for _ in range(2):
        _save_split(tmp_path / "split.json", [a], [b])
    assert [path.name for path in tmp_path.iterdir()] == ["split.json"]
    _save_split(tmp_path / "split.json", [b], [a])
    held_out = {path.name: read_json(path)["validation"][0]["scan_id"] for path in tmp_path.iterdir()}
    assert held_out == {"split.json": "a", "split.1.json": "b"}
