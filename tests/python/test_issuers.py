"""Issuers, administered over HTTP and from Python."""

from urllib.parse import quote

from nodes import Site
from web import Web

ISSUER = "https://idp.invalid"
# The key is the base point of Ed25519. Nothing here signs a token, or fetches a key.
JWKS = {"keys": [{"kty": "OKP", "crv": "Ed25519", "kid": "a", "x": "WGZm" + "ZmZm" * 9 + "ZmY"}]}
OWN = [["stock", "owner = {sub}"]]
IDP = {"issuer": ISSUER, "audience": "app", "jwks": JWKS, "read": ["notes/{sub}/"]}


def test_an_issuer_has_one_form_in_the_command_http_and_python(site: Site, manager: Web) -> None:
    manager("PUT", "/v1/issuers/idp", {**IDP, "read_where": OWN}).ok()
    [shown] = manager.get("/v1/issuers").ok()["issuers"]
    assert (shown["issuer"], shown["grant"]["read_where"]) == (ISSUER, OWN)
    assert [shown] == site.core.json("auth", "list") == site.admin.issuers()
    manager("DELETE", "/v1/issuers/idp").ok()
    assert site.admin.issuers() == []

    own = {"stock": "owner = {sub}"}
    site.admin.add_issuer("idp", ISSUER, "app", jwks=JWKS, read="notes/{sub}/", read_where=own)
    assert site.admin.issuers() == [shown]
    site.admin.remove_issuer("idp")
    assert manager.get("/v1/issuers").ok()["issuers"] == []


def test_a_user_is_shut_out_and_let_back_in(site: Site, manager: Web) -> None:
    manager("PUT", "/v1/issuers/idp", IDP).ok()
    subject = "oauth2|a/b c"
    path = f"/v1/issuers/idp/revoked/{quote(subject, safe='')}"
    assert manager("PUT", path).ok()["name"] == f"idp:{subject}"
    site.admin.revoke_user("idp", "bob")
    assert sorted(site.admin.issuers()[0]["revoked"]) == ["bob", subject]
    manager("DELETE", path).ok()
    site.admin.reinstate_user("idp", "bob")
    assert manager.get("/v1/issuers").ok()["issuers"][0]["revoked"] == []


def test_a_node_reads_no_file_for_an_issuers_keys(site: Site, manager: Web) -> None:
    path = str(site.core.folder / "folder.json")
    manager("PUT", "/v1/issuers/idp", {**IDP, "jwks": path}).fails(400, "invalid", "a JSON object")
    both = {**IDP, "jwks_url": ISSUER}
    manager("PUT", "/v1/issuers/idp", both).fails(400, "invalid", "only one of")
    assert site.admin.issuers() == []
