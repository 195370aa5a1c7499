"""Delayed writes and calls, by each way in."""

import json

import pytest
from nodes import eventually, plugin
from test_sinks import problem

import foreshore
from foreshore import Delete, Put

ADD = {"ns": "stock", "id": "n", "by": 1}


def test_a_task_waits_is_listed_and_can_be_cancelled(site, db):
    site.deploy_counter()
    far = [db.delay([Put("stock", "far", 1)], after="1h", request_id="once") for _ in range(2)]
    call = db.delay_call("counter", "add", ADD, at="2100-01-01T00:00:00Z")
    soon = db.delay([Put("notes", "soon", 1)], after=0.3)
    assert eventually("it has run", lambda: db.get("notes", "soon")).timestamp >= soon.due
    assert far[0] == far[1] and db.get("stock", "far") is None
    assert [(task["id"], task["due"]) for task in db.delayed()] == [
        (it.id, it.due) for it in (far[0], call)
    ]

    assert [db.cancel_delayed(it.id) for it in (far[0], call)] == [1, 1] and db.delayed() == []
    with pytest.raises(foreshore.NotFoundError, match="may have run"):
        db.cancel_delayed(soon.id)
    for kind, mistake in [
        (foreshore.NotFoundError, lambda: db.delay([Put("nothing", "a", 1)], after=1)),
        (foreshore.NotFoundError, lambda: db.delay_call("counter", "nothing", after=1)),
        (foreshore.InvalidError, lambda: db.delay([Put("stock", "a", b"{")], after=1)),
        (foreshore.InvalidError, lambda: db.delay([Put("blobs", "a", bytes(2 << 20))], after=1)),
        (foreshore.InvalidError, lambda: db.delay([Put("stock", "a", 1)])),
    ]:
        with pytest.raises(kind):
            mistake()


def test_each_command_and_route_can_be_delayed_and_outlasts_a_crash(site, web, tmp_path):
    site.deploy_counter()
    site.admin.write(Put("stock", id, 0) for id in ("a", "b"))
    (tmp_path / "batch").write_text('{"ns": "stock", "id": "batch", "value": 1}')
    for words in [
        ("put", "stock", "put", "1"),
        ("delete", "stock", "a"),
        ("batch", tmp_path / "batch"),
        ("call", "counter", "add", json.dumps(ADD)),
    ]:
        assert site.core.json(*words, "--delay=1s", "--jitter=100ms")[0]["outcome"] == "delayed"
    web("DELETE", "/v1/items/stock/b", delay="1s").ok()
    web("POST", "/v1/call/counter/add", ADD, delay="1s").ok()
    never = web("PUT", "/v1/items/stock/never", 1, delay="1h").ok()
    assert web.get("/v1/delayed").ok()["tasks"][-1]["id"] == never["id"]
    web("DELETE", f"/v1/delayed/{never['id']}").ok()
    site.core.child.end()
    site.core.start()
    eventually("all have run", lambda: not site.core.json("delayed", "list"))
    assert {item.id: item.json() for item in site.admin.scan("stock")} == {
        "batch": 1,
        "n": 2,
        "put": 1,
    }


def test_jitter_spreads_a_bulk_delete_that_one_id_cancels(site):
    ops = [op for n in range(5_000) for op in (Put("stock", str(n), 1), Delete("stock", str(n)))]
    bulk = site.admin.delay(ops, independent=True, after="1h", jitter="1h")
    parts = site.admin.delayed()
    assert len(parts) == 5_000 and all(
        [op["op"] for op in it["ops"]] == ["put", "delete"] for it in parts
    )
    minutes = [(it["due"] - bulk.due) // 60_000_000 for it in parts]
    assert minutes == sorted(minutes) and set(minutes) == set(range(60))
    assert site.core.json("delayed", "cancel", bulk.id)[0]["cancelled"] == 5_000


def test_what_fails_when_it_runs_is_listed_with_its_cause(site):
    site.deploy_counter()
    site.admin.put("stock", "taken", 0)
    ticket = site.admin.invite("leaver", "client", read="stock", write="stock")
    with foreshore.login(ticket, site.folder / "leaver") as leaver:
        leaver.delay([Put("stock", "left", 1)], after=3)
    site.admin.delay([Put("blobs", "old", 1)], after=3)
    site.core.ok("member", "revoke", "leaver")
    site.core.ok("ns", "drop", "blobs")
    site.admin.create_namespace("blobs")
    both = [Put("stock", "fine", 1), Put("stock", "taken", 1, if_absent=True)]
    site.admin.delay(both, after=0, independent=True)
    site.admin.delay_call("counter", "add", "nonsense", after=0)

    eventually("all have been tried", lambda: not site.admin.delayed())
    failed = site.core.json("delayed", "list", "--failed")
    for cause in ("exists", "counter", "revoked", "made again"):
        assert sum(cause in task["cause"] for task in failed) == 1, (cause, failed)
    assert [item.id for item in site.admin.scan("stock")] == ["fine", "taken"]
    assert [op["id"] for task in failed for op in task["ops"] if "exists" in task["cause"]] == [
        "taken"
    ]
    eventually("status counts them", lambda: "failed delayed tasks: 4" in problem(site))
    site.core.ok("delayed", "cancel", *(task["id"] for task in failed))
    assert site.admin.delayed(failed=True) == []
    eventually("all is well", lambda: not problem(site))


def test_one_members_slow_calls_do_not_hold_up_anothers(site):
    site.deploy_counter()
    site.core.ok("plugin", "deploy", "probe", plugin("probe"))
    ticket = site.admin.invite("hog", "client", call="probe")
    with foreshore.login(ticket, site.folder / "hog") as hog:
        for _ in range(300):
            hog.delay_call("probe", "spin", None, after=0)
        site.admin.delay_call("counter", "add", ADD, after=0)
        eventually("the quick one has run", lambda: site.admin.get("stock", "n"))
        assert len(list(hog.delayed())) > 100
