"""Administration over HTTP and from Python, and who is refused it."""

from typing import Any

import pytest
from nodes import Site
from test_issuers import IDP
from web import Web

import foreshore

# Each would succeed for a token that manages.
CHANGES: list[tuple[str, str, Any]] = [
    ("PUT", "/v1/namespaces/new", None),
    ("PATCH", "/v1/namespaces/stock", {"ttl": "1h"}),
    ("DELETE", "/v1/namespaces/blobs", None),
    ("PUT", "/v1/indexes/stock/n", {"field": "n"}),
    ("POST", "/v1/invites/new", {"role": "edge", "read": ["*"]}),
    ("PUT", "/v1/tokens/second", {"read": ["*"]}),
    ("POST", "/v1/tokens/user/replace", None),
    ("PUT", "/v1/members/user/grant", {"read": ["stock"]}),
    ("PUT", "/v1/grants/all", {"read": ["*"]}),
    ("GET", "/v1/grants", None),
    ("GET", "/v1/grants/all", None),
    ("DELETE", "/v1/grants/all", None),
    ("DELETE", "/v1/members/user", None),
    ("PUT", "/v1/issuers/idp", IDP),
    ("GET", "/v1/issuers", None),
    ("PUT", "/v1/issuers/idp/revoked/ann", None),
    ("DELETE", "/v1/issuers/idp/revoked/ann", None),
    ("DELETE", "/v1/issuers/idp", None),
]


def catalog(site: Site) -> list[Any]:
    members = [(it["name"], it["grant"], it["expires_at"]) for it in site.admin.members()]
    db = site.admin
    return [members, db.namespaces(), db.indexes(), db.shared_grants(), db.issuers()]


def test_only_an_administrator_at_a_core_may_administer(site: Site, manager: Web) -> None:
    user = site.admin.create_token("user", read="*", write="*", call="*")
    admin = site.admin.create_token("watcher", "admin")
    edge = site.edge("shop")
    before = catalog(site)
    for refused in (Web(site.core.url, user), Web(edge.url, user), Web(edge.url, admin)):
        for method, path, body in CHANGES:
            assert refused(method, path, body).status == 403, (method, path)
    assert catalog(site) == before
    for method, path, body in CHANGES:
        manager(method, path, body).ok()


def test_no_token_both_works_at_an_edge_and_changes_who_has_access(site: Site) -> None:
    site.admin.create_token("user", read="*")
    admins = [site.admin.create_token("watcher", "admin")]
    managers = [site.admin.create_token("boss", "admin", manage=True, expires="never")]
    admins.append(site.admin.replace_token("watcher"))
    managers.append(site.admin.replace_token("boss"))
    assert [it["name"] for it in site.admin.members() if it["manages"]] == ["boss"]
    for edge in (site.edge("shop"), site.edge("kiosk", "--clients-on-demand")):
        statuses = [Web(edge.url, it).get("/v1/outbox").status for it in admins + managers]
        assert statuses == [200, 200, 401, 401]

    before = catalog(site)
    for token in admins:
        for method, path, body in CHANGES:
            if method != "GET" and not path.startswith("/v1/indexes"):
                Web(site.core.url, token)(method, path, body).fails(403, "denied", "--manage")
    assert catalog(site) == before
    Web(site.core.url, admins[0])("PUT", "/v1/indexes/stock/n", {"field": "n"}).ok()
    for number, token in enumerate(managers):
        Web(site.core.url, token)("PUT", f"/v1/namespaces/new{number}").ok()


def test_the_clusters_url_is_the_same_in_the_command_http_and_python(site: Site, web: Web) -> None:
    url = web.get("/v1/cluster/url").ok()["url"]
    assert url == site.admin.cluster_url() == site.core.ok("cluster", "url")


def test_a_token_cannot_invite_those_who_could_get_the_authoritys_key(manager: Web) -> None:
    for role in ("admin", "core"):
        manager("POST", "/v1/invites/new", {"role": role}).fails(403, "denied", "authority's key")
    manager("DELETE", "/v1/members/new").fails(404, "not_found", "no member")


def test_a_token_cannot_get_an_administrators_token_that_outlasts_it(
    site: Site, manager: Web
) -> None:
    before = catalog(site)
    manager("PUT", "/v1/tokens/new", {"role": "admin"}).fails(
        403, "denied", "administrator's token"
    )
    manager("POST", "/v1/tokens/boss/replace", None).fails(403, "denied", "administrator's token")
    assert catalog(site) == before
    lasting = Web(manager.url, site.admin.replace_token("boss", overlap=0, expires="never"))
    assert manager("PUT", "/v1/namespaces/new").status == 401
    lasting("PUT", "/v1/namespaces/new").ok()


def test_a_web_page_has_no_token_but_one_that_it_is_given(site: Site, manager: Web) -> None:
    page, origin = Web(manager.url), {"Origin": "http://127.0.0.1:1"}
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    preflight = page("OPTIONS", "/v1/tokens/boss/replace", None, {**origin, **asking})
    assert preflight.status == 405
    assert not [it for it in preflight.headers if it.lower().startswith("access-control")]
    form = {**origin, "Content-Type": "text/plain", "Cookie": f"token={manager.token}"}
    assert (
        page("POST", "/v1/tokens/boss/replace", {}, form, access_token=manager.token).status == 401
    )
    made = manager("PUT", "/v1/tokens/new", {})
    assert made.headers["Cache-Control"] == "no-store" and "Set-Cookie" not in made.headers


def test_namespaces_have_one_form_in_the_command_http_and_python(site: Site, manager: Web) -> None:
    path = "/v1/namespaces/visits"
    assert manager("PUT", path, {"mode": "timestamp", "ttl": "1h"}).ok()["name"] == "visits"
    manager("PUT", path).fails(409, "condition_failed", "exists")
    manager("PATCH", path, {"ttl": None, "retention": "7d"}).ok()
    shown = manager.get(path).ok()
    assert (shown["mode"], shown["ttl"], shown["retention"]) == ("timestamp", None, "7d")
    assert [shown] == site.core.json("ns", "show", "visits") == [site.admin.namespace("visits")]
    manager("PUT", "/v1/indexes/visits/n", {"field": "n"}).ok()
    assert [(it["ns"], it["name"]) for it in site.admin.indexes()] == [("visits", "n")]
    manager("DELETE", path).ok()
    site.admin.drop_namespace("blobs")
    assert [it["name"] for it in site.admin.namespaces()] == ["notes", "stock"]


def test_members_are_invited_granted_and_revoked_over_http(site: Site, manager: Web) -> None:
    manager("PUT", "/v1/grants/tills", {"read": ["notes", "stock/{name}/"]}).ok()
    invite = {"role": "client", "grant": "tills", "write": ["stock/till/"], "expires": "1h"}
    ticket = manager("POST", "/v1/invites/till", invite).ok()["ticket"]
    with foreshore.login(ticket, site.folder / "till") as till:
        till.put("stock", "till/tea", 1)
        shared = manager.get("/v1/grants/tills").ok()
        assert shared == site.admin.shared_grant("tills") and shared["members"] == 1
        assert (
            manager.get("/v1/grants").ok()["grants"] == site.core.json("grant", "list") == [shared]
        )
        manager("DELETE", "/v1/grants/tills").fails(409, "condition_failed", "in use")
        manager("PUT", "/v1/members/till/grant", {"read": ["notes"]}).ok()
        with pytest.raises(foreshore.DeniedError):
            till.get("stock", "till/tea")

    first = manager("PUT", "/v1/tokens/site", {"read": ["stock"], "expires": "never"}).ok()["token"]
    second = manager("POST", "/v1/tokens/site/replace", {"overlap": "1h"}).ok()["token"]
    for token in (first, second):
        assert Web(manager.url, token).get("/v1/items/stock/till/tea").ok()["value"] == 1
    manager("DELETE", "/v1/members/site").ok()
    Web(manager.url, second).get("/v1/status").fails(401, "denied", "revoked")


def test_members_are_granted_listed_and_revoked_from_python(site: Site) -> None:
    manager = Web(site.core.url, site.admin.create_token("site", read="stock"))
    site.admin.set_shared_grant("readers", read="notes")
    site.admin.set_grant("site", grant="readers", write="notes")
    assert [manager.get(f"/v1/items/{ns}").status for ns in ("stock", "notes")] == [403, 200]
    [member] = site.admin.members(role="client")
    assert (member["name"], member["shared_grant"], member["bearer"]) == ("site", "readers", True)
    site.admin.revoke("site")
    assert site.admin.members(search="site") == []


def test_every_way_to_give_a_grant_takes_row_filters(site: Site, manager: Web) -> None:
    for id, owner in [("a", "ann"), ("b", "bob")]:
        site.admin.put("stock", id, {"owner": owner})

    def sees(token: str) -> list[str]:
        return [it["id"] for it in Web(manager.url, token).get("/v1/items/stock").ok()["items"]]

    anns, bobs = ([("stock", f"owner = '{it}'")] for it in ("ann", "bob"))
    token = manager("PUT", "/v1/tokens/ann", {"read_where": anns}).ok()["token"]
    assert sees(token) == ["a"]
    manager("PUT", "/v1/members/ann/grant", {"read_where": bobs}).ok()
    assert sees(token) == ["b"]
    manager("PUT", "/v1/grants/own", {"read_where": [["stock", "owner = {name}"]]}).ok()
    site.admin.set_grant("ann", grant="own")
    assert sees(token) == ["a"]
    assert sees(site.admin.create_token("bob", read_where=bobs)) == ["b"]
    listed = {it["name"]: it["grant"] for it in manager.get("/v1/members").ok()["members"]}
    assert listed["bob"]["read_where"] == [list(bobs[0])]

    ticket = manager("POST", "/v1/invites/app", {"role": "client", "write_where": anns}).ok()[
        "ticket"
    ]
    with foreshore.login(ticket, site.folder / "app") as app:
        app.put("stock", "c", {"owner": "ann"})
        with pytest.raises(foreshore.DeniedError):
            app.put("stock", "d", {"owner": "bob"})
    flat = {"read_where": ["stock", "owner = 1"]}
    manager("PUT", "/v1/tokens/bad", flat).fails(400, "invalid", "field read_where")


def test_bad_settings_name_their_cause_and_change_nothing(site: Site, manager: Web) -> None:
    before = catalog(site)
    for cause, response in {
        "field read: invalid type": manager("PUT", "/v1/tokens/a", {"read": "stock"}),
        'unknown field "raed"': manager("PUT", "/v1/tokens/a", {"raed": ["stock"]}),
        'unknown field "read"': manager("POST", "/v1/tokens/boss/replace", {"read": ["stock"]}),
        "needs a ticket": manager("PUT", "/v1/tokens/a", {"role": "edge"}),
        "not a member name": manager("PUT", "/v1/tokens/a%20b", {}),
        "missing field `role`": manager("POST", "/v1/invites/a", {}),
        "the body": manager("PUT", "/v1/grants/a"),
        "nothing to alter": manager("PATCH", "/v1/namespaces/stock", {}),
        'unknown field "mode"': manager("PATCH", "/v1/namespaces/stock", {"mode": "timestamp"}),
    }.items():
        response.fails(400, "invalid", cause)
    assert catalog(site) == before
