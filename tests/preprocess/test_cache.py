from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lungdet.preprocess import cache
from lungdet.records import Source
from tests.writing import chest, write_volume


@pytest.fixture
def load(tmp_path):
    source = Source("a", write_volume(tmp_path / "a.mhd"))
    return lambda: cache.ScanCache(tmp_path / "cache", (1, 1, 1)).load(source).scan.hu


def test_a_scan_is_read_once_and_then_mapped(load, monkeypatch):
    first = load()
    monkeypatch.delattr(cache, "read_scan")
    assert isinstance(load(), np.memmap)
    assert np.array_equal(load(), first)


def test_a_change_to_the_data_file_alone_is_noticed(load, tmp_path):
    first = load()
    (tmp_path / "a.raw").write_bytes(chest(seed=1).T.tobytes())
    assert not np.array_equal(load(), first)


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_a_damaged_entry_is_made_again(load, tmp_path, suffix):
    first = np.array(load())
    (entry,) = (tmp_path / "cache").glob(f"*{suffix}")
    entry.write_bytes(entry.read_bytes()[:300])
    assert np.array_equal(load(), first)


def test_many_can_fill_the_cache_at_once(load, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        volumes = list(pool.map(lambda _: load(), range(8)))
    assert all(np.array_equal(volume, volumes[0]) for volume in volumes)
    assert len(list((tmp_path / "cache").iterdir())) == 2
