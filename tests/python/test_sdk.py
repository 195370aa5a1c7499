import asyncio
import gc
import inspect
import pickle
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from nodes import WAIT_LIMIT, eventually

import foreshore
from foreshore import Delete, DeleteRange, Put


def ids(items):
    return [item.id for item in items]


def test_values_come_back_as_they_were_written(db):
    value = {"naïve": [1, 2.5, None], "big": 2**70, "text": "'\"\0"}
    receipt = db.put("stock", "a/é", value, key=b"\xff\0", ttl=timedelta(hours=1))
    item = db.get("stock", "a/é", b"\xff\0")
    assert (receipt.outcome, item.json(), item.key) == ("applied", value, b"\xff\0")
    assert (item.version, item.expires_at) == (receipt.version, item.timestamp + 3_600_000_000)
    assert db.get("stock", "a/é") is None

    large = np.random.default_rng(1).bytes(3 << 20)
    db.put("blobs", "large", large, key="k")
    db.sync()
    assert db.get("blobs", "large", "k").value == large
    db.delete("blobs", "large", key="k")
    assert db.get("blobs", "large", "k") is None


def test_a_scan_goes_through_its_pages_and_stops_at_its_limit(db):
    db.write(Put("stock", f"{n:04}", {"n": n, "pad": "x" * 500}) for n in range(2_000))
    everything = [f"{n:04}" for n in range(2_000)]
    assert ids(db.scan("stock")) == everything
    assert ids(db.scan("stock", limit=1_500)) == everything[:1_500]
    assert ids(db.scan("stock/00", where="n >= 97", reverse=True)) == ["0099", "0098", "0097"]
    assert ids(db.scan("stock", limit=0)) == []


def test_a_batch_is_whole_unless_it_is_independent(db):
    db.write(Put("stock", "r", 0, key=key) for key in "abcd")
    ops = [
        DeleteRange("stock", "r", start="b", stop="d"),
        Put("stock", "r", 1, key="a", if_absent=True),
    ]
    with pytest.raises(foreshore.ConditionFailedError, match="exists"):
        db.write(ops)
    assert len(list(db.scan("stock", record="r"))) == 4
    receipt = db.write([*ops, Delete("stock", "r", key="d")], independent=True)
    assert receipt.outcomes == ["applied", "rejected", "applied"]
    assert isinstance(receipt.rejected[1], foreshore.ConditionFailedError)
    assert [item.key for item in db.scan("stock", record="r")] == [b"a"]


def test_a_late_write_loses(db):
    noon = datetime(2025, 3, 1, 12, tzinfo=UTC)
    db.put("notes", "n", "new", timestamp=noon, wait=True)
    late = db.put("notes", "n", "old", timestamp="2025-03-01T11:00:00Z", wait=True)
    assert (late.outcome, late.timestamp) == ("superseded", int(noon.timestamp()) * 10**6)
    for unclear in (noon.replace(tzinfo=None), int(noon.timestamp()), noon.timestamp()):
        with pytest.raises(foreshore.InvalidError):
            db.put("notes", "n", 1, timestamp=unclear)


def test_a_call_with_a_request_id_runs_once(site, db):
    site.deploy_counter()
    db.sync()
    add = {"ns": "stock", "id": "tea", "by": 2}
    assert [db.call("counter", "add", add, request_id=it).result for it in "aab"] == [2, 2, 4]
    with pytest.raises(foreshore.PluginError):
        db.call("counter", "add", "nonsense")


def test_search_takes_arrays_and_lends_vectors(site, db):
    site.admin.create_index("stock", "near", dim=8, metric="l2")
    vectors = np.random.default_rng(2).random((200, 8), np.float32)
    db.write(Put("stock", f"{n:03}", {"odd": n % 2}, vector=it) for n, it in enumerate(vectors))
    db.sync()
    db.wait_for_indexes("stock")
    order = [f"{n:03}" for n in np.argsort(np.linalg.norm(vectors - vectors[7], axis=1))]
    strided = np.asfortranarray(vectors)[7]
    for query in (vectors[7], strided, vectors[7].tolist(), vectors[7].astype(">f8")):
        assert ids(db.search("stock", query, k=5)) == order[:5]
    even = [it for it in order if int(it) % 2 == 0]
    assert ids(db.search("stock", vectors[7], k=3, where="odd = 0")) == even[:3]
    assert [it[0].id for it in db.search_many("stock", vectors[::-50])] == [
        "199",
        "149",
        "099",
        "049",
    ]

    [hit] = db.search("stock", vectors[7], k=1)
    lent = hit.vector
    assert hit.distance == 0 and np.shares_memory(lent, hit.vector) and not lent.flags.writeable
    del hit
    gc.collect()
    assert (lent == vectors[7]).all()
    for wrong, cause in [
        (vectors, "shape"),
        (vectors[7, :3], "3 dimensions"),
        ([np.nan] * 8, "NaN"),
    ]:
        with pytest.raises(foreshore.InvalidError, match=cause):
            db.search("stock", wrong)


def test_a_watch_resumes_with_no_gap_and_ends_when_closed(site, db):
    db.put("stock", "a", 1)
    with db.watch("stock", with_state=True, previous=True) as watch:
        assert ids(it.item for it in next(watch).changes) == ["a"]
        site.admin.put("stock", "a", 2)
        commit = next(event for event in watch if event.kind == "commit")
        assert (commit.changes[0].item.json(), commit.changes[0].previous.json()) == (2, 1)
    assert list(watch) == []
    site.admin.delete("stock", "a")
    with db.watch("stock", after=commit.position) as watch:
        assert next(it for it in watch if it.changes).changes[0].op == "delete"


def test_each_kind_of_error_has_its_class(site):
    ticket = site.admin.invite("narrow", "client", read=["stock", "gone"], write="stock")
    with foreshore.login(ticket, site.folder / "narrow") as db:
        for kind, attempt in [
            (foreshore.InvalidError, lambda: db.put("stock", "", 1)),
            (foreshore.InvalidError, lambda: db.put("stock", "a", float("nan"))),
            (foreshore.NotFoundError, lambda: db.get("gone", "a")),
            (foreshore.DeniedError, lambda: db.get("notes", "a")),
            (foreshore.HistoryLostError, lambda: db.watch("stock", after="00000000000000ff-1")),
        ]:
            with pytest.raises(kind) as caught:
                attempt()
            assert type(pickle.loads(pickle.dumps(caught.value))) is kind
        site.core.stop()
        with pytest.raises(foreshore.UnavailableError):
            db.with_timeout(0.2).get("stock", "a")
    with pytest.raises(foreshore.InvalidError, match="closed"):
        db.get("stock", "a")


def test_an_edge_works_through_an_outage_and_keeps_what_is_refused(site):
    site.admin.put("stock", "tea", 240)
    site.embedded("till").close()
    site.core.ok("member", "grant", "till", "--read=*", "--write=notes/mine/")
    site.core.stop()
    with foreshore.open(site.folder / "till").with_timeout(WAIT_LIMIT) as db:
        db.ready()
        assert db.get("stock", "tea").json() == 240
        assert [db.put("notes", it, 1).outcome for it in ("mine/1", "theirs")] == ["queued"] * 2
        assert db.get("notes", "mine/1").pending and len(db.outbox()) == 2
        site.core.start()
        db.sync()
        [refused] = db.rejected()
        assert refused["ops"][0]["id"] == "theirs" and "grant" in refused["cause"]
        assert db.discard_rejected() == 1
    assert ids(site.admin.scan("notes")) == ["mine/1"]


def test_asyncio_has_every_method_with_the_same_parameters():
    def public(kind):
        methods = inspect.getmembers(kind, inspect.isfunction)
        return {name: inspect.signature(it).parameters for name, it in methods if name[0] != "_"}

    assert public(foreshore.aio.Db) == public(foreshore.Db)


@pytest.mark.parametrize("way", ["connect", "open"])
def test_asyncio_overlaps_requests_and_a_cancelled_wait_loses_no_event(site, way):
    async def main():
        if way == "open":
            opening = foreshore.aio.open(site.folder / "edge", ticket=site.ticket("edge"))
        else:
            opening = foreshore.aio.connect(site.core.folder)
        async with opening as db:
            db = db.with_timeout(WAIT_LIMIT)
            await db.ready()
            async with db.watch("stock") as watch:
                assert (await anext(watch)).kind == "progress"
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(watch), 0.01)
                await asyncio.gather(*(db.put("stock", f"{n:03}", n) for n in range(300)))
                seen = set()
                async for event in watch:
                    seen.update(change.item.json() for change in event.changes)
                    if len(seen) == 300:
                        break
            assert [item.json() async for item in db.scan("stock")] == list(range(300))
            assert (await db.get("stock", "007")).json() == 7
            with pytest.raises(foreshore.NotFoundError):
                await db.get("nothing", "a")

    asyncio.run(main())


def test_an_edge_that_is_let_go_releases_its_folder(site):
    site.embedded("edge")
    gc.collect()

    def owns():
        with foreshore.open(site.folder / "edge") as again:
            return again.is_embedded

    eventually("the folder is free", owns)
