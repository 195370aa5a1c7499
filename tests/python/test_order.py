"""Orders, pages and selected fields, in Python and over HTTP."""

from urllib.parse import quote

import pytest

import foreshore
from foreshore import Put

PRICES = {f"{n:02}": n * 7 % 10 for n in range(25)}
DEAREST = sorted(PRICES, key=lambda id: (-PRICES[id], id))


def fill(db):
    db.write(Put("stock", id, {"price": price, "size": {"w": 1}}) for id, price in PRICES.items())


def test_pages_follow_one_another_by_a_token_that_fits_a_url(site, db):
    fill(db)
    assert db.plan("stock", order_by="price desc") == {"index": None, "sort": "top_k"}
    site.admin.create_index("stock", "by-size", field=["size.w", "price"])
    db.sync()
    db.wait_for_indexes("stock")
    options = {"where": "size.w = 1", "order_by": ["price desc"]}
    assert db.plan("stock", **options) == {"index": "by-size", "sort": "index"}

    pages = [db.page("stock", limit=10, resume="", **options)]
    while (token := pages[-1].next) is not None:
        assert quote(token, safe="") == token
        pages.append(db.page("stock", limit=10, resume=token, **options))
    assert [len(page.items) for page in pages] == [10, 10, 5]
    assert [item.id for page in pages for item in page.items] == DEAREST

    for token in ("not a token", "AAAA", pages[0].next):
        with pytest.raises(foreshore.InvalidError, match="token"):
            db.page("stock", order_by="price", resume=token)
    found = db.scan("stock", from_id="01", to_id="03", select=["price"])
    assert [item.json() for item in found] == [{"price": 7}, {"price": 4}]


def test_http_orders_selects_and_says_how(site, web):
    fill(site.admin)
    query = {"order_by": "price desc", "select": "size.w", "limit": 20}
    first = web.get("/v1/items/stock", **query).ok()
    assert (first["sort"], first["items"][0]["value"]) == ("top_k", {"size": {"w": 1}})

    web("PUT", "/v1/indexes/stock/by-both", {"field": "price,size.w"}).ok()
    site.admin.wait_for_indexes("stock")
    rest = web.get("/v1/items/stock", resume=first["next"], **query).ok()
    assert (rest["index"], rest["sort"], rest["next"]) == ("by-both", "index_prefix", None)
    assert [item["id"] for item in first["items"] + rest["items"]] == DEAREST
    web.get("/v1/items/stock", order_by="price,").fails(400, "invalid", "order_by")
