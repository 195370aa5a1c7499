"""Bearer tokens that expire, and replacing them."""

import time

import pytest
from nodes import Site, eventually
from web import Web, next_event

import foreshore

DAY = 86_400


def status(url: str, token: str) -> int:
    return int(Web(url, token).get("/v1/status").status)


def days_left(site: Site) -> dict[str, int | None]:
    return {
        it["name"]: it["expires_at"] and round((it["expires_at"] / 1e6 - time.time()) / DAY)
        for it in site.core.json("member", "list")
        if it["bearer"]
    }


def test_a_token_lasts_ninety_days_and_is_no_problem_until_near_its_end(site: Site) -> None:
    site.token("usual", "--read=stock")
    site.token("lasting", "--read=stock", "--expires=never")
    site.admin.create_token("short", read="stock", expires="1d")
    assert site.admin.status()["problem"] is None
    assert days_left(site) == {"usual": 90, "lasting": None, "short": 1}
    assert " never " in site.core.ok("member", "list", "--search=lasting")
    site.token("soon", "--read=stock", "--expires=2s")
    eventually("it is a problem", lambda: site.admin.status()["problem"] is not None)
    assert site.admin.status()["problem"].startswith('the token of "soon" expire')
    assert [it["name"] for it in site.admin.members(problem=True)] == ["soon"]

    site.token("soon", "--replace")
    assert (days_left(site)["soon"], site.admin.status()["problem"]) == (90, None)


def test_an_expired_token_is_refused_and_its_streams_end_on_an_edge_that_is_cut_off(
    site: Site,
) -> None:
    first = site.token("till", "--read=stock")
    edge = site.edge("shop")
    web = Web(edge.url, first)
    with web.open("GET", "/v1/watch/stock") as watch, web.open("GET", "/v1/live/stock") as live:
        assert (watch.status, live.status) == (200, 200)
        # Both streams are open before the token's last seconds begin.
        second = site.token("till", "--replace", "--overlap=4s")
        edge.ok("sync")
        site.core.stop()
        for stream in (watch, live):
            while "error" not in (event := next_event(stream)[1]):
                pass
            assert event["error"]["kind"] == "denied" and "expired" in event["error"]["message"]
    web.get("/v1/items/stock").fails(401, "denied", "expired")
    edge.stop()
    edge.start()
    assert [status(edge.url, it) for it in (first, second)] == [401, 200]


def test_a_token_that_has_expired_stays_a_problem_until_it_is_replaced(site: Site) -> None:
    token = site.token("job", "--read=stock", "--expires=1s")
    eventually("it expires", lambda: status(site.core.url, token) == 401)
    assert '"job" expired at' in site.admin.status()["problem"]
    assert " expired " in site.core.ok("member", "list")
    assert status(site.core.url, site.admin.replace_token("job")) == 200
    assert site.admin.status()["problem"] is None


@pytest.mark.parametrize("expires", ["never", "30d"])
def test_a_replaced_token_overlaps_with_the_next_and_its_member_stays_the_same(
    site: Site, expires: str
) -> None:
    first = site.admin.create_token("site", read="stock", write="stock", expires=expires)
    edge = site.edge("shop")
    task = Web(site.core.url, first)("PUT", "/v1/items/stock/a", 1, delay="1h").ok()["id"]

    def works(*tokens: str) -> list[bool]:
        edge.ok("sync")
        at_core, at_edge = ([status(it.url, t) == 200 for t in tokens] for it in (site.core, edge))
        assert at_core == at_edge
        return at_core

    second = site.admin.replace_token("site")
    assert works(first, second) == [True, True]
    third = site.admin.replace_token("site", overlap=0, expires=expires)
    assert works(first, third) == [False, True]
    web = Web(site.core.url, third)
    assert [it["id"] for it in web.get("/v1/delayed").ok()["tasks"]] == [task]
    assert web.get("/v1/items/notes").status == 403


def test_mistakes_in_making_and_replacing_name_their_cause(site: Site) -> None:
    site.token("site", "--read=stock")
    for cause, words in {
        "token --replace": ["site", "--read=stock"],
        "never": ["other", "--read=stock", "--expires=0"],
        "not a duration": ["other", "--read=stock", "--expires=soon"],
        "only for --replace": ["other", "--read=stock", "--overlap=1h"],
        "cannot be used with": ["site", "--replace", "--read=notes"],
        "--read-where <SCOPE>": ["site", "--replace", "--read-where", "notes", "a = 1"],
        "the role admin": ["other", "--read=stock", "--manage"],
        "has a certificate": ["core", "--replace"],
    }.items():
        done = site.core.run("token", *words)
        assert done.returncode != 0 and cause in done.stderr, done.stderr
    with pytest.raises(foreshore.NotFoundError):
        site.admin.replace_token("nobody")
    assert days_left(site) == {"site": 90}
