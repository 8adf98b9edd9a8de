import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import read_text, write_all
from tests.support.disks import everything_in, small_disk

OLD = {"card": b"old card", "model": b"old model", "stale": b"old"}
NEW = {"card": b"new card", "model": b"new model", "figures": False, "figures/one": b"new"}

# Rewrites a folder, and sends itself a signal at its nth file operation.
WRITE = """
import itertools, os, sys
from pathlib import Path
from offline_rl._core.files import write_all

for point in range(1, 60):
    folder = Path(str(point))
    write_all({folder / "card": "old card", folder / "model": "old model", folder / "stale": "old"})
    if not os.fork():
        seen = itertools.count(1)
        def hook(event, arguments):
            if event.startswith(("open", "os.")) and event != "os.kill" and next(seen) == point:
                os.kill(os.getpid(), int(sys.argv[1]))
        sys.addaudithook(hook)
        new = {"card": "new card", "model": "new model", "figures/one": "new", "stale": None}
        write_all({folder / name: content for name, content in new.items()})
        os._exit(0)
    os.wait()
"""


def write_and_send(number):
    subprocess.run([sys.executable, "-c", WRITE, str(number.value)], check=True)


def write_new(folder, model=b"new model"):
    new = {"card": "new card", "figures/one": "new", "stale": None, "model": model}
    write_all({folder / name: content for name, content in new.items()})


def test_full_disk_leaves_all_the_old_files(tmp_path):
    with small_disk(tmp_path / "disk", 64) as disk:
        write_all({disk / name: content for name, content in OLD.items()})
        with pytest.raises(OSError, match="No space left") as raised:
            write_new(disk, model=bytes(100_000))
        assert raised.value.filename == str(disk / "model")
        assert everything_in(disk) == OLD

        write_new(disk)
        assert everything_in(disk) == NEW


def test_termination_at_any_point_lets_the_write_finish():
    write_and_send(signal.SIGTERM)
    assert [everything_in(folder) for folder in Path.cwd().iterdir()] == [NEW] * 59


@pytest.mark.parametrize("failing", ["card", "one", "model"])
def test_failed_rename_puts_the_old_files_back(monkeypatch, failing):
    def replace(source, target, real=os.replace):
        if Path(source).name.isdecimal() and Path(target).name == failing:
            raise OSError(errno.EIO, "Input/output error")
        real(source, target)

    write_all({Path(name): content for name, content in OLD.items()})
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(OSError, match=failing):
        write_new(Path.cwd())
    assert everything_in(Path.cwd()) == OLD


def test_kill_at_any_point_never_leaves_old_files_beside_new_ones():
    write_and_send(signal.SIGKILL)
    ages = set()
    for folder in Path.cwd().iterdir():
        visible = [content for name, content in everything_in(folder).items() if content and "/." not in f"/{name}"]
        ages.add(frozenset(content[:3] for content in visible))
    assert ages == {frozenset([b"old"]), frozenset(), frozenset([b"new"])}


def test_next_write_clears_what_a_kill_left():
    write_and_send(signal.SIGKILL)
    for scratch in Path.cwd().rglob(".offline-rl-*"):
        if not (scratch / ".lock").exists():  # It could be a live writer's that is just beginning, until it is old.
            for path in (scratch, *scratch.iterdir()):
                os.utime(path, (0, 0))
    assert list(Path.cwd().glob("*/.*"))
    for folder in Path.cwd().iterdir():
        write_new(folder)
        assert everything_in(folder) == NEW


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text_is_utf8_with_or_without_a_byte_order_mark(encoding):
    Path("file").write_text("S\xfcd", encoding=encoding)
    assert read_text(Path("file"), 100) == "S\xfcd"


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 5001), ("utf-16", 1)])
def test_other_encodings_are_refused_at_their_line(encoding, line):
    Path("file").write_text("a\n" * 5000 + "S\xfcd", encoding=encoding)
    with pytest.raises(OfflineRLError, match=f"line {line}, is not UTF-8 text. Save it as UTF-8"):
        read_text(Path("file"), 2**20)
