"""Lists of members and the summary of the fleet: in the command, over HTTP and in the metrics."""

import math
import re
from typing import Any

from nodes import Site, eventually
from web import Web

import foreshore


def names(members: list[dict[str, Any]]) -> list[str]:
    return [member["name"] for member in members]


def test_members_are_searched_filtered_summed_up_and_worst_first(site: Site, web: Web) -> None:
    site.edge("shop-level")
    stopped = site.edge("shop-stopped")
    foreshore.login(site.ticket("shop-unused"), site.folder / "unused").close()

    def listed(*flags: str) -> list[str]:
        return names(site.core.json("member", "list", *flags))

    eventually("both are level", lambda: len(listed("--state=level")) == 2)
    stopped.stop()
    eventually("one is silent", lambda: listed("--state=silent") == ["shop-stopped"])

    assert listed() == ["boss", "core", "shop-level", "shop-stopped", "shop-unused"]
    worst_first = ["shop-unused", "shop-stopped", "shop-level", "boss", "core"]
    assert listed("--order=lag") == worst_first
    assert [it.split()[0] for it in site.core.ok("member", "list").splitlines()[1:]] == worst_first
    assert listed("--search=P-S") == ["shop-stopped"]
    assert listed("--role=edge", "--connected=false") == ["shop-stopped", "shop-unused"]
    assert listed("--rejected") == []
    connected = web.get("/v1/members", connected="true", search="o").ok()["members"]
    assert names(connected) == ["core", "shop-level"]

    fleet = web.get("/v1/status").ok()["fleet"]
    assert [fleet[it] for it in ("edges", "connected", "silent", "unknown")] == [3, 1, 1, 1]
    assert fleet["worst_lag"] > 4
    assert site.admin.status()["fleet"]["edges"] == 3
    assert re.search("1 of 3 connected.*1 silent, 1 unknown", site.core.ok("status"))
    assert Web(web.url, site.token("till")).get("/v1/status").ok()["fleet"] is None

    text = Web(web.url).get("/metrics").body.decode()
    samples = dict(re.findall(r"^foreshore_(\S+) (\S+)$", text, re.MULTILINE))
    assert float(samples['fleet_edges{state="silent"}']) == 1
    assert float(samples['fleet_edges_by_lag{at_most="3600"}']) == 2
    assert float(samples["edge_lag_seconds"]) == math.inf
    assert "shop" not in text
    assert 2 <= float(samples["connections"]) < float(samples["connections_limit"])


def test_pages_end_with_everybody_once_in_either_order(site: Site, web: Web) -> None:
    for number in range(5):
        site.token(f"till-{number}")
    everybody = web.get("/v1/members").ok()
    assert len(everybody["members"]) == 7 and everybody["next"] is None
    for order in ("name", "lag"):
        pages = [web.get("/v1/members", order=order, limit=3).ok()]
        while token := pages[-1]["next"]:
            pages.append(web.get("/v1/members", order=order, limit=3, resume=token).ok())
        assert [len(page["members"]) for page in pages] == [3, 3, 1]
        assert [it for page in pages for it in names(page["members"])] == names(
            everybody["members"]
        )

    token = site.core.run("member", "list", "--limit=6").stderr.split()[-1]
    assert names(site.core.json("member", "list", "--order=lag", "--resume", token)) == ["till-4"]
    web.get("/v1/members", resume=token).fails(400, "invalid", "in that order")
    web.get("/v1/members", state="asleep").fails(400, "invalid", "parameter state")
    site.core.stop()
    site.core.start()
    lost = Web(site.core.url, web.token).get("/v1/members", order="lag", resume=token)
    lost.fails(404, "not_found", "start it again")
