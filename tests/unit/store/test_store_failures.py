"""Bad settings, outages, processes that race, fork, exit or are killed."""

import logging
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import pytest
from bytebudget import Guard, SettingsError, StoreError
from bytebudget._store import Kind, Store, front, open_store
from bytebudget._store.memory import Memory

from tests.support.provider import Provider
from tests.support.stores import reopen, until
from tests.support.wires import CHAT
from tests.unit.store.test_store import DAY, Note

C, T, L = Kind.CHECKPOINT, Kind.CALL, Kind.LIMIT
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals or file modes")


def worker(spec, code, launcher=()):
    """Starts a process that has `store` open."""
    start = "import os, sys, time\nfrom bytebudget._store import open_store\n"
    return subprocess.Popen(
        [*launcher, sys.executable, "-c", f"{start}store = open_store(sys.argv[1])\n{code}", spec],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output(process):
    with process:
        try:
            printed = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 0, printed
    return printed


def refused(spec, match):
    with pytest.raises(SettingsError, match=match) as caught:
        open_store(spec)
    assert caught.value.key == "store"
    assert str(caught.value).startswith("store: ")
    assert "hunter2" not in f"{caught.value} {caught.value.__cause__}"


def test_one_store_for_each_spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert open_store(None) is open_store(None)
    assert not open_store(None).blocking
    assert open_store("a.db") is open_store(tmp_path / "a.db") is not open_store("b.db")
    assert open_store("a.db").blocking


def test_bad_specs(tmp_path):
    refused("postgres://me:hunter2@127.0.0.1/db", "unknown scheme postgres://")
    refused(" redis://:hunter2@127.0.0.1", "starts with redis://")
    refused(tmp_path / "no" / "store.db", "folder .* does not exist")
    refused(tmp_path, "not a file")
    for spec in ("", ":memory:", 5, b"store.db"):
        refused(spec, "give a path")


def test_bad_urls():
    pytest.importorskip("redis")
    refused("redis://me:hunter2/x@127.0.0.1", "percent-encoded")
    refused("redis://:hunter2@127.0.0.1?no_such_option=1", "bad port or option")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    monkeypatch.delitem(sys.modules, "bytebudget._store.redis", raising=False)
    refused("redis://127.0.0.1/15", r"the redis extra: pip install '\.\[redis\]'")


def test_files_that_are_not_ours_are_left_alone(tmp_path):
    text, foreign, newer = (tmp_path / name for name in ("text", "foreign", "newer"))
    text.write_text("my notes\n" * 100)
    reopen(str(newer))
    for path, statement in ((foreign, "CREATE TABLE t (x)"), (newer, "PRAGMA user_version = 99")):
        with closing(sqlite3.connect(path)) as db:
            db.execute(statement)
    for path, why in ((text, "not a database"), (foreign, "another program"), (newer, "99")):
        before = path.read_bytes(), path.stat().st_mode
        refused(path, why)
        assert (path.read_bytes(), path.stat().st_mode) == before


@posix
@pytest.mark.parametrize("before", ["", "open(path, 'w').close()"])
def test_only_the_owner_can_read_the_files(tmp_path, before):
    folder = tmp_path / "files"
    folder.mkdir()
    code = f"os.umask(0)\npath = {str(folder / 's')!r}\n{before}\nopen_store(path).add(b'c', b'')"
    output(worker(str(tmp_path / "other"), code + "\nos._exit(0)"))
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
    assert modes == {"s": 0o600, "s-wal": 0o600, "s-shm": 0o600}


@pytest.mark.servers
def test_redis_keys_are_versioned_and_expire(redis_server):
    store = open_store(redis_server.url.replace("redis", "valkey", 1) + "&decode_responses=yes")
    store.add(C + b"\xff", b"\xff")
    store.put(T + b"1", b"")
    store.put(L + b"1", b"")
    store.note(Note(time.time()))
    assert store.flush()
    with redis_server.client() as client:
        days = {key: round(client.ttl(key) / DAY) for key in client.scan_iter()}
    assert all(key.startswith(b"bytebudget:1:") and 1 <= days[key] <= 32 for key in days)
    entries = (C + b"\xff", T + b"1", L + b"1")
    assert [days[b"bytebudget:1:entry:" + key] for key in entries] == [30, 1, 7]


@pytest.mark.servers
def test_get_is_one_command(redis_server):
    store = open_store(redis_server.url)
    store.get([L])
    with redis_server.client() as client:
        client.config_resetstat()
        store.get([C + b"%d" % n for n in range(20_000)])
        calls = {name: row["calls"] for name, row in client.info("commandstats").items()}
    assert {name: n for name, n in calls.items() if "config" not in name} == {"cmdstat_mget": 1}


def test_the_first_of_racing_processes_wins(shared_spec):
    code = "print([store.add(b'c%d' % n, b'%d' % os.getpid()) for n in range(100)])"
    first, *others = map(output, [worker(shared_spec, code) for _ in range(4)])
    assert others == [first] * 3


def test_what_is_waiting_is_written_at_exit(shared_spec):
    assert not output(worker(shared_spec, "for n in range(3000): store.put(b't%d' % n, b'')"))
    assert len(open_store(shared_spec).scan(T)) == 3000


@posix
def test_children_of_a_busy_parent_work_and_write_nothing_twice(shared_spec):
    code = """
import multiprocessing, threading, warnings
from bytebudget._store import Row
warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
class Note:
    def row(self): return Row(time.time(), {"n": 1}, None)
def churn():
    while True:
        store.put(b"tbusy", b"")
        store.get([b"tbusy"])
def child(n):
    assert store.add(b"cparent", b"late") == b"first"
    store.put(b"l%d" % n, b"")
    store.note(Note())
    assert not store.degraded
store.add(b"cparent", b"first")
threading.Thread(target=churn, daemon=True).start()
for n in range(8):
    store.note(Note())
    process = multiprocessing.get_context("fork").Process(target=child, args=(n,))
    process.start()
    process.join()
"""
    assert not output(worker(shared_spec, code))
    store = open_store(shared_spec)
    assert len(store.scan(L)) == 8
    assert store.totals(time.time() - DAY, time.time()) == {"n": 16}


@posix
def test_a_file_is_whole_after_its_writer_is_killed(tmp_path):
    path = str(tmp_path / "store.db")
    code = """
for n in range(10**9):
    store.put(b"t%d" % n, b"x" * 20_000)
    store.add(b"c%d:%d" % (os.getpid(), n), b"y" * 50_000)
    print(n, flush=True)
"""
    for lines in (1, 10, 40):
        with worker(path, code) as process:
            done = [int(process.stdout.readline()) for _ in range(lines)]
            process.kill()
        keys = [b"c%d:%d" % (process.pid, n) for n in done]
        assert reopen(path).get(keys) == dict.fromkeys(keys, b"y" * 50_000)
        with closing(sqlite3.connect(path)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


DISK = """
import logging, resource, sqlite3, subprocess
from contextlib import closing, suppress
from bytebudget import Guard, SettingsError
from bytebudget._store import front
front._RETRY = (0.02, 0.1)
logging.basicConfig(format="%(levelname)s %(message)s")
path = os.path.join(folder, "store.db")
def run(*command):
    subprocess.run(command, check=True)
def elsewhere(code):
    run(sys.executable, "-c", f"from bytebudget._store import open_store as o; o({path!r}).{code}")
def cap(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
def fill():
    with suppress(OSError), open(folder + "/fill", "wb", 0) as file:
        while True:
            file.write(bytes(4096))
def use_inodes():
    fill()
    with suppress(OSError):
        for n in range(100):
            open(f"{folder}/fill{n}", "w").close()
def clear():
    for name in os.listdir(folder):
        if name.startswith("fill"):
            os.remove(f"{folder}/{name}")
"""
UNCAP = "cap(resource.getrlimit(resource.RLIMIT_FSIZE)[1])"
DISK_FAULTS = {
    "no file may grow": ("cap(0)", UNCAP),
    "a write stops half way": ("cap(6000)", UNCAP),
    "full": ("fill()", "clear()"),
    "full, and out of inodes": ("use_inodes()", "clear()"),
    "read-only": tuple(f"run('mount', '-o', 'remount,{mode}', folder)" for mode in ("ro", "rw")),
}


@pytest.fixture(params=DISK_FAULTS)
def on_a_bad_disk(request, tmp_path):
    """Runs code in a process whose `folder` fails from `fail()` until `heal()`."""
    pytest.importorskip("resource")
    fail, heal = DISK_FAULTS[request.param]
    (folder := tmp_path / "disk").mkdir()
    launcher = []
    if heal != UNCAP:  # a small file system that only that process sees
        mount = 'mount -t tmpfs -o size=1m,nr_inodes=20 none "$0" && exec "$@"'
        launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(folder)]
        if not shutil.which("unshare") or subprocess.run([*launcher, "true"]).returncode:
            pytest.skip("cannot mount a file system")
    start = f"folder = {str(folder)!r}{DISK}def fail(): {fail}\ndef heal(): {heal}\n"
    return lambda code: output(worker(str(tmp_path / "other.db"), start + code, launcher))


@pytest.mark.parametrize("last_worker", ["none", "closed", "killed"])
def test_a_worker_starts_on_a_bad_disk_and_uses_it_once_it_can(on_a_bad_disk, last_worker):
    exists = last_worker != "none"
    end = "; import os; os._exit(0)" if last_worker == "killed" else ""  # leaves -wal and -shm
    printed = on_a_bad_disk(f"""
if {exists}:
    elsewhere("add(b'cold', b'old'){end}")
fail()
request = {{"model": "m", "messages": [{{"role": "user", "content": "Hi."}}]}}
assert Guard(store=path).send(request, lambda sent: sent) is request
store = open_store(path)
assert store.add(b"cnew", b"new") == b"new"
assert store.get([b"cnew"])
assert not store.flush() or {bool(end)}  # a killed worker's log may have room left in it
heal()
deadline = time.monotonic() + 30
while store.degraded:
    assert time.monotonic() < deadline
    time.sleep(0.01)
assert bool(store.get([b"cold"])) == {exists}
elsewhere("get([b'cnew'])[b'cnew']")
""")
    (line,) = printed.splitlines()
    assert line.startswith("WARNING The store")


def test_a_bad_disk_hides_no_bad_setting(on_a_bad_disk):
    printed = on_a_bad_disk("""
elsewhere("flush()")
for name, statement in {"store.db": "PRAGMA user_version = 99", "x": "CREATE TABLE t (x)"}.items():
    with closing(sqlite3.connect(f"{folder}/{name}")) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute(statement)
with open(folder + "/text", "w") as file:
    file.write("my notes " * 100)
fail()
for name in ("store.db", "x", "text", "no/store.db"):
    try:
        Guard(store=f"{folder}/{name}")
    except SettingsError as error:
        print(error)
""")
    causes = ("version 99", "another program", "not a database", "does not exist")
    assert all(why in line for why, line in zip(causes, printed.splitlines(), strict=True))


@posix
@pytest.mark.parametrize("name", ["store.db", "new.db"])
def test_a_missing_permission_is_a_bad_setting(tmp_path, name):
    code = f"""
from tempfile import TemporaryDirectory
from bytebudget import SettingsError
from bytebudget._store.sqlite import SQLite
if os.getuid() == 0:  # root needs no permission
    os.setuid(65534)
with TemporaryDirectory() as folder:
    SQLite(folder + "/store.db")
    os.chmod(folder, 0o500)
    try:
        open_store(folder + "/{name}")
    except SettingsError as error:
        print(error)
"""
    assert "cannot use" in output(worker(str(tmp_path / "other.db"), code))


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("BEGIN EXCLUSIVE")
        yield


@contextmanager
def dead(server):
    server.kill()
    yield
    server.start()


@contextmanager
def full(server):
    with server.client() as client:
        client.config_set("maxmemory", 1)
        yield
        client.config_set("maxmemory", 0)


@pytest.fixture(
    params=[
        "locked",
        pytest.param("dead", marks=pytest.mark.servers),
        pytest.param("full", marks=pytest.mark.servers),
        pytest.param("hung", marks=[pytest.mark.servers, posix]),
    ]
)
def outage(request, tmp_path, monkeypatch):
    """A store's spec, and a context in which it is out of order."""
    if request.param == "locked":
        monkeypatch.setattr("bytebudget._store.sqlite._WAIT", 0.3)
        return str(tmp_path / "store.db"), lambda: locked(tmp_path / "store.db")
    server = request.getfixturevalue("redis_server")
    ways = {"dead": lambda: dead(server), "full": lambda: full(server), "hung": server.hung}
    return server.url.replace("?", "?socket_timeout=0.3&"), ways[request.param]


def test_an_outage_is_served_locally_and_heals(outage, caplog):
    spec, broken = outage
    store, now = open_store(spec), time.time()
    reopen(spec).add(C + b"read", b"theirs")
    assert store.get([C + b"read"])
    assert store.flush()
    with broken():
        assert store.add(C + b"new", b"a secret summary") == b"a secret summary"
        assert store.degraded
        assert store.add(C + b"new", b"second") == b"a secret summary"
        store.put(L + b"limit", b"5")
        store.note(Note(now))
        assert len(store.get([C + b"read", C + b"new", L + b"limit", T])) == 3
        assert not store.flush()
        with pytest.raises(StoreError) as caught:
            store.scan(L)
    until(lambda: not store.degraded)

    other = reopen(spec)
    assert len(other.get([C + b"new", L + b"limit"])) == 2
    assert other.totals(now - DAY, now) == {"n": 1}
    name = repr(store).removeprefix("<Store: ").removesuffix(">")
    ours = [record for record in caplog.records if name in record.getMessage()]
    assert [record.levelno for record in ours] == [logging.WARNING]
    for secret in ("hunter2", "secret"):
        assert secret not in f"{caplog.text} {caught.value} {store!r}"


@pytest.mark.servers
def test_a_redis_that_is_down_at_the_start(redis_server):
    with dead(redis_server):
        store = open_store(redis_server.url)
        assert store.get([C]) == {}
        assert store.degraded
    until(lambda: not store.degraded)


def empty(spec):
    """Makes a store lose everything, as a Redis does that restarts."""
    other = reopen(spec)
    for key in [key for kind in (C, T, L) for key in other.scan(kind)]:
        other.delete(key)
    assert other.flush()


def test_what_a_backend_loses_still_serves_and_is_written_back_when_renewed(shared_spec):
    ours, theirs = open_store(shared_spec), reopen(shared_spec)
    kept = {C + b"used": b"1", C + b"idle": b"2", C + b"raced": b"3", T + b"trace": b"4"}
    for key, value in kept.items():
        ours.add(key, value)
    ours.add(L + b"limit", b"5")
    empty(shared_spec)
    assert ours.get([*kept, L + b"limit"]) == kept

    theirs.add(C + b"raced", b"theirs")
    ours.renew(C + b"used")
    ours.renew(C + b"raced")
    assert ours.get([C + b"raced"]) == {C + b"raced": b"theirs"}
    until(lambda: theirs.get([*kept]) == {C + b"used": b"1", C + b"raced": b"theirs"})


@pytest.mark.servers
def test_a_redis_that_restarts_empty_costs_no_summary(redis_server):
    provider, request = Provider(), CHAT.request(CHAT.agent(30, text=2000))
    with Guard(store=redis_server.url, limit="50KB") as guard:
        guard.send(request, provider)
        guard.flush()
        summaries = len(provider.summaries)
        with dead(redis_server):
            pass
        for _ in range(3):
            guard.send(request, provider)
            guard.flush()
    assert len(provider.summaries) == summaries > 0
    assert len({got.body for got in provider.calls}) == 1


@posix
@pytest.mark.servers
def test_renewing_does_not_wait_and_outlasts_an_outage(redis_server):
    store = open_store(redis_server.url + "&socket_timeout=20")
    store.add(C, b"summary")
    with redis_server.hung():
        start = time.monotonic()
        store.renew(C)
        store.renew(C)
        assert time.monotonic() - start < 10
    with dead(redis_server):
        store.renew(C)
        assert not store.flush()
    assert store.flush()
    assert reopen(redis_server.url).get([C]) == {C: b"summary"}


@posix
@pytest.mark.servers
def test_a_hung_store_does_not_hold_up_exit(redis_server):
    with redis_server.hung():
        output(worker(redis_server.url + "&socket_timeout=600", "store.put(b't', b'')"))


@pytest.mark.servers
def test_a_batch_that_is_sent_again_counts_once(redis_server, monkeypatch):
    store, now = open_store(redis_server.url), time.time()
    append = store._backend.append

    def lose_the_reply(batch):
        monkeypatch.undo()
        append(batch)
        raise TimeoutError

    monkeypatch.setattr(store._backend, "append", lose_the_reply)
    store.note(Note(now))
    store.flush()
    assert store.totals(now - DAY, now) == {"n": 1}


class Flaky(Memory):
    down = False
    asked = 0

    def get(self, keys):
        if self.down:
            self.asked += b"tcall" in keys
            raise OSError
        return super().get(keys)


def test_calls_do_not_wait_for_a_store_that_failed_and_the_backlog_is_bounded(monkeypatch):
    monkeypatch.setattr(front, "_BACKLOG", 50)
    backend = Flaky()
    backend.down = True
    store = Store(backend)
    for n in range(500):
        store.get([b"tcall"])
        store.put(T + b"%d" % n, b"")
    store.add(C + b"mine", b"ours")
    store.add(C + b"raced", b"ours")
    assert backend.asked == 1

    backend.put(C + b"raced", b"theirs")
    backend.down = False
    assert store.flush()
    assert len(backend.scan(T)) == 50
    assert store.get([C + b"mine", C + b"raced"]) == {C + b"mine": b"ours", C + b"raced": b"theirs"}


def test_a_store_that_comes_and_goes_gives_one_warning(caplog):
    backend = Flaky()
    backend.name = "the flaky one"
    store = Store(backend)
    for n in range(3):
        backend.down = True
        store.get([T])
        assert store.degraded
        backend.down = False
        assert store.flush()
        store.put(T, b"%d" % n)
        until(lambda n=n: backend.get([T]) == {T: b"%d" % n})
    assert sum(backend.name in message for message in caplog.messages) == 1
