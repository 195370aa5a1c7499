"""What whoever runs a node sees: TLS, health, metrics and logs."""

import ipaddress
import json
import re
import ssl
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from nodes import ROOT, command, eventually, program
from web import Web

import foreshore


def certify(folder):
    """Writes a new key and certificate, and returns a client's trust in those alone."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), timedelta(days=1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    certificate = builder.add_extension(host, False).sign(key, hashes.SHA256()).public_bytes(pem)
    plain = (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "key.pem").write_bytes(key.private_bytes(pem, *plain))
    (folder / "cert.pem").write_bytes(certificate)
    return ssl.create_default_context(cadata=certificate.decode())


def test_tls_follows_its_files(site, web, tmp_path):
    first = certify(tmp_path)
    edge = site.edge(
        "shop", "--http-cert", tmp_path / "cert.pem", "--http-key", tmp_path / "key.pem"
    )
    assert edge.url.startswith("https://")
    Web(edge.url, web.token, first).get("/v1/status").ok()
    Web(edge.url, web.token, certify(tmp_path)).get("/v1/status").ok()
    with pytest.raises(ssl.SSLCertVerificationError):
        Web(edge.url, web.token, first).get("/v1/status")


def test_a_port_that_would_be_unsafe_or_broken_is_refused_before_anything_starts(tmp_path):
    (tmp_path / "empty.pem").touch()
    for cause, flags in {
        "in the clear": ["--http=0.0.0.0:0"],
        "all of": ["--http=127.0.0.1:0", "--http-cert=empty.pem"],
        "no certificate": ["--http=127.0.0.1:0", "--http-cert=empty.pem", "--http-key=empty.pem"],
    }.items():
        done = command("core", "--data=core", "--listen=127.0.0.1:0", *flags, cwd=tmp_path)
        assert done.returncode == 2 and cause in done.stderr, done.stderr
    assert not (tmp_path / "core").exists()


def test_an_edge_is_healthy_at_once_and_ready_once_it_has_its_copy(site):
    site.admin.create_index("stock", "near", dim=2, metric="l2")
    site.admin.put("stock", "a", 1, vector=[1, 2])
    foreshore.login(site.ticket("shop"), site.folder / "shop").close()
    site.core.stop()
    edge = site.node("edge", "shop")
    web = Web(edge.url)
    web.get("/health").ok()
    web.get("/ready").fails(503, "unavailable", "first copy")
    assert "foreshore_connected 0" in web.get("/metrics").body.decode()
    site.core.start()
    eventually("it is ready", lambda: web.get("/ready").status == 200)
    assert [index["stage"] for index in edge.json("index", "list")] == ["ready"]
    site.core.stop()
    web.get("/ready").ok()


def scrape(web):
    text = web.get("/metrics").body.decode()
    checked = subprocess.run(
        [program("promtool"), "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
    samples = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {name.removeprefix("foreshore_"): float(value) for name, value in samples}


def test_metrics_count_what_happened_and_name_things_only_to_administrators(site, web):
    site.deploy_counter()
    site.admin.create_index("stock", "near", dim=2, metric="l2")
    edge = site.edge("shop")
    before = scrape(web)
    for n in range(3):
        site.admin.put("stock", f"p{n}", n, vector=[n, n])
        site.admin.get("stock", "p0")
    web.get("/v1/items/nothing/a")
    site.admin.call("counter", "add", {"ns": "stock", "id": "n", "by": 1})
    site.admin.wait_for_indexes("stock")
    after = eventually(
        "it reports", lambda: 'edge_lag_seconds{edge="shop"}' in (it := scrape(web)) and it
    )
    for name, rise in {
        'request_duration_seconds_count{op="write"}': 3,
        'request_duration_seconds_count{op="get"}': 4,
        'request_errors_total{op="get",kind="not_found"}': 1,
        'plugin_calls_total{plugin="counter"}': 1,
        'index_items{ns="stock",index="near"}': 3,
    }.items():
        assert after[name] - before.get(name, 0) == rise, name
    assert after["disk_free_bytes"] > 0 and after["admission_limit_bytes"] > 0

    unnamed = scrape(Web(web.url))
    assert unnamed["plugin_calls_total"] == 1
    assert not re.search("shop|stock|counter", " ".join(unnamed))

    site.core.stop()
    edge.ok("put", "notes", "a", "1")
    offline = scrape(Web(edge.url))
    assert offline["outbox_pending"] == 1
    manual = (ROOT / "docs/reference/http.md").read_text()
    names = {re.sub(r"(_bucket|_sum|_count)?({.*)?$", "", it) for it in after | offline}
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_a_log_can_be_json_and_has_no_colour_in_a_file(site):
    structured, plain = site.edge("one", "--log-format=json"), site.edge("two")
    site.core.stop()
    for edge in (structured, plain):
        eventually("it logs", edge.log.read_text)
        edge.stop()
    lines = [json.loads(line) for line in structured.log.read_text().splitlines()]
    assert all({"timestamp", "level", "message", "target"} <= set(line) for line in lines)
    assert "\x1b" not in plain.log.read_text()
