"""Reads of a shard that is elsewhere, with any room on disk."""

import random
import shutil
from types import SimpleNamespace

import pytest

from tests.hub import Disk
from workbench.checkpoint import ranges
from workbench.checkpoint.fetched import make_room
from workbench.checkpoint.ranges import RemoteShard, Stream, prefetched
from workbench.checkpoint.tensors import Shard, Stored, read_bytes
from workbench.progress import Cancelled, silent

SIZE = 160_000
CONTENT = random.Random(0).randbytes(SIZE)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "REQUEST_BYTES", 4_000)
    return Disk(10 * SIZE, tmp_path / "apart", monkeypatch)


class Remote:
    def __init__(self, keep_in):
        self.asked = []
        self.shard = Shard("shard", None, 0, 0, remote=RemoteShard("shard", SIZE, self.fetch, Stream(keep_in, True)))

    def fetch(self, start, count):
        assert 0 <= start < start + count <= SIZE
        self.asked.append(count)
        return CONTENT[start : start + count]

    def tensor(self, start, count):
        return Stored("U8", (count,), self.shard, start)

    def read_through(self):
        return b"".join(read_bytes(self.tensor(start, 100)) for start in range(0, SIZE, 100))


@pytest.mark.parametrize("room", [0, 0.05, 0.5, 10])
@pytest.mark.parametrize("keeps", [True, False])
def test_any_order_of_reads_and_prefetches_gives_the_files_bytes(disk, tmp_path, room, keeps):
    disk.size, remote, draw = int(room * SIZE), Remote(tmp_path if keeps else None), random.Random(1)

    def some():
        starts = (draw.randrange(SIZE) for _ in range(draw.randrange(8)))
        return [remote.tensor(start, min(draw.choice([0, 3, 200, 900, 25_000]), SIZE - start)) for start in starts]

    def work(depth):
        with prefetched(announced := some(), silent):
            for _ in range(3 * bool(depth)):
                work(depth - 1)
            for tensor in announced + some():
                assert read_bytes(tensor) == CONTENT[tensor.offset :][: tensor.shape[0]]

    work(3)
    assert sum(remote.shard.remote.copy(tmp_path / "copy")) == SIZE and (tmp_path / "copy").read_bytes() == CONTENT


def test_a_run_of_small_reads_takes_few_requests_and_little_disk(disk):
    remote = Remote(None)
    assert remote.read_through() == CONTENT
    assert len(remote.asked) < 60 and sum(remote.asked) < 1.01 * SIZE and disk.peak < SIZE / 2


@pytest.mark.parametrize(("room", "least", "most"), [(3, 0, 0), (1, 0.4, 0.8)])
def test_a_second_pass_fetches_only_what_half_of_the_free_space_cannot_hold(disk, tmp_path, room, least, most):
    disk.size, remote = room * SIZE, Remote(tmp_path)
    remote.read_through()
    remote.asked.clear()
    assert remote.read_through() == CONTENT and least * SIZE <= sum(remote.asked) <= most * SIZE


def test_a_disk_that_fills_meanwhile_ends_nothing(disk, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10 * SIZE))
    disk.size, remote = SIZE // 10, Remote(tmp_path)
    with prefetched([remote.tensor(0, SIZE)], silent):
        assert remote.read_through() == CONTENT


def test_what_is_kept_gives_way_to_an_export(disk, tmp_path):
    disk.size, remote = 2 * SIZE, Remote(tmp_path)
    remote.read_through()
    assert make_room(tmp_path, SIZE // 2) <= 1.01 * SIZE
    assert make_room(tmp_path, 3 * SIZE // 2) == 2 * SIZE
    assert remote.read_through() == CONTENT and disk.used < SIZE / 2


def test_a_cancelled_prefetch_holds_nothing_half_fetched(disk, tmp_path):
    def cancel(task, done, total):
        raise Cancelled

    remote = Remote(tmp_path)
    with pytest.raises(Cancelled), prefetched([remote.tensor(0, SIZE)], cancel):
        pass
    assert remote.shard.remote.missing(0, SIZE) == [(0, SIZE)] and remote.read_through() == CONTENT
