import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lungdet.preprocess import cache
from lungdet.preprocess.cache_folder import trim_cache
from lungdet.records import Source
from tests.running import run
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


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
@pytest.mark.parametrize("place", [0, 0.3, 0.9])
def test_a_zeroed_stretch_in_an_entry_is_noticed(load, tmp_path, caplog, suffix, place):
    first = np.array(load())
    (entry,) = (tmp_path / "cache").glob(f"*{suffix}")
    content, times = entry.read_bytes(), entry.stat()
    start = int(place * len(content))
    entry.write_bytes(content[:start] + bytes(200) + content[start + 200 :])
    os.utime(entry, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert np.array_equal(load(), first)
    assert "is damaged" in caplog.text


def test_an_unchanged_entry_is_verified_only_once(load, monkeypatch):
    monkeypatch.setattr(cache, "_CLOCK_TICK_NS", -(10**9))
    load(), load()
    monkeypatch.delattr(cache, "checksum")
    assert isinstance(load(), np.memmap)


def test_an_entry_from_other_checks_is_not_reused(load, tmp_path, monkeypatch):
    load()
    monkeypatch.setattr(cache, "code_digest", lambda: "changed")
    load()
    assert len(list((tmp_path / "cache").glob("*.npy"))) == 2


@pytest.mark.parametrize(
    ("written", "name"),
    [(".mhd", "a.mhd"), (".mhd", "a.mha"), (".nhdr", "a.nhdr"), (".nhdr", "a.nrrd"), (".hdr", "a.hdr")],
)
@pytest.mark.parametrize("by_folder", [False, True])
def test_the_fingerprint_follows_the_data_file_behind_any_header(tmp_path, written, name, by_folder):
    header = write_volume(tmp_path / f"a{written}").rename(tmp_path / name)
    (data,) = set(tmp_path.iterdir()) - {header}
    source = Source("a", tmp_path if by_folder else header)
    before = cache.fingerprint(source)
    assert cache.fingerprint(source) == before
    data.write_bytes(chest(seed=1).T.tobytes())
    os.utime(data, (1e9, 1e9))
    assert cache.fingerprint(source) != before


def test_many_can_fill_the_cache_at_once(load, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        volumes = list(pool.map(lambda _: load(), range(8)))
    assert all(np.array_equal(volume, volumes[0]) for volume in volumes)
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_only_the_user_may_read_the_cache_and_new_permissions_of_a_scan_add_nothing(load, tmp_path):
    load()
    files = set((tmp_path / "cache").iterdir())
    assert files and not any(path.stat().st_mode & 0o077 for path in (tmp_path / "cache", *files))
    for name in ("a.mhd", "a.raw"):
        (tmp_path / name).chmod(0o400)
    load()
    assert set((tmp_path / "cache").iterdir()) == files


def test_the_cache_loses_what_was_used_longest_ago_and_never_a_file_of_the_users(load, tmp_path):
    load()
    used = set((folder := tmp_path / "cache").iterdir())
    for path in used:
        os.utime(path, (0, 0))
    cache.ScanCache(folder, (2, 2, 2)).load(Source("a", tmp_path / "a.mhd"))
    for path in set(folder.iterdir()) - used:
        os.utime(path, (1000, 1000))
    load()
    (notes := folder / "notes.npy").write_text("mine")
    trim_cache(folder, sum(path.stat().st_size for path in used))
    assert set(folder.iterdir()) == {*used, notes}
    run("clear_cache", cache_dir=folder)
    assert list(folder.iterdir()) == [notes]
