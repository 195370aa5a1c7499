"""Live queries, from Python and over HTTP."""

import asyncio
from typing import Any

import pytest
from web import next_event

import foreshore


def product(price: int, shop: str = "north") -> dict[str, Any]:
    return {"shop": shop, "price": price}


def steps(result: foreshore.LiveResult) -> list[tuple[str, str, int | None, int]]:
    return [(it.op, it.item.id, it.from_index, it.index) for it in result.changes]


def test_each_step_has_the_whole_list_and_the_changes_to_it(db: foreshore.Db) -> None:
    for id, price in [("tea", 3), ("jam", 5), ("cake", 9)]:
        db.put("stock", id, product(price))
    with db.live(
        "stock", where="shop = :shop", params={"shop": "north"}, order_by="price", limit=2
    ) as live:
        first = next(live)
        assert steps(first) == [("insert", "tea", None, 0), ("insert", "jam", None, 1)]
        db.put("stock", "jam", product(1))
        assert steps(next(live)) == [("move", "jam", 1, 0)]
        db.put("stock", "tea", product(4))
        assert steps(next(live)) == [("update", "tea", None, 1)]
        db.put("stock", "jam", product(1, "south"))
        last = next(live)
        assert steps(last) == [("remove", "jam", None, 0), ("insert", "cake", None, 1)]
        assert [it.json()["price"] for it in last.items] == [4, 9]
        assert [it.id for it in first.items] == ["tea", "jam"]
    assert list(live) == []
    with pytest.raises(foreshore.InvalidError, match="10000 items"):
        db.live("stock", limit=10_001)


def test_a_cancelled_wait_loses_no_change(site: Any) -> None:
    async def main() -> None:
        async with (
            foreshore.aio.connect(site.core.folder) as db,
            db.live("stock", select="price") as live,
        ):
            assert (await anext(live)).items == []
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(live), 0.05)
            await db.put("stock", "tea", product(3))
            assert [it.json() for it in (await anext(live)).items] == [{"price": 3}]

    asyncio.run(main())


@pytest.mark.parametrize("more", [{}, {"with_items": ""}])
def test_http_sends_the_result_and_then_changes(site: Any, web: Any, more: dict[str, str]) -> None:
    hostile = "a\n\ndata: {}"
    site.admin.put("stock", hostile, product(3))
    with web.open("GET", "/v1/live/stock", order_by="price", limit=1, **more) as stream:
        event_id, first = next_event(stream)
        assert (event_id, first["event"], first["items"][0]["id"]) == (None, "result", hostile)
        site.admin.put("stock", "jam", product(1))
        change = next_event(stream)[1]
        removed, inserted = change["changes"]
        assert removed == {"op": "remove", "index": 0, "id": hostile, "key": ""}
        assert (inserted["op"], inserted["item"]["value"]) == ("insert", product(1))
        assert change.get("items") == ([inserted["item"]] if more else None)
        site.core.ok("ns", "drop", "stock")
        assert next_event(stream)[1]["error"]["kind"] == "not_found"
