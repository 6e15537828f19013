import errno
import itertools
import json
import os
import shutil
import sys

import pytest
from clusterproof.programs import checkpoints, storage
from clusterproof.programs.checkpoints import CheckpointError, Checkpoints


def save(location, step, keep=3):
    with Checkpoints(location, keep).save(step, note=f"step {step}") as folder:
        (folder / "nested").mkdir()
        (folder / "nested/weights").write_bytes(bytes([step]) * 100_000)
        (folder / "manifest.json").write_text("the user's own")


def restored_step(location, tmp_path):
    into = tmp_path / "restored"
    shutil.rmtree(into, ignore_errors=True)
    found = Checkpoints(location).restore(into)
    if found:
        assert (into / "nested/weights").read_bytes() == bytes([found.step]) * 100_000
        assert found.metadata == {"note": f"step {found.step}"}
    return found and found.step


def steps(location):
    return [int(folder.name.split("-")[3]) for folder in sorted(location.glob("checkpoint-0*"))]


def damage(location, step, name="files/nested/weights"):
    (file,) = location.glob(f"*-step-{step}-*/{name}")
    file.write_bytes(file.read_bytes()[:-1])


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def test_keeps_the_last_few_and_nothing_of_the_users_is_touched(store, tmp_path):
    assert restored_step(store, tmp_path) is None
    own = [store / "checkpoint", store / "checkpoint-500/model.bin", store / "ckpt-1.index"]
    for file in own:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    for step in (8, 9, 10, 11, 2):
        save(store, step)
    assert steps(store) == [10, 11, 2]
    assert restored_step(store, tmp_path) == 2
    assert all(file.read_text() == "mine" for file in own)


@pytest.mark.parametrize("name", ["files/nested/weights", "manifest.json"])
def test_a_damaged_checkpoint_is_passed_over_and_does_not_count(store, tmp_path, name):
    for step in (1, 2):
        save(store, step)
    damage(store, 2, name)
    assert restored_step(store, tmp_path) == 1
    save(store, 3, keep=2)
    assert steps(store) == [1, 3]


def test_an_edited_manifest_fails_its_own_checksum(store, tmp_path):
    save(store, 1)
    (manifest,) = store.glob("*/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"step": 7}))
    with pytest.raises(CheckpointError, match="manifest fails its checksum"):
        restored_step(store, tmp_path)


def test_a_later_format_is_neither_read_nor_pruned(store, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT", 2)
        save(store, 1)
    with pytest.raises(CheckpointError, match="format 2"):
        restored_step(store, tmp_path)
    save(store, 2, keep=1)
    assert steps(store) == [1, 2]


def test_a_store_that_garbles_a_save_keeps_the_only_good_one(store, tmp_path, monkeypatch):
    save(store, 1, keep=1)
    monkeypatch.setattr(shutil, "copyfileobj", lambda source, target, _: target.write(source.read(50_000)))
    with pytest.raises(CheckpointError, match="did not read back whole"):
        save(store, 2, keep=1)
    monkeypatch.undo()
    assert restored_step(store, tmp_path) == 1


def test_an_outage_is_not_taken_for_an_empty_store(store, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    save(store, 1)
    monkeypatch.setattr(storage.Folder, "open", fail)
    with pytest.raises(CheckpointError, match="Input/output error"):
        restored_step(store, tmp_path)


def test_a_block_that_fails_or_writes_nothing_saves_nothing(store):
    with pytest.raises(ZeroDivisionError), Checkpoints(store).save(1) as folder:
        (folder / "weights").write_text(str(1 / 0))
    with pytest.raises(CheckpointError, match="nothing was written"), Checkpoints(store).save(1):
        pass
    assert not store.exists()


class Killed(BaseException):
    """Passes every handler in the code under test."""


def test_stopped_before_any_line_that_changes_the_store_one_whole_checkpoint_remains(store, tmp_path, monkeypatch):
    for name in ("rename", "replace", "link", "symlink"):
        monkeypatch.delattr(os, name)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    found = []
    for stop_at in itertools.count(1):
        shutil.rmtree(store, ignore_errors=True)
        save(store, 1)
        lines = itertools.count(1)

        def trace(frame, event, _, lines=lines, stop_at=stop_at):
            if event == "line" and next(lines) == stop_at:
                raise Killed
            return trace if frame.f_code.co_name in ("put", "remove", "copyfileobj") else None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            save(store, 2, keep=1)
            break
        except Killed:
            pass
        finally:
            sys.settrace(previous)
        found.append(restored_step(store, tmp_path))
    assert len(found) > 50 and found == sorted(found) and set(found) == {1, 2}
