"""The store, the registry and the ledger, without a server."""

import contextlib
import sqlite3
import time

import pytest
import torch

import mixwell as mx
from mixwell_kernels.runtime import backend_for
from mixwell_server.base import memory
from mixwell_server.calls import ledger
from mixwell_server.calls.core import Core
from mixwell_server.calls.transaction import Transaction
from mixwell_server.rebuild import rebuild
from mixwell_server.resources.chains import ChainSet
from mixwell_server.resources.resource import Data
from mixwell_server.resources.retention import Retention, parse_duration
from mixwell_server.store.index import Index, Message, RequestRow
from mixwell_server.store.snapshot import Snapshot, read_snapshot, write_snapshot


@contextlib.contextmanager
def opened(folder, **retention):
    core = Core(backend_for(memory.HOST), Retention(**retention), folder)
    try:
        yield core
    finally:
        core.store.close()


def added(core, owner="ada", temporary=False):
    call = Transaction(core, owner)
    data = call.add(Data(torch.arange(5.0), temporary))
    call.finish(None)
    return data.id


def ids(core):
    return {handle.id for handle in core.registry.handles()}


def test_a_file_gives_back_any_snapshot_and_notices_any_changed_byte(tmp_path):
    base, path = torch.arange(12.0).reshape(3, 4), tmp_path / "file"
    tensors = {"z": base.T, "__metadata__": base[1], "json": torch.tensor(True), "empty": torch.ones(0, 3)}
    checksum = write_snapshot(path, Snapshot({"big": 2**64 - 1, "nan": float("inf"), "é": [None]}, tensors))
    found = read_snapshot(path, checksum)
    assert list(found.tensors) == list(tensors) and found.fields["big"] == 2**64 - 1
    torch.testing.assert_close(found.tensors, tensors, rtol=0, atol=0)
    content = path.read_bytes()
    for at in range(0, len(content), 3):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(Exception, match=r"checksum|header|metadata|offset"):
            read_snapshot(path, checksum)


def test_only_committed_resources_return_and_only_to_their_owner(tmp_path):
    (tmp_path / "lost+found").mkdir()
    with opened(tmp_path) as core:
        kept = added(core)
        Transaction(core, "ada").add(Data(torch.ones(1)))
        assert ids(core) == {kept}
        (tmp_path / "resources/half-written").write_bytes(b"?")
    with opened(tmp_path) as core:
        assert ids(core) == {kept} and len(list(tmp_path.glob("resources/*"))) == 1
        assert Transaction(core, "ada").get(Data, kept).host.tolist() == [0, 1, 2, 3, 4]
        assert not core.registry.owned_by("bo")
        for owner, kind in ("bo", Data), ("ada", ChainSet):
            with pytest.raises(mx.NotFoundError):
                Transaction(core, owner).get(kind, kept)


def test_a_change_does_not_bring_back_what_was_deleted_meanwhile(tmp_path):
    with opened(tmp_path) as core:
        changer, deleter, data_id = Transaction(core, "ada"), Transaction(core, "ada"), added(core)
        with changer.hold(Data, data_id):
            changer.changed_state = True
        assert changer.find(Data, data_id).lock.locked()
        deleter.delete(data_id)
        deleter.finish(None)
        changer.finish(None)
    with opened(tmp_path) as core:
        assert not ids(core) and not list(tmp_path.glob("resources/*"))


@pytest.mark.parametrize("damage", ["emptied", "cut", "overwritten", "removed"])
def test_a_damaged_index_is_refused_and_no_file_is_touched(tmp_path, damage):
    with opened(tmp_path) as core:
        added(core)
    index = tmp_path / "index.sqlite"
    content = index.read_bytes()
    spoilt = {"cut": content[:6000], "overwritten": content[:4096] + b"?" * (len(content) - 4096)}
    index.unlink() if damage == "removed" else index.write_bytes(spoilt.get(damage, b""))
    with pytest.raises(mx.DataLossError, match=r"index\.sqlite is damaged"), opened(tmp_path):
        pass
    index.write_bytes(content)
    with opened(tmp_path) as core:
        assert len(Transaction(core, "ada").get(Data, *ids(core)).host) == 5


def test_a_rebuilt_index_names_what_it_doubts_and_a_sound_one_is_kept(tmp_path):
    def file_of(resource_id):
        return next(tmp_path.glob(f"resources/{resource_id}*"))

    with opened(tmp_path) as core:
        whole, headless, flipped = added(core, "bo"), added(core), added(core)
        with pytest.raises(mx.PreconditionError, match="in use"):
            rebuild(tmp_path)
    with pytest.raises(mx.PreconditionError, match="is not damaged"):
        rebuild(tmp_path)
    (tmp_path / "index.sqlite").write_bytes(b"?" * 5000)
    file_of(headless).write_bytes(file_of(headless).read_bytes().replace(b"ada", b"adb"))
    file_of(flipped).write_bytes(file_of(flipped).read_bytes()[:-1] + b"?")
    assert rebuild(tmp_path)[0].startswith(f"{headless}: left out")
    with opened(tmp_path) as core:
        assert ids(core) == {whole, flipped} and list(tmp_path.glob(f"set-aside-*/{headless}*"))
        assert Transaction(core, "bo").get(Data, whole).host.tolist() == [0, 1, 2, 3, 4]
        with pytest.raises(mx.DataLossError):
            Transaction(core, "ada").get(Data, flipped)


def test_files_that_the_index_could_not_take_are_removed(tmp_path, monkeypatch):
    def fail(*_):
        raise sqlite3.OperationalError("disk I/O error")  # what a quota gives

    with opened(tmp_path) as core:
        monkeypatch.setattr(Index, "put_resource", fail)
        with pytest.raises(mx.LimitError, match="could not write"):
            added(core)
        assert not list(tmp_path.glob("resources/*"))


def test_a_newer_format_and_an_unusable_folder_are_refused(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "index.sqlite")) as index:
        index.execute("PRAGMA user_version = 2")
    for folder, words in (tmp_path, "has format 2"), (tmp_path / "index.sqlite", "cannot be used"):
        with pytest.raises(mx.PreconditionError, match=words), opened(folder):
            pass


def test_resources_expire_only_with_a_ttl_which_runs_from_their_last_use(tmp_path, monkeypatch):
    def days_later(days, began=time.time()):  # noqa: B008
        monkeypatch.setattr(time, "time", lambda: began + days * 86_400)

    with opened(tmp_path) as core:
        unused, used, held, _ = added(core), added(core), added(core), added(core, temporary=True)
        days_later(1000)
        Transaction(core, "ada").get(Data, used)
        core.registry.expire()
        core.registry.store_uses(60)
        assert ids(core) == {unused, used, held}
    days_later(1001)
    with opened(tmp_path, ttl=parse_duration("--ttl", "2d")) as core:
        with Transaction(core, "ada").hold(Data, held):
            days_later(1001.5)
            core.registry.expire()
        assert ids(core) == {used, held}
    assert len(list(tmp_path.glob("resources/*"))) == 2


@pytest.mark.parametrize("text", ["", "0", "-1h", "1w", "nan", "1e3"])
def test_a_bad_duration_is_refused(text):
    with pytest.raises(mx.InvalidArgumentError, match="--ttl is"):
        parse_duration("--ttl", text)


def test_the_ledger_is_bounded_in_memory_and_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_REQUESTS", 5)
    with opened(tmp_path) as core:
        running, _ = core.ledger.open("ada", "long", 0)
        for number in range(12):
            call = Transaction(core, "ada")
            call.record, _ = core.ledger.open("ada", str(number), 0)
            call.add(Data(torch.ones(1)))
            call.finish(b"%d" % number)
            call.end()
        assert core.ledger.open("ada", "long", 0) == (running, False)
        core.ledger.note_commit(
            running, RequestRow(running.key, 0, None, 0, True, Message(ledger.ANSWER, bytes(1 << 26)))
        )
        assert core.ledger.message(running, ledger.ANSWER) is None
    with opened(tmp_path) as core:
        entry, new = core.ledger.open("ada", "11", 0)
        assert not new and core.ledger.message(entry, ledger.ANSWER) == b"11"
        assert core.ledger.open("bo", "11", 0)[1] and core.ledger.open("ada", "7", 0)[1]
