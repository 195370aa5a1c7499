"""Patches from Python and over HTTP."""

from decimal import Decimal

import pytest
from nodes import Site
from web import Web

import foreshore
from foreshore import Patch, Put


def test_python_merges_and_adds_exactly(site: Site) -> None:
    db = site.admin
    db.write([Put("stock", "tea", {"n": 1, "old": 0}), Patch("stock", "tea", {"old": None})])
    for _ in range(2):
        db.patch("stock", "tea", add={"n": 0.1, "size.g": Decimal("2.50")}, request_id="once")
    item = db.get("stock", "tea")
    assert item is not None and item.value == b'{"n":1.1,"size":{"g":2.50}}'
    with pytest.raises(foreshore.ConditionFailedError, match="does not exist"):
        db.patch("stock", "tea", {"n": 1}, key="other", if_exists=True)
    with pytest.raises(foreshore.InvalidError, match="is not a number"):
        db.patch("stock", "tea", add={"n": float("nan")})


def test_http_merges_the_body_and_adds(web: Web) -> None:
    path, media = "/v1/items/stock/tea", {"Content-Type": "application/merge-patch+json"}
    web("PATCH", path, {"name": "Tea"}, media, add=["n=2", "n=+3"]).ok()
    web("PATCH", path, add="n=-1").ok()
    op = {"op": "patch", "ns": "stock", "id": "tea", "merge": {"hot": True}, "add": {"n": 10}}
    web("POST", "/v1/batch", {"ops": [op]}).ok()
    assert web.get(path).ok()["value"] == {"name": "Tea", "n": 14, "hot": True}
    web("PATCH", path, add="name=1").fails(400, "invalid", "expected a number")
    web("PATCH", path, b"{").fails(400, "invalid", "not valid JSON")
