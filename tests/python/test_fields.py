"""Indexes of fields, and aggregates, by each way in."""

import numpy as np
import pytest

import foreshore
from foreshore import Put


def fill(db, count=600):
    def item(n):
        value = {
            "n": n,
            "country": ["FR", "DE", "IT"][n % 3],
            "tags": [f"t{n % 10}"],
            "text": str(n),
        }
        return Put("stock", f"{'ab'[n % 2]}/{n:04}", value, vector=[n, 0])

    db.write(map(item, range(count)))


def numbers(items):
    return sorted(item.json()["n"] for item in items)


def test_filters_use_an_index_that_was_built_online_and_say_so(site, db, web):
    fill(site.admin)
    assert site.core.json("scan", "stock", "--where", "n < 9", "--explain") == [{"index": None}]
    site.core.ok("index", "create", "stock", "by-n", "--field", "n")
    web("PUT", "/v1/indexes/stock/by-tag", {"field": "tags"}).ok()
    site.admin.put("stock", "a/0002", {"n": 1000, "tags": ["t1", "t1"]})
    site.admin.delete("stock", "b/0001")
    db.sync()
    db.wait_for_indexes("stock")

    assert (db.explain("stock", where="n < 4"), numbers(db.scan("stock", where="n < 4"))) == (
        "by-n",
        [0, 3],
    )
    assert numbers(db.scan("stock/a/", where="tags contains 't1'")) == [1000]
    assert db.explain("stock", where="country = 'FR'") is None
    assert site.core.ok("scan", "stock", "--where", "n = 7", "--explain") == "uses index by-n"
    assert web.get("/v1/items/stock", where="tags contains 't3'").ok()["index"] == "by-tag"
    assert [it["field"] for it in web.get("/v1/indexes").ok()["indexes"]] == ["n", "tags"]
    assert "field tags" in site.core.ok("index", "list")
    web("DELETE", "/v1/indexes/stock/by-tag").ok()
    assert site.admin.explain("stock", where="tags contains 't3'") is None

    for ns, name, field, cause in [
        ("blobs", "x", "n", "bytes"),
        ("stock", "x", "a b", "column 3"),
        ("stock", "by-n", "m", "already"),
    ]:
        with pytest.raises(foreshore.Error, match=cause):
            site.admin.create_index(ns, name, field=field)


def test_an_edge_keeps_the_index_of_just_its_scopes_and_finds_its_pending_writes(site):
    fill(site.admin)
    for ns in ("stock", "notes"):
        site.admin.create_index(ns, "by-n", field="n")
    site.admin.wait_for_indexes("stock")
    edge = site.edge("shop", "--follow=stock/a/", "--follow=notes")

    def found(scope):
        words = ["scan", scope, "--where", "n > 595"]
        assert edge.json(*words, "--explain") == [{"index": "by-n"}]
        return [item["value"]["n"] for item in edge.json(*words)]

    site.admin.put("stock", "a/0000", {"n": 700})
    edge.ok("sync")
    assert found("stock/a/") == [700, 596, 598]
    edge.ok("follow", "stock/b/", "notes")
    edge.ok("sync")
    edge.ok("verify")
    site.core.stop()
    edge.ok("put", "notes", "pending", '{"n": 600}')
    edge.stop()
    edge.start()
    assert (found("stock/b/"), found("notes")) == ([597, 599], [600])


def test_a_search_with_a_rare_filter_goes_by_the_index(site, web):
    fill(site.admin, 6_000)
    site.admin.create_index("stock", "near", dim=2, metric="l2")
    for field in ("n", "text"):
        site.admin.create_index("stock", field, field=field)
    edge = site.embedded()
    edge.wait_for_indexes("stock")
    rare = "text in ('5', '500', '5000')"
    assert [
        hit.json()["n"] for hit in edge.search("stock", np.array([400, 0]), k=2, where=rare)
    ] == [500, 5]
    site.admin.wait_for_indexes("stock")
    for where, index in [(rare, "text"), ("n > 10", None)]:
        found = web("POST", "/v1/search/stock", {"vector": [500, 0], "k": 1, "where": where}).ok()
        assert (found["field_index"], found["hits"][0]["value"]["n"]) == (index, 500)
    assert (
        site.core.ok("search", "stock", "--vector=[0,0]", "--where", rare, "--explain")
        == "uses index text"
    )


def test_aggregates(site, db, web):
    fill(db, 3_000)
    site.admin.create_index("stock", "by-country", field="country")
    db.sync()
    db.wait_for_indexes("stock")
    french = db.aggregate("stock", "sum", "n", where="country = 'FR'")
    assert (french.value, french.matched, french.index) == (
        sum(range(0, 3_000, 3)),
        1_000,
        "by-country",
    )
    assert db.aggregate("stock/a/", "distinct", "tags").value == ["t0", "t2", "t4", "t6", "t8"]
    assert [db.aggregate("stock", it, "n").value for it in ("count", "min", "max")] == [
        3_000,
        0,
        2_999,
    ]
    assert db.aggregate("notes", "max", "n").value is None

    assert site.core.ok("aggregate", "stock/b/", "count", "--where", "n < 10") == "5"
    assert web.get("/v1/aggregate/stock", statistic="distinct", field="country").ok()["value"] == [
        "DE",
        "FR",
        "IT",
    ]
    web.get("/v1/aggregate/blobs", statistic="sum").fails(400, "invalid", "bytes")
    web.get("/v1/aggregate/stock", statistic="mean").fails(400, "invalid", "expected count")


def test_a_wrong_type_is_an_error_and_a_missing_field_is_not(db, web):
    prices = {"a": 0.1, "b": "n/a", "c": 0.2}
    db.write((Put("stock", id, {"price": price}) for id, price in prices.items()), wait=True)
    cause = 'the item with id "b" has the text "n/a"'
    for statistic in ("sum", "min", "max"):
        with pytest.raises(foreshore.InvalidError, match=cause):
            db.aggregate("stock", statistic, "price")
        web.get("/v1/aggregate/stock", statistic=statistic, field="price").fails(
            400, "invalid", cause
        )
    assert db.aggregate("stock", "sum", "price", where="price is number").value == 0.3

    assert db.aggregate("stock", "sum", "totl").value == 0
    assert list(db.scan("stock", where="Price < 20")) == []
    assert web.get("/v1/items/stock", where="Price < 20").ok()["items"] == []
    for where in ("Price < 20", "Price != 20"):
        web.get("/v1/items/stock", where=where, check_fields=True).fails(400, "invalid", "`price`")
    assert web.get("/v1/items/stock", where="price > 20", check_fields=True).ok()["items"] == []


def test_too_many_distinct_values_are_refused(site):
    site.admin.write(Put("stock", str(n), [f"{n}-{m}" for m in range(1_000)]) for n in range(50))
    with pytest.raises(foreshore.InvalidError, match="distinct values is over the limit"):
        site.admin.aggregate("stock", "distinct")
