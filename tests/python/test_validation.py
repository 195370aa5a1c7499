"""Schemas over HTTP and from Python."""

import pytest
from nodes import Site
from web import Web

import foreshore

SCHEMA = {"type": "object", "properties": {"pence": {"type": "integer"}}}


def test_python_sets_a_schema_and_finds_the_items_that_break_it(site: Site) -> None:
    db = site.admin
    db.put("stock", "tea", {"pence": "240"})
    assert [it["id"] for it in db.check_schema("stock", SCHEMA)] == ["tea"]
    db.alter_namespace("stock", schema=SCHEMA)
    assert db.namespace("stock")["schema"] == SCHEMA
    assert "field pence" in db.check_schema("stock")[0]["cause"]
    with pytest.raises(foreshore.InvalidError, match="properties/pence/type"):
        db.put("stock", "jam", {"pence": 2.5})
    db.alter_namespace("stock", schema=None)
    db.put("stock", "jam", {"pence": 2.5})


def test_http_does_the_same(site: Site, manager: Web) -> None:
    site.admin.put("stock", "tea", {"pence": "240"})
    manager("PATCH", "/v1/namespaces/stock", {"schema": SCHEMA}).ok()
    manager("PUT", "/v1/items/stock/jam", {"pence": 2.5}).fails(400, "invalid", "field pence")
    page = manager("POST", "/v1/namespaces/stock/check", None).ok()
    assert ([it["id"] for it in page["violations"]], page["next"]) == (["tea"], None)
    assert manager("POST", "/v1/namespaces/stock/check", {"schema": True}).ok()["violations"] == []
    manager("PATCH", "/v1/namespaces/stock", {"schema": None}).ok()
    assert manager("GET", "/v1/namespaces/stock", None).ok()["schema"] is None
