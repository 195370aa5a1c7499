"""Shared grants from Python, and the tokens that an edge with an HTTP port knows."""

import pytest
from nodes import Site
from web import Web

import foreshore


def test_a_shared_grant_is_set_given_and_removed(site: Site) -> None:
    site.admin.set_shared_grant("tills", read=["notes", "stock/{name}/"], write="stock/{name}/")
    ticket = site.admin.invite("till", "client", grant="tills")
    with foreshore.login(ticket, site.folder / "till") as till:
        till.put("stock", "till/tea", 1)
        with pytest.raises(foreshore.DeniedError):
            till.put("stock", "other/tea", 1)
    assert [(it["name"], it["members"]) for it in site.admin.shared_grants()] == [("tills", 1)]
    site.core.ok("member", "revoke", "till")
    site.admin.remove_shared_grant("tills")
    assert site.admin.shared_grants() == []


def test_an_edge_can_learn_of_tokens_only_as_they_are_used(site: Site) -> None:
    used, unused = (site.token(name, "--read=stock") for name in ("used", "unused"))
    edge = site.edge("shop", "--clients-on-demand")
    Web(edge.url, used).get("/v1/status").ok()
    site.core.stop()
    Web(edge.url, used).get("/v1/status").ok()
    Web(edge.url, unused).get("/v1/status").fails(503, "unavailable", "yet to learn")
