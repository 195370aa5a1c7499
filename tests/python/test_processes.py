"""Threads, signals, forks, and several processes on one folder."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from nodes import WAIT_LIMIT, eventually

import foreshore

WORKER = """
import sys, foreshore
db = foreshore.open(sys.argv[1], ticket=sys.argv[2]).with_timeout(60)
for line in sys.stdin:
    print(eval(line))
"""


def test_workers_share_a_folder_and_one_takes_over_with_nothing_lost(site):
    ticket = site.ticket("shared")
    workers = [site.python(WORKER, site.folder / "shared", ticket) for _ in range(3)]
    assert [worker.ask("db.ready()") for worker in workers] == ["None"] * 3
    site.core.stop()
    for written in range(3):

        def owners():
            return [it for it in workers if it.ask("db.is_embedded") == "True"]

        assert workers[-1].ask(f"db.put('notes', 'n{written}', 1).outcome") == "queued"
        for worker in workers:
            assert worker.ask("len(list(db.scan('notes')))") == str(written + 1)
        [owner] = eventually("a worker owns the folder", owners)
        if len(workers) > 1:
            workers.remove(owner)
            owner.end()
    site.core.start()
    workers[0].ask("db.sync()")
    assert [item.id for item in site.admin.scan("notes")] == ["n0", "n1", "n2"]


def test_a_watch_goes_on_across_a_takeover(site):
    owner = site.python(WORKER, site.folder / "shared", site.ticket("shared"))
    owner.ask("db.sync()")
    with foreshore.open(site.folder / "shared").with_timeout(WAIT_LIMIT) as db:
        watch = db.watch("stock")
        assert not db.is_embedded
        owner.end()
        site.admin.put("stock", "after", 1)
        assert next(it for it in watch if it.changes).changes[0].id == "after"


FORKING = """
import ctypes, os, sys, foreshore
db = foreshore.open(sys.argv[1], ticket=sys.argv[2]).with_timeout(60)
db.sync()
if eval(sys.argv[3]) == 0:
    try:
        db.get("stock", "tea")
    except foreshore.InvalidError as error:
        print(error)
    db.close()
    db = foreshore.open(sys.argv[1]).with_timeout(60)
    for line in sys.stdin:
        print(eval(line))
else:
    os.wait()
"""


# The second runs none of Python's hooks, as in uWSGI.
@pytest.mark.parametrize("fork", ["os.fork()", "ctypes.PyDLL(None).fork()"])
def test_a_fork_is_told_to_open_again_and_can_outlive_its_parent(site, fork):
    site.admin.put("stock", "tea", 240)
    family = site.python(FORKING, site.folder / "edge", site.ticket("edge"), fork)
    assert "opened before the process forked" in family.line()
    assert family.ask("db.is_embedded, db.get('stock', 'tea').json()") == "(False, 240)"
    family.process.kill()
    eventually("the child takes over", lambda: family.ask("db.is_embedded") == "True")
    assert family.ask("db.put('stock', 'tea', 1).outcome") == "applied"


def test_forks_leave_their_parent_working_and_draw_their_own_request_ids(site):
    site.deploy_counter()
    source = """
import multiprocessing, sys, foreshore
def add(_=None):
    with foreshore.connect(sys.argv[1]) as db:
        db.call("counter", "add", {"ns": "stock", "id": "n", "by": 1})
parent = foreshore.connect(sys.argv[1])
add()
with multiprocessing.get_context("fork").Pool(4) as pool:
    pool.map(add, range(8))
print(parent.get("stock", "n").json())
"""
    assert site.python(source, site.core.folder).line() == "9"


@pytest.mark.parametrize(
    "wait",
    [
        "db.sync()",
        "list(db.watch('stock'))",
        "asyncio.run(foreshore.aio.Db(db._handle).sync())",
    ],
)
def test_ctrl_c_ends_a_wait_and_the_handle_goes_on(site, wait):
    site.embedded("edge").close()
    site.core.stop()
    source = f"""
import asyncio, signal, sys, threading, foreshore
signal.signal(signal.SIGINT, signal.default_int_handler)
db = foreshore.open(sys.argv[1]).with_timeout("1h")
try:
    # It speaks only once the wait has given up the GIL.
    sys.setswitchinterval(3600)
    threading.Timer(0.01, print, ["waiting"]).start()
    {wait}
except KeyboardInterrupt:
    print("interrupted", db.put("notes", "n", 1).outcome)
"""
    child = site.python(source, site.folder / "edge")
    assert child.line() == "waiting"
    os.kill(child.process.pid, signal.SIGINT)
    assert child.line() == "interrupted queued"
    assert child.process.wait(WAIT_LIMIT) == 0


def test_threads_share_a_handle_and_one_can_end_the_watch_of_another(db):
    opened = threading.Event()
    with ThreadPoolExecutor(9) as pool, db.watch("stock") as watch:
        watching = pool.submit(lambda: [opened.set() for _ in watch])
        assert opened.wait(WAIT_LIMIT)

        def round_trip(n):
            db.put("stock", str(n), n)
            return db.get("stock", str(n)).json()

        assert list(pool.map(round_trip, range(200))) == list(range(200))
        watch.close()
        watching.result(WAIT_LIMIT)


def test_a_program_exits_cleanly_with_everything_still_open(site):
    source = """
import sys, threading, foreshore
db = foreshore.open(sys.argv[1], ticket=sys.argv[2])
db.ready()
threading.Thread(target=list, args=[db.watch("notes")], daemon=True).start()
db.put("notes", "last", 1)
"""
    assert (
        site.python(source, site.folder / "edge", site.ticket("edge")).process.wait(WAIT_LIMIT) == 0
    )
    with foreshore.open(site.folder / "edge") as db:
        assert db.get("notes", "last").json() == 1


def test_daemon_threads_that_are_busy_at_exit_do_not_abort_it(site):
    source = """
import contextlib, sys, threading, foreshore
db = foreshore.connect(sys.argv[1])
db.put("stock", "a", {"n": list(range(999))}, vector=[1, 2])
item, busy = db.get("stock", "a"), threading.Semaphore(0)

def repeat(work):
    while True:
        with contextlib.suppress(foreshore.Error):
            work()
        busy.release()

for work in (item.json, lambda: item.vector, lambda: db.reading("nonsense")):
    threading.Thread(target=repeat, args=[work], daemon=True).start()
for _ in range(300):
    busy.acquire()
"""
    for _ in range(10):
        assert site.python(source, site.core.folder).process.wait(WAIT_LIMIT) == 0


def test_buffered_writes_outlive_a_handle_that_is_dropped(site):
    source = """
import sys, foreshore
from foreshore import Append
def main():
    db = foreshore.open(sys.argv[1], ticket=sys.argv[2]).with_timeout(60)
    db.ready()
    ops = [Append("notes", "door", n, time=16 * 10**14, id=str(n)) for n in range(999)]
    db.write(ops, buffered=True)
main()
"""
    folder = site.folder / "edge"
    assert site.python(source, folder, site.ticket("edge")).process.wait(WAIT_LIMIT) == 0
    with foreshore.open(folder) as db:
        assert db.aggregate("notes", "count").value == 999
