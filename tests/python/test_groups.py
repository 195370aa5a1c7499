"""Aggregates with groups, from Python and over HTTP."""

from decimal import Decimal
from typing import Any

import pytest

import foreshore
from foreshore import Group, Put

SALES = [
    {"shop": "north", "total": 0.1, "at": "2026-03-01T20:00:00Z"},
    {"shop": "north", "total": 0.2, "at": "2026-03-01T12:00:00Z"},
    {"shop": "east", "total": 5, "at": "2026-03-01T12:00:00Z"},
]


def fill(db: foreshore.Db) -> None:
    db.write((Put("stock", str(n), sale) for n, sale in enumerate(SALES)), wait=True)


def test_a_sum_of_decimals_comes_back_with_every_digit(db: foreshore.Db) -> None:
    totals = [Decimal("12345678901234567.89"), Decimal("0.02")]
    db.write((Put("stock", str(n), {"total": it}) for n, it in enumerate(totals)), wait=True)
    assert db.aggregate("stock", "sum", "total", parse_float=Decimal).value == sum(totals)


def test_python_gives_groups_and_a_list_for_a_list_of_statistics(db: foreshore.Db) -> None:
    fill(db)
    by_shop = db.aggregate("stock", "sum", "total", group_by="shop")
    assert (by_shop.value, by_shop.matched) == (None, 3)
    assert by_shop.groups == [Group(("east",), 5), Group(("north",), 0.3)]
    daily = db.aggregate(
        "stock", ["count", "avg(total)"], group_by=["shop", "day(at)"], time_zone="+05:30"
    )
    assert {it.group: it.value for it in daily.groups} == {
        ("east", "2026-03-01"): [1, 5],
        ("north", "2026-03-01"): [1, 0.2],
        ("north", "2026-03-02"): [1, 0.1],
    }
    assert db.aggregate("stock", ["min", "max"], "total").value == [0.1, 5]
    assert db.aggregate("stock", ["count"]).value == [3]
    assert db.aggregate("notes", "count", group_by="shop").groups == []
    with pytest.raises(foreshore.InvalidError, match="a bucket is a minute"):
        db.aggregate("stock", "count", group_by="fortnight(at)")


def test_http_gives_groups_only_if_they_are_asked_for(db: foreshore.Db, web: Any) -> None:
    fill(db)

    def get(ns: str = "stock", **parameters: str) -> Any:
        return web.get(f"/v1/aggregate/{ns}", **parameters).ok()

    assert get(statistic="count,sum(total)", group_by="shop")["groups"] == [
        {"group": ["east"], "value": [1, 5]},
        {"group": ["north"], "value": [2, 0.3]},
    ]
    # As an unescaped plus arrives.
    days = get(statistic="count", group_by="day(at)", time_zone=" 05:30")["groups"]
    assert [it["value"] for it in days] == [2, 1]
    assert get("notes", statistic="count", group_by="shop")["groups"] == []
    assert get(statistic="count").keys() == {"value", "matched", "skipped", "index", "position"}
