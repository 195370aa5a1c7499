"""Events, by each way in."""

import json
import time
from datetime import UTC, datetime, timedelta

import pytest
from nodes import eventually, plugin
from web import Web

import foreshore
from foreshore import Append

NOON = datetime(2025, 3, 1, 12, tzinfo=UTC)


def at(minute):
    return NOON + timedelta(minutes=minute)


def ids(events):
    return [event.id for event in events]


def test_a_series_is_read_by_time_newest_first_and_a_repeat_changes_nothing(site, db):
    events = [Append("notes", "door", {"n": n}, time=at(n), id=f"e{n}") for n in (3, 0, 4, 1, 2)]
    db.write([*events, Append("notes", "door2", 0, time=at(2), id="other")], wait=True)
    db.put("notes", "door", "no event", key="2025-03-01T12:01", wait=True)
    versions = [event.item.version for event in db.events("notes", "door")]
    assert db.write(events, wait=True).version is None
    assert [event.item.version for event in db.events("notes", "door")] == versions

    assert ids(db.events("notes", "door")) == ["e4", "e3", "e2", "e1", "e0"]
    assert ids(db.events("notes", "door", since=at(1), until=at(3))) == ["e2", "e1"]
    assert ids(db.events("notes", "door", where="n != 0", oldest_first=True, limit=2)) == [
        "e1",
        "e2",
    ]
    assert ids(db.events("notes", "door", since=at(3), until=at(1))) == []
    [newest] = db.events("notes", "door", limit=1)
    assert (newest.time, newest.item.json()) == (at(4).timestamp() * 1e6, {"n": 4})
    with pytest.raises(foreshore.InvalidError, match="serial"):
        db.append("stock", "door", 1, time=NOON, id="e")


def test_an_aggregate_takes_an_interval_or_a_range_of_keys(site, db, web):
    db.write(
        [Append("notes", door, 2**n, time=at(n), id="e") for n in range(4) for door in ("a", "ab")],
        wait=True,
    )
    db.put("notes", "a", "no event", key="2025-03-01T12:01:30", wait=True)
    assert db.aggregate("notes", "sum", since=at(1), until=at(3)).value == 12
    assert db.aggregate("notes", "sum", record="a", until=at(1)).value == 1
    assert db.aggregate("notes", "sum", record="a", start="2025-03-01T12:02").value == 12

    def by_http(**range):
        return web.get("/v1/aggregate/notes", statistic="sum", record="a", **range).ok()["value"]

    assert by_http(since=at(1).isoformat(), until=at(3).isoformat()) == 6
    assert by_http(from_="2025-03-01T12:02", to="2025-03-01T12:03") == 4

    def by_command(*range):
        return site.core.ok("aggregate", "notes", "sum", "--record=a", *range)

    assert by_command("--since", at(1).isoformat(), "--until", at(3).isoformat()) == "6"
    assert by_command("--from=2025-03-01T12:02", "--to=2025-03-01T12:03") == "4"


def test_an_offline_edge_takes_events_that_the_core_has_too(site, web):
    edge = site.edge("shop")
    same = [
        "events",
        "append",
        "notes",
        "a/b",
        '{"n": 1}',
        "--time",
        NOON.isoformat(),
        "--id",
        "é 1",
    ]
    site.core.ok(*same)
    site.core.stop()
    assert [edge.json(*same)[0]["outcome"] for _ in range(2)] == ["queued"] * 2
    later = {"events": [{"time": at(n).isoformat(), "id": str(n), "value": n} for n in (1, 2)]}
    Web(edge.url, web.token)("POST", "/v1/events/notes/a/b", later).ok()
    assert [event["id"] for event in edge.json("events", "read", "notes", "a/b")] == [
        "2",
        "1",
        "é 1",
    ]
    site.core.start()
    edge.ok("sync")

    web = Web(site.core.url, web.token)
    page = web.get("/v1/events/notes/a/b", limit=2).ok()
    rest = web.get("/v1/events/notes/a/b", resume=page["next"]).ok()
    assert [event["value"] for event in page["events"] + rest["events"]] == [2, 1, {"n": 1}]
    token = site.core.run("events", "read", "notes", "a/b", "--limit=2").stderr.split()[-1]
    assert site.core.json("events", "read", "notes", "a/b", "--resume", token) == rest["events"]
    web("POST", "/v1/events/notes/a", {"events": [{"id": "x", "value": 1}]}).fails(
        400, "invalid", "time"
    )


def test_retention_frees_old_events_everywhere_and_can_be_lengthened(site):
    site.admin.create_namespace("visits", mode="timestamp", retention="1d")
    now, edge = datetime.now(UTC), site.embedded()
    hours = {
        age: Append("visits", "door", 1, time=now - timedelta(hours=age), id=str(age))
        for age in (0, 5, 20)
    }
    site.admin.write(hours.values())
    site.admin.alter_namespace("visits", retention="10h")
    eventually("the oldest has gone", lambda: ids(edge.events("visits", "door")) == ["0", "5"])

    # It would end in three seconds, were the retention left as it is.
    site.admin.append(
        "visits", "door", 1, time=datetime.now(UTC) - timedelta(hours=10, seconds=-3), id="spared"
    )
    site.core.ok("ns", "alter", "visits", "--retention=30d")
    ends = time.monotonic() + 3
    eventually("its old end has passed", lambda: time.monotonic() > ends)
    site.core.ok("compact", "visits")
    assert ids(site.admin.events("visits", "door")) == ["0", "5", "spared"]
    with pytest.raises(foreshore.InvalidError, match="retention"):
        site.admin.write([hours[20]])


def test_rollup_sums_events_up_and_its_summaries_outlast_them(site):
    config = json.dumps({"interval": "1h", "after": "0s", "field": "n"})
    site.core.ok("plugin", "deploy", "rollup", plugin("rollup"), "--config", config)
    site.admin.write(Append("notes", "door", {"n": n}, time=at(20 * n), id="e") for n in range(5))
    site.core.ok("ns", "alter", "notes", "--purge-after=1h", "--policy=rollup")
    site.core.ok("compact", "notes")
    site.core.ok("ns", "alter", "notes", "--retention=1d")
    site.core.ok("compact", "notes")
    assert list(site.admin.events("notes", "door")) == []
    summaries = [item.json() for item in site.admin.scan("notes", start="rollup/")]
    assert [(it["count"], it["sum"]) for it in summaries] == [(3, 3), (2, 7)]


def test_retention_waits_for_a_rollup_that_was_attached_with_it(site):
    config = json.dumps({"interval": "1h", "after": "0s"})
    site.core.ok("plugin", "deploy", "rollup", plugin("rollup"), "--config", config)
    site.admin.write(Append("notes", "door", n, time=at(n), id="e") for n in range(5))
    site.core.ok("ns", "alter", "notes", "--purge-after=1h", "--policy=rollup", "--retention=1d")
    site.core.ok("compact", "notes")
    assert [item.json()["sum"] for item in site.admin.scan("notes")] == [10]


def test_a_buffered_write_says_so_is_checked_and_is_there_after_a_sync(db):
    outcomes = {
        db.append("notes", "door", n, time=at(n), id="e", buffered=True).outcome
        for n in range(1_500)
    }
    assert outcomes == {"buffered"}
    with pytest.raises(foreshore.InvalidError, match="JSON"):
        db.append("notes", "door", b"{", time=NOON, id="bad", buffered=True)
    assert db.write([foreshore.Put("stock", "serial", 1)], buffered=True).outcome == "applied"
    db.sync()
    assert db.aggregate("notes", "count").value == 1_500


def test_sync_fails_once_if_a_buffered_write_was_refused_after_all(site):
    site.admin.create_namespace("visits", mode="timestamp", retention="1h")
    edge, value = site.edge("shop", "--outbox-limit=64KiB"), json.dumps("x" * 40_000)
    site.core.stop()
    edge.ok("put", "notes", "filler", value)
    # Both wait for room in the outbox, and one passes the retention meanwhile.
    ends = datetime.now(UTC) + timedelta(seconds=3)
    for id, when in [("late", ends - timedelta(hours=1)), ("kept", ends)]:
        append = ["events", "append", "visits", "door", value, "--buffered"]
        edge.ok(*append, "--id", id, "--time", when.isoformat())
    eventually("one is too old", lambda: datetime.now(UTC) > ends)
    site.core.start()
    first = edge.run("sync")
    assert first.returncode == 2 and "buffered writes were refused" in first.stderr, first.stderr
    edge.ok("sync")
    assert [it["id"] for it in site.core.json("events", "read", "visits", "door")] == ["kept"]


def test_a_clean_stop_loses_no_buffered_write(site):
    assert "not yet durable" in site.core.ok("events", "append", "notes", "door", "1", "--buffered")
    site.admin.write(
        (Append("notes", "door", n, time=at(n), id="e") for n in range(9_999)), buffered=True
    )
    site.core.stop()
    site.core.start()
    assert site.core.ok("aggregate", "notes", "count") == "10000"
