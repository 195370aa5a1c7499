import random
import re
from urllib.parse import quote

import pytest
from nodes import eventually
from openapi_spec_validator import validate
from web import DESCRIPTION, Web, next_event, resolve


def operations():
    for template, methods in DESCRIPTION["paths"].items():
        for method, operation in methods.items():
            yield method.upper(), re.sub(r"{\w+}", "stock", template), operation


def test_the_description_is_valid_and_names_exactly_what_each_route_takes(web):
    served = Web(web.url).get("/openapi.json").ok()
    validate(served)
    assert len(list(operations())) == 56
    taken = {}
    for method, path, operation in operations():
        taken.setdefault(path, set()).add(method)
        if path.startswith("/v1/"):
            parameters = map(resolve, operation["parameters"])
            named = {it["name"] for it in parameters if it["in"] == "query"}
            refusal = web(method, path, nonsense=1).json()["error"]["message"]
            assert set(refusal.split("; this takes ")[1].split(", ")) == named, (method, path)
            Web(web.url)(method, path).fails(401, "denied", "Bearer")
    for path, methods in taken.items():
        for method in {"GET", "PUT", "POST", "DELETE", "PATCH"} - methods:
            web(method, path).fails(405, "invalid", method)


def test_an_item_keeps_its_id_key_and_digits(site, web):
    id, value = "shop 1/é?#%../x", b'{"price": 1.10, "big": 12345678901234567890123}'
    path = f"/v1/items/stock/{quote(id, safe='')}"
    receipt = web("PUT", path, b"\xef\xbb\xbf" + value, key=b"\xff+", ttl="1h").ok()
    assert site.admin.get("stock", id, b"\xff+").value == value
    found = web.get(path, key=b"\xff+")
    assert (found.ok()["id"], found.ok()["key_base64"]) == (id, "/ys=") and value in found.body
    assert web.get(path.replace("items", "values"), key=b"\xff+").body == value

    web("PUT", path, 1, key=b"\xff+", if_absent="true").fails(409, "condition_failed", "exists")
    web("DELETE", path, key=b"\xff+", if_version=receipt["version"]).ok()
    web.get(path, key=b"\xff+").fails(404, "not_found", "no item")


def test_batches_pages_and_range_deletes(web):
    ops = [{"ns": "stock", "id": "r", "key": f"{n:02}", "value": {"n": n}} for n in range(30)]
    assert web("POST", "/v1/batch", {"ops": ops}).ok()["outcomes"] == ["applied"] * 30
    web("DELETE", "/v1/items/stock/r", from_="10", to="20").ok()
    found, resume = [], {}
    while resume is not None:
        page = web.get("/v1/items/stock", where="n >= 5", limit=4, **resume).ok()
        found += [item["value"]["n"] for item in page["items"]]
        resume = page["next"] and {"resume": page["next"]}
    assert found == [*range(5, 10), *range(20, 30)]

    mixed = [{"ns": "stock", "id": "new", "value": 1}, {**ops[0], "if_absent": True}]
    web("POST", "/v1/batch", {"ops": mixed}).fails(409, "condition_failed", "operation 2")
    assert web.get("/v1/items/stock/new").status == 404
    receipt = web("POST", "/v1/batch", {"ops": mixed, "independent": True}).ok()
    assert receipt["rejected"][0]["index"] == 1


def test_a_search_takes_a_text_with_or_without_a_vector(site, web):
    site.admin.create_index("stock", "words", text="name", language="english")
    site.admin.create_index("stock", "near", dim=2, metric="l2")
    ops = [
        {"ns": "stock", "id": "tea", "value": {"name": "Green teas"}},
        {"ns": "stock", "id": "urn", "value": {"name": "Urn"}, "vector": [1, 0]},
    ]
    web("POST", "/v1/batch", {"ops": ops}).ok()
    [hit] = web("POST", "/v1/search/stock", {"text": "tea"}).ok()["hits"]
    assert hit["id"] == "tea" and hit["score"] > 0 and "distance" not in hit
    hits = web("POST", "/v1/search/stock", {"text": "tea", "vector": [1, 0]}).ok()["hits"]
    assert [(hit["id"], hit.get("distance")) for hit in hits] == [("tea", None), ("urn", 0)]
    listed = {it["name"]: it for it in web("GET", "/v1/indexes").ok()["indexes"]}
    assert (listed["words"]["text"], listed["words"]["language"]) == (["name"], "english")


def test_search_calls_and_reports(site, web):
    site.deploy_counter()
    site.admin.create_index("stock", "near", dim=2, metric="l2")
    ops = [{"ns": "stock", "id": f"p{n}", "value": n, "vector": [n, 0]} for n in range(5)]
    web("POST", "/v1/batch", {"ops": ops}).ok()
    hits = web("POST", "/v1/search/stock", {"vector": [3.25, 0], "k": 2, "where": "$ != 4"}).ok()
    assert [(hit["id"], hit["distance"]) for hit in hits["hits"]] == [("p3", 0.25), ("p2", 1.25)]

    add = {"ns": "stock", "id": "tea", "by": 2}
    calls = [web("POST", "/v1/call/counter/add", add, request_id=it).ok() for it in "aab"]
    assert [call["result"] for call in calls] == [2, 2, 4]
    web("POST", "/v1/call/counter/add", [1]).fails(422, "plugin", "counter")

    site.edge("shop")
    eventually(
        "it reports", lambda: any(it["version"] for it in web.get("/v1/members").ok()["members"])
    )
    for name, first in [
        ("namespaces", "blobs"),
        ("indexes", "near"),
        ("plugins", "counter"),
        ("cores", "core"),
    ]:
        assert web.get(f"/v1/{name}").ok()[name][0]["name"] == first
    assert web.get("/v1/status").ok()["disk"]["parts"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_value_streams_both_ways_through_an_edge(site, web, chunked):
    edge, value = Web(site.edge("shop").url, web.token), random.Random(1).randbytes((3 << 20) + 5)
    edge("PUT", "/v1/items/blobs/big", iter([value[:99], value[99:]]) if chunked else value).ok()
    edge("POST", "/v1/sync").ok()
    assert edge.get("/v1/items/blobs/big").ok()["omitted"]
    assert edge.get("/v1/values/blobs/big").body == value == site.admin.get("blobs", "big").value


def test_bad_requests_name_their_cause_and_write_nothing(site, web):
    put = {"ns": "stock", "id": "a", "value": 1}
    for cause, response in {
        "holds JSON": web("PUT", "/v1/items/stock/a", b"{oops"),
        "record id is over": web("PUT", f"/v1/items/stock/{'x' * 4097}", 1),
        "not UTF-8": web.get("/v1/items/stock/%ff"),
        "value is over": web("PUT", "/v1/items/blobs/a", None, {"Content-Length": 1 << 40}),
        "request is over": web("POST", "/v1/batch", None, {"Content-Length": 13 << 20}),
        "batch is over": web("POST", "/v1/batch", {"ops": [put] * 10_001}),
        "ops[1]": web("POST", "/v1/batch", {"ops": [put, {**put, "if_absnet": True}]}),
        "unknown field": web("POST", "/v1/batch", {"ops": [put], "atomic": False}),
        "seconds": web("PUT", "/v1/items/notes/a", 1, timestamp=1_700_000_000),
        "column 4": web.get("/v1/items/stock", where="n >"),
        "if_version": web("PUT", "/v1/items/stock/a", 1, {"If-Match": '"1"'}),
        "content-encoding": web("PUT", "/v1/items/stock/a", 1, {"Content-Encoding": "gzip"}),
        "request_id is empty": web("PUT", "/v1/items/stock/a", 1, request_id=""),
        "from is empty": web("DELETE", "/v1/items/stock/a", from_=""),
        "parameter limit": web.get("/v1/items/stock", limit=-1),
    }.items():
        response.fails(400, "invalid", cause)
    assert not any(site.admin.scan("stock")) and not any(site.admin.scan("notes"))
    web.get("/v1/nothing").fails(404, "not_found", "no such route")
    web.get("/v1/watch/stock", from_="00000000000000ff-1").fails(410, "history_lost", "history")


def test_a_token_has_its_grant_on_every_node_until_it_is_revoked(site):
    token = site.token("till", "--read=stock/mine/", "--write=stock/mine/")
    edge = site.edge("shop")
    for web in (Web(node.url, token) for node in (site.core, edge)):
        web("PUT", "/v1/items/stock/mine/a", 1).ok()
        for method, path in [
            ("GET", "/v1/items/stock/theirs"),
            ("GET", "/v1/values/stock/theirs"),
            ("GET", "/v1/items/stock"),
            ("PUT", "/v1/items/stock/theirs"),
            ("GET", "/v1/watch/stock"),
            ("GET", "/v1/live/stock"),
            ("POST", "/v1/call/counter/add"),
            ("GET", "/v1/members"),
            ("GET", "/v1/outbox"),
        ]:
            assert web(method, path, 1 if method == "PUT" else None).status == 403, path
        assert web.get("/v1/status").ok()["disk"] is None
        assert [it["name"] for it in web.get("/v1/namespaces").ok()["namespaces"]] == ["stock"]
    assert site.core.json("log", "--by=till")[0]["id"] == "mine/a"
    assert not any(
        token.encode() in it.read_bytes() for it in edge.folder.rglob("*") if it.is_file()
    )

    other = token[:10] + ("A" if token[10] != "A" else "B") + token[11:]
    assert [Web(site.core.url, it).get("/v1/status").status for it in (other, "x")] == [401, 401]
    with Web(edge.url, token).open("GET", "/v1/watch/stock", prefix="mine/") as stream:
        site.core.ok("member", "revoke", "till")
        while "error" not in (event := next_event(stream)[1]):
            assert event["event"] != "state"
        assert event["error"]["kind"] == "denied"
    assert [Web(it.url, token).get("/v1/status").status for it in (site.core, edge)] == [401, 401]


def test_a_watch_keeps_text_as_text_and_resumes_after_whole_commits(site, web):
    hostile = "a\n\ndata: {}\r\nid: 1"
    with web.open("GET", "/v1/watch/stock") as stream:
        assert next_event(stream)[1]["event"] == "progress"
        ops = [{"ns": "stock", "id": it, "value": hostile} for it in (hostile, "b")]
        position = web("POST", "/v1/batch", {"ops": ops}).ok()["position"]
        (first_id, first), (last_id, _) = next_event(stream), next_event(stream)
        assert (first_id, first["id"], first["value"], last_id) == (
            None,
            hostile,
            hostile,
            position,
        )
    site.admin.put("stock", "c", b"[\r\n1]")
    with web.open(
        "GET", "/v1/watch/stock", None, {"Last-Event-ID": position}, with_state=""
    ) as stream:
        next_event(stream)
        assert next_event(stream)[1]["value"] == [1]
        site.core.stop()
        while "error" not in (event := next_event(stream)[1]):
            assert event["event"] == "progress"
        assert event["error"]["kind"] == "unavailable"


def test_an_offline_edge_queues_what_it_can_and_says_what_it_cannot(site, web):
    edge = Web(site.edge("shop").url, web.token)
    site.core.stop()
    assert edge("PUT", "/v1/items/notes/a", 1).ok()["outcome"] == "queued"
    assert edge.get("/v1/items/notes/a").ok()["pending"]
    assert edge.get("/v1/outbox").ok()["entries"][0]["author"] == "boss"
    refused = edge.get("/v1/items/notes/a", read="latest", timeout="300ms")
    assert (refused.status, refused.headers["Retry-After"]) == (503, "1")


def test_a_mistyped_token_is_not_told_that_it_was_revoked(site):
    token = site.token("website", "--read=stock")
    for at in (10, len(token) - 4):
        mistyped = token[:at] + ("A" if token[at] != "A" else "B") + token[at + 1 :]
        answer = Web(site.core.url, mistyped).get("/v1/status")
        assert answer.status == 401 and "revoked" not in answer.json()["error"]["message"]
    site.core.ok("member", "revoke", "website")
    Web(site.core.url, token).get("/v1/status").fails(401, "denied", "revoked")
