"""The disk cache is only an optimisation: whatever happens to it, a caller gets the right bytes."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import meshfuse
from meshfuse.support import cache

# The cache needs no torch, which would take most of the time of these processes.
PRELUDE = f"""
import os, resource, signal, sys, types
sys.modules["meshfuse"] = package = types.ModuleType("meshfuse")
package.__path__ = [{str(Path(meshfuse.__file__).parent)!r}]
from meshfuse.support import cache
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHFUSE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def in_new_process(code):
    return subprocess.run([sys.executable, "-B", "-c", PRELUDE + code], capture_output=True, text=True)


def fetch(source="source", payload=b"binary", target="target"):
    """The payload, and whether it had to be built."""
    built = []
    return cache.fetch_or_build(source, target, lambda: built.append(source) or payload), bool(built)


def test_an_entry_is_built_once():
    assert [fetch(), fetch()] == [(b"binary", True), (b"binary", False)]


def test_the_key_has_the_source_the_target_and_the_version(monkeypatch):
    fetch()
    assert fetch("other", b"1") == (b"1", True)
    assert fetch(payload=b"2", target="other") == (b"2", True)
    monkeypatch.setattr(cache, "VERSION", "other")
    assert fetch(payload=b"3") == (b"3", True)


def test_a_failed_build_leaves_no_entry():
    with pytest.raises(ZeroDivisionError):
        cache.fetch_or_build("source", "target", lambda: bytes(1 // 0))
    assert not cache.entries()


def test_processes_that_write_read_and_clear_at_once_get_whole_entries(folder):
    code = """
for round in range(20):
    for number in range(10):
        payload = bytes([number]) * 200_000
        assert cache.fetch_or_build(str(number), "target", lambda: payload) == payload
    cache.trim(round % 2 * 1_000_000)
"""
    with ThreadPoolExecutor(4) as pool:
        processes = list(pool.map(in_new_process, [code] * 4))
    assert [(process.returncode, process.stderr) for process in processes] == [(0, "")] * 4
    assert not list(folder.glob("*.partial"))


def test_a_process_killed_in_the_middle_of_a_write_leaves_no_entry(folder):
    killed = in_new_process("""
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
cache.fetch_or_build("source", "target", lambda: bytes(100_000))
""")
    assert killed.returncode == -signal.SIGXFSZ
    assert [(path.suffix, path.stat().st_size) for path in folder.iterdir()] == [(".partial", 1000)]
    assert [fetch(), fetch()] == [(b"binary", True), (b"binary", False)]
    cache.trim(0)
    assert not list(folder.iterdir())


def test_a_full_disk_leaves_nothing_behind(folder):
    process = in_new_process("""
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
assert cache.fetch_or_build("source", "target", lambda: bytes(100_000)) == bytes(100_000)
""")
    assert (process.returncode, process.stderr) == (0, "")
    assert not list(folder.iterdir())


DAMAGE = {
    "emptied": lambda entry: b"",
    "cut short": lambda entry: entry[:-1],
    "a bit flipped": lambda entry: entry[:-1] + bytes([entry[-1] ^ 1]),
    "zeroed": lambda entry: bytes(len(entry)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt_and_repaired(damage, folder):
    fetch()
    [path] = folder.iterdir()
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert [fetch(), fetch()] == [(b"binary", True), (b"binary", False)]


def test_an_entry_under_the_name_of_another_is_rebuilt(folder):
    fetch("first", b"first")
    [first] = folder.iterdir()
    fetch("second", b"second")
    [second] = set(folder.iterdir()) - {first}
    second.replace(first)
    assert fetch("first", b"first") == (b"first", True)


def test_a_function_runs_on_damaged_kernels(folder):
    def compile_and_run():
        assert meshfuse.jit(lambda x: (x * 2 + 1).sum())(torch.ones(100)) == 300
        return {path: path.read_bytes() for path in folder.iterdir()}

    whole = compile_and_run()
    for path, entry in whole.items():
        path.write_bytes(entry[: len(entry) // 2])
    rebuilt = compile_and_run()
    assert len(whole) == 2 and rebuilt.keys() == whole.keys()  # the graph and its kernel
    assert all(len(rebuilt[path]) > len(entry) // 2 for path, entry in whole.items())


def test_a_read_only_folder_is_read_and_left_as_it_is(folder):
    fetch()
    [path] = folder.iterdir()
    path.chmod(0o444)
    folder.chmod(0o555)
    process = in_new_process("""
os.chdir(cache.directory())
os.environ["MESHFUSE_CACHE_DIR"] = "."
if os.geteuid() == 0:  # root may write anywhere
    os.seteuid(65534)
assert cache.fetch_or_build("source", "target", lambda: b"built again") == b"binary"
assert cache.fetch_or_build("new", "target", lambda: b"new") == b"new"
""")
    folder.chmod(0o700)
    assert (process.returncode, process.stderr) == (0, "")
    assert list(folder.iterdir()) == [path]


def test_a_function_runs_where_the_folder_cannot_be_made(folder):
    folder.write_text("a file")
    x = torch.arange(7.0)
    assert torch.equal(meshfuse.jit(lambda x: x * 5 - 3)(x), x * 5 - 3)
    assert not cache.entries()


def test_writing_keeps_the_folder_near_the_limit(monkeypatch):
    limit = 1 << 20
    monkeypatch.setattr(cache, "SIZE_LIMIT", limit)
    monkeypatch.setattr(cache, "_BYTES_BETWEEN_TRIMS", cache._BYTES_BETWEEN_TRIMS * limit // (1 << 30))
    for number in range(1000):
        fetch(str(number), bytes(4000))
    assert 0.9 * limit < sum(status.st_size for _, status in cache.entries()) < 1.1 * limit


def test_the_least_recently_used_entries_go_first(folder):
    for age, source in enumerate(["new", "old", "oldest"]):
        before = set(folder.glob("*"))
        fetch(source, bytes(1000))
        [path] = set(folder.glob("*")) - before
        os.utime(path, (1000 - age, 1000 - age))
    fetch("oldest")
    cache.trim(2500)
    assert [fetch(source)[1] for source in ("new", "oldest", "old")] == [False, False, True]


def test_files_of_others_are_never_removed(folder):
    fetch()
    theirs = {folder / name for name in ("film.partial", "linux.kernel", "notes.txt")}
    for path in theirs:
        path.touch()
    cache.trim(0)
    assert set(folder.iterdir()) == theirs


def test_a_full_shelf_gives_up_its_least_recently_used_entry():
    shelf, payloads = cache.Shelf("key"), [bytes([number]) for number in range(cache.ENTRIES_PER_SHELF)]
    for payload in payloads:
        shelf.add(payload)
    places = {payload: place for place, payload in shelf}
    for age, payload in enumerate(payloads, 1):
        os.utime(places[payload], (age, age))
    shelf.mark_used(places[payloads[0]])
    assert [payload for _, payload in shelf] == [payloads[0], *payloads[:0:-1]]
    shelf.add(b"new")
    assert {payload for _, payload in shelf} == {*payloads, b"new"} - {payloads[1]}
    assert not list(cache.Shelf("another key"))
