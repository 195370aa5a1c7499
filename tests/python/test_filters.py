"""Parameters of filters by each way in, and the Python types that values may hold."""

import json
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pytest

import foreshore
from foreshore import Put

TYPED = "O'B' or name != '"


def ids(items):
    return [item.id for item in items]


def fill(db):
    names = {"a": TYPED, "b": "O'Brien", "c": "20"}
    db.write(
        Put("stock", id, {"name": name, "n": n, "least": 1}, vector=[n])
        for n, (id, name) in enumerate(names.items())
    )


def test_python_takes_parameters_wherever_it_takes_a_filter(site, db):
    fill(site.admin)
    site.admin.create_index("stock", "near", dim=1, metric="l2")
    db.sync()
    typed = {"where": "name = :name", "params": {"name": TYPED}}
    assert ids(db.scan("stock", **typed)) == ["a"]
    assert ids(db.search("stock", [2], **typed)) == ["a"]
    assert db.aggregate("stock", "count", **typed).value == 1
    for ns in ([0, 2], (0, 2), {0, 2}, np.array([0, 2])):
        assert ids(db.scan("stock", where="n in :ns", params={"ns": ns})) == ["a", "c"]
    assert ids(db.scan("stock", where="n in :ns", params={"ns": []})) == []
    for n, name in enumerate((TYPED, "other")):
        db.append("notes", "log", {"name": name}, time=datetime.now(UTC), id=str(n))
    assert len(list(db.events("notes", "log", **typed))) == 1
    with pytest.raises(foreshore.InvalidError, match="column 8: the parameter `:name` has no"):
        list(db.scan("stock", where="name = :name"))


def test_the_command_and_http_take_parameters(site, web, tmp_path):
    fill(site.admin)
    site.admin.create_index("stock", "near", dim=1, metric="l2")

    def found(command, where, *flags):
        return [it["id"] for it in site.core.json(command, "stock", "--where", where, *flags)]

    assert found("scan", "name = :name", "--param", f"name={TYPED}") == ["a"]
    assert found("export", "name = :name", "--param", "name=20") == ["c"]
    where = "name starts with :start ignoring case and n >= :n"
    assert found("scan", where, "--param", "start=o'b", "--params", '{"n": 1}') == ["b"]
    assert found("scan", "n < least") == ["a"]

    page = web.get("/v1/items/stock", where="n in :ns", params=json.dumps({"ns": [1]})).ok()
    assert [it["id"] for it in page["items"]] == ["b"]
    body = {"vector": [2], "where": "name = :name", "params": {"name": TYPED}}
    assert [it["id"] for it in web("POST", "/v1/search/stock", body).ok()["hits"]] == ["a"]
    web.get("/v1/items/stock", where="n = 1", params="m=1").fails(400, "invalid", "has no :m")
    misspelt = web.get("/v1/items/stock", where="n < laest", check_fields="true")
    misspelt.fails(400, "invalid", "the nearest is `least`")

    rows = tmp_path / "rows.csv"
    rows.write_text("id,state\na,Sold out\nb,in stock\n")
    delete = ["--delete-when", "state starts with :s ignoring case", "--param", "s=sold"]
    site.core.ok("import", "stock", str(rows), "--id", "id", *delete)
    assert ids(site.admin.scan("stock")) == ["b", "c"]


def test_a_decimal_keeps_every_digit(db):
    prices = [Decimal("0.1"), Decimal("0.10000000000000000001"), Decimal("1E+3")]
    db.write(Put("stock", str(n), {"price": it}) for n, it in enumerate(prices))
    assert [it.json(parse_float=Decimal)["price"] for it in db.scan("stock")] == prices
    assert ids(db.scan("stock", where="price > :p", params={"p": prices[0]})) == ["1", "2"]
    for bad in (Decimal("NaN"), Decimal("-Infinity"), [Decimal(1), "\ud800"]):
        with pytest.raises(foreshore.InvalidError):
            db.put("stock", "bad", bad)


def test_times_compare_as_times_whatever_their_zone_and_precision(db):
    noon = datetime(2026, 3, 1, 12, tzinfo=UTC)
    tokyo = timezone(timedelta(hours=9))
    times = [(noon - timedelta(seconds=1)).astimezone(tokyo), noon, noon.replace(microsecond=1)]
    db.write(Put("stock", str(n), {"at": it}) for n, it in enumerate(times))
    assert [datetime.fromisoformat(it.json()["at"]) for it in db.scan("stock")] == times
    for operator, expected in {"<": ["0"], "=": ["1"], ">": ["2"]}.items():
        params = {"at": noon.astimezone(tokyo)}
        assert ids(db.scan("stock", where=f"at {operator} :at", params=params)) == expected
    assert len(ids(db.scan("stock", where="at >= :day", params={"day": date(2026, 3, 1)}))) == 3


def test_numpys_values_are_stored_exactly(db):
    stored = [
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.float32(0.1), float(np.float32(0.1))),
        (np.longdouble(1.5), 1.5),
        (np.bool_(False), False),
        (np.int8(0), 0),
        (np.datetime64("2026-03-01"), "2026-03-01"),
        (np.datetime64("2026-03-01T12:00", "ns"), "2026-03-01T12:00:00"),
        (np.datetime64("2026-03-01T12:00:00.000000001"), "2026-03-01T12:00:00.000000001"),
        (np.eye(2, dtype=np.int32), [[1, 0], [0, 1]]),
    ]
    db.put("stock", "a", [given for given, _ in stored])
    assert json.dumps(db.get("stock", "a").json()) == json.dumps([read for _, read in stored])
    for bad in (np.float32("nan"), np.datetime64("NaT", "ns")):
        with pytest.raises(foreshore.InvalidError):
            db.put("stock", "bad", bad)
    with pytest.raises(TypeError, match="timedelta64"):
        db.put("stock", "bad", np.timedelta64(1, "ns"))


def test_writing_a_value_does_not_import_numpy():
    program = (
        "import datetime, decimal, sys, foreshore._arguments as arguments;"
        "arguments.value([decimal.Decimal(1), datetime.date.min]);"
        "assert 'numpy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
