import os
import stat
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from workbench import cache
from workbench.checkpoint.fetched import make_room
from workbench.errors import WorkbenchError

A, B, C = (cache.key_of(name) for name in "abc")


def test_an_entry_comes_back_and_is_its_owners_alone(cache_folder, tmp_path):
    assert cache.recall(A) is None
    cache.keep(A, b"answer")
    assert (cache.recall(A), cache.recall(B)) == (b"answer", None)
    assert cache_folder.is_relative_to(tmp_path / "cache")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache_folder, cache_folder / A)] == [0o700, 0o600]


def test_a_key_tells_its_parts_apart_and_follows_our_code(monkeypatch):
    keys = {cache.key_of("ab", "c"), cache.key_of("a", "bc"), cache.key_of("abc"), cache.key_of("abc", "")}
    monkeypatch.setattr(cache, "source_digest", lambda: "edited")
    assert len(keys | {cache.key_of("abc")}) == 5


@pytest.mark.parametrize("damage", [lambda raw: b"", lambda raw: raw[:-1], lambda raw: raw[:-1] + b"!"])
def test_a_damaged_entry_is_not_recalled(cache_folder, damage):
    cache.keep(A, b"answer")
    (cache_folder / A).write_bytes(damage((cache_folder / A).read_bytes()))
    assert cache.recall(A) is None


def test_an_entry_under_another_name_is_not_recalled(cache_folder):
    cache.keep(A, b"answer")
    (cache_folder / A).rename(cache_folder / B)
    assert cache.recall(B) is None


def test_what_was_used_longest_ago_makes_room(cache_folder, monkeypatch):
    monkeypatch.setenv(cache.SIZE, "2.5KB")
    for age, key in enumerate((A, B)):
        cache.keep(key, bytes(1000))
        os.utime(cache_folder / key, (age, age))
    assert cache.recall(A)
    cache.keep(C, bytes(1000))
    cache.keep(B, bytes(3000))
    assert {path.name for path in cache_folder.iterdir()} == {A, C}


def test_it_leaves_most_of_a_small_disk_and_gives_way_to_an_export(cache_folder, tmp_path, monkeypatch):
    def held():
        return sum(path.stat().st_size for path in cache_folder.glob("*"))

    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=25_000 - held()))
    for key in (A, B, C):
        cache.keep(key, bytes(1000))
    assert 2000 < held() <= 2500
    assert make_room(tmp_path, 1000) < 23_000 and make_room(tmp_path, 24_500) == 25_000


def test_only_its_own_files_are_removed_and_a_failed_write_leaves_none(cache_folder, monkeypatch):
    cache.keep(A, bytes(1000))
    (cache_folder / "notes.txt").write_bytes(bytes(1000))
    (cache_folder / f"{B}x_1.partial").write_bytes(bytes(1000))
    monkeypatch.setenv(cache.SIZE, "100")
    (cache_folder / C).mkdir()  # so that the entry cannot take its name
    cache.keep(C, b"answer")
    assert {path.name for path in cache_folder.iterdir()} == {"notes.txt", C}


def test_a_size_of_0_switches_it_off(cache_folder, monkeypatch):
    cache.keep(A, b"answer")
    monkeypatch.setenv(cache.SIZE, "0")
    cache.keep(B, b"answer")
    assert cache.recall(A) is None and not (cache_folder / B).exists()
    monkeypatch.setenv(cache.SIZE, "plenty")
    with pytest.raises(WorkbenchError, match=f"{cache.SIZE} 'plenty' is not a size"):
        cache.recall(A)


def test_a_folder_that_cannot_be_made_costs_only_time(cache_folder, tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("a file")
    cache.keep(A, b"answer")
    assert cache.recall(A) is None
    monkeypatch.setenv("XDG_CACHE_HOME", "~no-such-user/cache")
    assert cache.recall(A) is None


def test_runs_at_once_get_a_whole_entry_or_none(cache_folder, monkeypatch):
    monkeypatch.setenv(cache.SIZE, "250KB")

    def run(number):
        key = (A, B, C)[number % 3]
        cache.keep(key, key.encode() * 1500)
        return cache.recall(key) in (None, key.encode() * 1500)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(run, range(120)))
