"""Sinks, against a server on loopback that checks each signature with the standard's own library."""

import json
import random
import ssl
import threading
import time
from collections.abc import Callable
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from nodes import WAIT_LIMIT, Site, command, eventually
from standardwebhooks import Webhook
from test_operating import certify, scrape

import foreshore
from foreshore import Put


class Endpoint(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        self.status, self.secret, self.attempts, self.changes = 200, None, [], []
        # Gives the status for a body.
        self.answer: Callable[[bytes], int] = lambda _: self.status
        self.headers: dict[str, str] = {}
        self.times: list[float] = []
        self.sizes: list[int] = []
        self.is_awake = threading.Event()
        self.is_awake.set()

    def ids(self):
        """In the order in which each first came."""
        return list(dict.fromkeys(change.get("id", "gap") for change in self.changes))

    def wait_for(self, id):
        eventually(f"{id} arrives", lambda: id in self.ids())


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        server.times.append(time.time())
        server.sizes.append(len(body))
        server.attempts.append((self.path, self.headers["webhook-id"]))
        server.is_awake.wait(WAIT_LIMIT)
        if (status := server.answer(body)) == 200:
            server.changes += Webhook(server.secret).verify(body, dict(self.headers))["changes"]
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        for name, value in server.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"as it pleases")

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint():
    with Endpoint() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.is_awake.set()
        server.shutdown()


def status(site):
    return site.admin.sinks()[0]


def problem(site: Site) -> str:
    return site.core.json("status")[0]["problem"] or ""


def seq(position):
    return int(position.split("-")[1])


def test_it_posts_its_scope_in_order_signed_and_with_backfills_marked(site, endpoint, tmp_path):
    site.admin.put("stock", "a/before", 0)
    endpoint.secret = site.core.ok("sink", "create", "out", "stock/a/", endpoint.url)
    for n in range(200):
        site.admin.write([Put("stock", f"a/{n}", {"n": n}), Put("stock", f"b/{n}", n)])
    (tmp_path / "old.csv").write_text("id\na/imported\n")
    site.core.ok("import", "stock", tmp_path / "old.csv", "--id=id")
    site.admin.write(Put("stock", f"a/wide{n}", "x" * 500_000) for n in range(5))
    site.admin.delete("stock", "a/before")
    endpoint.wait_for("a/before")
    wide = [f"a/wide{n}" for n in range(5)]
    assert endpoint.ids() == [*(f"a/{n}" for n in range(200)), "a/imported", *wide, "a/before"]
    assert [it["id"] for it in endpoint.changes if it["priority"] == "background"] == ["a/imported"]
    assert (endpoint.changes[7]["value"], endpoint.changes[-1]["op"]) == ({"n": 7}, "delete")

    edge = site.edge("shop")
    edge.stop()
    files = [*edge.folder.glob("*.redb"), *edge.folder.glob("log/*")]
    assert not any(endpoint.url.encode() in it.read_bytes() for it in files)


def test_it_waits_out_an_outage_and_goes_on_under_another_leader(site, endpoint):
    cores = [site.node("core", name, "--join", site.admin.invite(name, "core")) for name in "ab"]
    eventually("all vote", lambda: site.core.ok("cluster", "status").count("voter") == 2)
    admin = foreshore.login(site.ticket("boss", "admin"), site.folder / "boss").with_timeout(
        WAIT_LIMIT
    )
    endpoint.secret = admin.create_sink("out", "*", endpoint.url)
    first = admin.put("stock", "first", 1)
    eventually(
        "its cursor is durable", lambda: seq(status(site)["position"]) >= seq(first.position)
    )

    endpoint.status = 503
    admin.put("notes", "second", 2)
    eventually("it tries again", lambda: len(endpoint.attempts) >= 3)
    assert len(set(endpoint.attempts[1:])) == 1 and "503" in status(site)["problem"]
    site.core.child.end()
    admin.put("stock", "third", 3)
    endpoint.status = 200
    endpoint.wait_for("third")
    assert [change["id"] for change in endpoint.changes] == ["first", "second", "third"]
    assert cores[0].json("sink", "list")[0]["dead"] == 0


@pytest.mark.parametrize("cap", [100_000, 5_000])
def test_messages_are_small_and_are_split_until_they_fit(
    site: Site, endpoint: Endpoint, cap: int
) -> None:
    endpoint.answer = lambda body: 413 if len(body) > cap else 200
    endpoint.secret = site.admin.create_sink("out", "stock", endpoint.url)
    ids = [f"{n:04}" for n in range(1_000)]
    site.admin.write(Put("stock", id, {"n": id}) for id in ids)
    endpoint.wait_for(ids[-1])
    assert [it["id"] for it in endpoint.changes] == ids
    assert [it["id"] for it in endpoint.changes if it["last"]] == ids[-1:]
    assert max(endpoint.sizes) <= 64 << 10 and sum(size > cap for size in endpoint.sizes) <= 6
    assert len(set(endpoint.attempts)) == len(endpoint.attempts) and status(site)["dead"] == 0


def test_messages_grow_again_after_a_spell_of_413s(site: Site, endpoint: Endpoint) -> None:
    endpoint.answer = lambda body: 413 if body.count(b'"op"') > 1 else 200
    endpoint.secret = site.admin.create_sink("out", "stock", endpoint.url)
    site.admin.write(Put("stock", f"a{n}", n) for n in range(8))
    endpoint.wait_for("a7")
    endpoint.answer = lambda _: 200
    ids = [f"b{n:04}" for n in range(4_000)]
    site.admin.write(Put("stock", id, 1) for id in ids)
    endpoint.wait_for(ids[-1])
    assert endpoint.ids()[8:] == ids
    assert 60 << 10 < max(endpoint.sizes) <= 64 << 10 and len(endpoint.sizes) < 200


def test_only_the_changes_that_the_endpoint_refuses_are_set_aside(
    site: Site, endpoint: Endpoint
) -> None:
    refused = {b'"id":"17"': 422, b'"id":"40"': 400, b'"id":"63"': 413}
    endpoint.answer = lambda body: next((refused[it] for it in refused if it in body), 200)
    endpoint.secret = site.admin.create_sink("out", "stock", endpoint.url)
    site.admin.write(Put("stock", str(n), n) for n in range(100))
    endpoint.wait_for("99")

    def dead() -> list[str]:
        letters = site.admin.dead_letters("out")
        return [change["id"] for it in letters for change in it["body"]["changes"]]

    assert endpoint.ids() == [str(n) for n in range(100) if n not in (17, 40, 63)]
    assert dead() == ["17", "40", "63"] and status(site)["problem"] is None
    eventually("status counts them", lambda: "dead letters: 3" in problem(site))

    del refused[b'"id":"40"']
    site.admin.replay_sink("out")
    eventually("the replay ends", lambda: not status(site)["replaying"])
    assert dead() == ["17", "63"] and status(site)["dead"] == 2 and "40" in endpoint.ids()
    site.admin.discard_dead_letters("out")
    eventually("all is well", lambda: not problem(site))


def test_an_outage_of_any_kind_is_waited_out_in_order(site: Site, endpoint: Endpoint) -> None:
    codes = [401, 404, 500]
    endpoint.answer = lambda _: codes.pop() if codes else 200
    endpoint.secret = site.admin.create_sink("out", "stock", endpoint.url)
    for id in "abc":
        site.admin.put("stock", id, 1)
    endpoint.wait_for("c")
    assert [it["id"] for it in endpoint.changes] == list("abc")
    assert (status(site)["attempts"], status(site)["dead"]) == (0, 0)


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_retry_after_is_heeded(site: Site, endpoint: Endpoint, form: str) -> None:
    earliest = []

    def answer(_: bytes) -> int:
        if earliest:
            return 200
        earliest.append(int(time.time()) + 2)
        when = "2" if form == "seconds" else formatdate(earliest[0], usegmt=True)
        endpoint.headers = {"Retry-After": when}
        return 429

    endpoint.answer = answer
    endpoint.secret = site.admin.create_sink("out", "stock", endpoint.url)
    site.admin.put("stock", "a", 1)
    endpoint.wait_for("a")
    assert endpoint.times[1] >= earliest[0]


def test_410_stops_it_across_a_restart_until_a_replay(site: Site, endpoint: Endpoint) -> None:
    endpoint.secret, endpoint.status = site.admin.create_sink("out", "stock", endpoint.url), 410
    for id in "ab":
        site.admin.put("stock", id, 1)
        assert "stopped" in eventually("it says so", lambda: status(site)["problem"])
        site.core.stop()
        site.core.start()
    eventually("it is still stopped", lambda: status(site)["problem"])
    assert len(endpoint.attempts) == 1
    assert problem(site) == "failing sinks: 1; `sink list` shows them"

    endpoint.status = 200
    site.admin.replay_sink("out")
    endpoint.wait_for("b")
    assert endpoint.ids() == ["a", "b"] and status(site)["problem"] is None


def test_its_scope_is_a_prefix_of_ids(site: Site, endpoint: Endpoint) -> None:
    endpoint.secret = site.core.ok("sink", "create", "out", "stock/app", endpoint.url)
    for id in ("apples", "pears", "app/1"):
        site.admin.put("stock", id, 1)
    endpoint.wait_for("app/1")
    assert endpoint.ids() == ["apples", "app/1"]


def test_it_tells_of_its_namespace_being_dropped_and_follows_the_new_one(
    site: Site, endpoint: Endpoint
) -> None:
    endpoint.secret = site.admin.create_sink("out", "stock/a/", endpoint.url)
    site.admin.put("stock", "a/old", 1)
    site.token("unmentioned", "--read=stock")
    for ns in ("notes", "stock"):
        site.core.ok("ns", "drop", ns)
    site.admin.create_namespace("stock")
    site.admin.put("stock", "a/new", 2)
    endpoint.wait_for("a/new")
    old, dropped, new = endpoint.changes
    assert (old["id"], new["id"]) == ("a/old", "a/new")
    told = {"op": "catalog", "name": "namespace/stock", "removed": True, "last": True}
    assert told.items() <= dropped.items(), json.dumps(dropped)


def test_a_change_keeps_the_format_that_its_namespace_had(site: Site, endpoint: Endpoint) -> None:
    endpoint.status = 503
    endpoint.secret = site.admin.create_sink("out", "*", endpoint.url)
    site.admin.put("notes", "first", 0)
    eventually("it is held up", lambda: len(endpoint.attempts) > 0)
    site.admin.put("stock", "json", 1)
    site.core.ok("ns", "drop", "stock")
    site.admin.create_namespace("stock", format="bytes")
    site.core.ok("put", "stock", "bytes", "2")
    site.core.ok("ns", "drop", "stock")
    site.admin.create_namespace("stock")
    site.core.ok("put", "stock", "json again", "3")
    endpoint.status = 200
    endpoint.wait_for("json again")
    values = {it["id"]: it["value"] for it in endpoint.changes if it.get("ns") == "stock"}
    assert values == {"json": 1, "bytes": "2", "json again": 3}


def test_dead_letters_are_kept_and_can_be_replayed_or_discarded(site, web, endpoint):
    settings = {"scope": "stock", "url": endpoint.url, "attempts": 2}
    endpoint.secret, endpoint.status = web("PUT", "/v1/sinks/out", settings).ok()["secret"], 307

    def put_until_dead(id, count):
        site.admin.put("stock", id, 1)
        eventually(
            "it is dead", lambda: len(web.get("/v1/sinks/out/dead").ok()["letters"]) == count
        )

    put_until_dead("discarded", 1)
    web("DELETE", "/v1/sinks/out/dead").ok()
    put_until_dead("a", 1)
    put_until_dead("b", 2)
    assert {path for path, _ in endpoint.attempts} == {"/hook"} and len(endpoint.attempts) == 6
    letters = site.core.json("sink", "dead", "out")
    assert [it["body"]["changes"][0]["id"] for it in letters] == ["a", "b"]
    assert "307 Temporary Redirect as it pleases" in letters[0]["cause"]
    assert (
        scrape(web)['sink_dead_letters{sink="out"}']
        == web.get("/v1/sinks").ok()["sinks"][0]["dead"]
        == 2
    )

    web("POST", "/v1/sinks/out/replay").ok()
    eventually("the replay gives up", lambda: not status(site)["replaying"])
    assert site.admin.dead_letters("out") == letters
    endpoint.status = 200
    site.core.ok("sink", "replay", "out")
    eventually("none is left", lambda: status(site)["dead_bytes"] == 0)
    assert endpoint.ids() == ["a", "b"]
    site.core.ok("sink", "drop", "out")
    assert site.admin.sinks() == []


def test_a_dead_endpoint_holds_up_no_write_pins_no_log_and_is_told_what_it_missed(site, endpoint):
    site.core.stop()
    site.core.flags = ("--log-retention=1MiB",)
    site.core.start()
    endpoint.secret = site.admin.create_sink(
        "out", "blobs", endpoint.url, attempts=1, dead_limit=1_000
    )
    endpoint.is_awake.clear()
    for n in range(60):
        site.admin.put("blobs", str(n), random.randbytes(100_000))
        eventually("it hangs", lambda: endpoint.attempts)
    assert len(endpoint.attempts) == 1 and len(site.core.json("log", "--keys-only")) < 20

    endpoint.status = 500
    endpoint.is_awake.set()
    eventually("it tries again", lambda: len(endpoint.attempts) >= 3)
    assert status(site)["dead"] == 0
    endpoint.status = 200
    endpoint.wait_for("gap")
    site.admin.put("blobs", "after", b"1")
    endpoint.wait_for("after")
    assert endpoint.ids() == ["0", "gap", "after"] and status(site)["gaps"] == 1


def test_a_quiet_scope_has_no_gap_when_the_log_moves_on(site, endpoint):
    site.core.stop()
    site.core.flags = ("--log-retention=1MiB",)
    site.core.start()
    endpoint.secret = site.admin.create_sink("out", "stock", endpoint.url)
    for n in range(30):
        newest = site.admin.put("blobs", str(n), random.randbytes(100_000)).position
    # The log holds ten of those.
    eventually("its cursor keeps up", lambda: seq(status(site)["position"]) >= seq(newest) - 6)
    site.core.stop()
    so_far = len(endpoint.changes)
    site.core.start()
    site.admin.put("stock", "after", 1)
    endpoint.wait_for("after")
    assert [change.get("id") for change in endpoint.changes[so_far:]] == ["after"]


def test_a_recovery_is_told_as_a_gap(site, endpoint):
    endpoint.secret = site.admin.create_sink("out", "stock", endpoint.url)
    site.ticket("late")
    site.core.stop()
    recovery = command("recover", "--data", site.core.folder)
    assert recovery.returncode == 0 and "tickets are void: 1" in recovery.stderr
    site.core.start()
    site.admin.put("stock", "after", 1)
    endpoint.wait_for("after")
    assert endpoint.ids() == ["gap", "after"] and status(site)["gaps"] == 1


def test_https_trusts_only_the_machines_roots(site, endpoint, tmp_path, monkeypatch):
    certify(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    accept = endpoint.get_request
    endpoint.get_request = lambda: (
        tls.wrap_socket((pair := accept())[0], server_side=True),
        pair[1],
    )
    endpoint.secret = site.admin.create_sink("out", "stock", endpoint.url.replace("http", "https"))
    site.admin.put("stock", "a", 1)
    assert "certificate" in eventually("it refuses", lambda: status(site)["problem"])
    site.core.stop()
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    site.core.start()
    endpoint.wait_for("a")


def test_a_sink_that_could_not_work_is_refused(site):
    for scope, url, cause in [
        ("stock", "http://endpoint.invalid/", "in the clear"),
        ("stock", "file:///tmp/out", "starts with https"),
        ("stock", "nonsense", "URL"),
        ("stok", "http://127.0.0.1:9/", 'did you mean "stock"'),
    ]:
        assert cause in site.core.run("sink", "create", "out", scope, url).stderr
    assert site.admin.sinks() == []
