"""Networks that block UDP, with nginx and proxies on the way, and pages of other sites."""

import base64
import contextlib
import ipaddress
import json
import re
import select
import signal
import socket
import socketserver
import threading
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from nodes import ROOT, Child, command, eventually, program
from web import Web

GUIDE = (ROOT / "docs/guides/networks.md").read_text()
# Only the proxy below knows where names under this domain lead.
NAME = "db.invalid"
APP = "https://app.example"


def host_and_port(text):
    host, port = text.removeprefix("http://").split(":")
    return host, int(port)


@contextlib.contextmanager
def serving(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


class Tunnel(socketserver.StreamRequestHandler):
    """A proxy's side of CONNECT, to the targets in its server's `routes`."""

    def handle(self):
        head = list(iter(lambda: self.rfile.readline().decode().strip(), ""))
        if f"Proxy-Authorization: Basic {base64.b64encode(b'ann:p@ss').decode()}" not in head:
            self.wfile.write(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
            return
        target = self.server.routes[head[0].split()[1]]
        with socket.create_connection(target) as onward, contextlib.suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {self.request: onward, onward: self.request}
            while True:
                for ready in select.select(list(other), [], [])[0]:
                    if not (data := ready.recv(1 << 16)):
                        return
                    other[ready].sendall(data)


@pytest.fixture
def proxy(monkeypatch):
    """A proxy that wants a password, and that the environment names with it."""
    with serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel)) as server:
        server.routes, server.address = {}, f"127.0.0.1:{server.server_address[1]}"
        for name in ("https_proxy", "no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTPS_PROXY", f"http://ann:p%40ss@{server.address}")
        yield server


class Forward(socketserver.BaseRequestHandler):
    """Passes datagrams between its server's `target` and the last other sender, unless blocked."""

    def handle(self):
        (data, port), link = self.request, self.server
        if link.target is None:
            return
        if self.client_address == link.target:
            port.sendto(data, link.client)
        else:
            link.client = self.client_address
            port.sendto(data, link.target)


@pytest.fixture
def firewall():
    """A UDP port that drops everything while it has no `target`."""
    server = socketserver.UDPServer(("127.0.0.1", 0), Forward)
    server.target, server.address = None, f"127.0.0.1:{server.server_address[1]}"
    with serving(server):
        yield server


def certify(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=nginx"), timedelta(days=1)
    hosts = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName(NAME)]
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName(hosts), False)
    pem = serialization.Encoding.PEM
    plain = (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "key.pem").write_bytes(key.private_bytes(pem, *plain))
    (folder / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start_nginx(site, port, tls):
    """In front of the core, with the guide's `location`."""
    folder = site.folder
    location = re.search(r"^ *location .*?^    }", GUIDE, re.DOTALL | re.MULTILINE)[0]
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
            server {{
                listen 127.0.0.1:{port} ssl; ssl_protocols {tls};
                ssl_certificate cert.pem; ssl_certificate_key key.pem;
                {location.replace("http://127.0.0.1:7480", site.core.url)}
            }}
        }}""")
    certify(folder)
    words = ["-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]
    site.children.append(Child(program("nginx"), *words))

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually("nginx listens", is_listening)


def restart(node, *flags):
    node.stop()
    node.flags = flags
    node.start()


def login(site, name):
    ticket = site.ticket(name, "client")
    return command("login", ticket, "--node", site.folder / name)


def test_a_command_an_edge_and_python_get_through_nginx(site, firewall, monkeypatch):
    port = free_port()
    url = f"wss://127.0.0.1:{port}"
    restart(site.core, "--advertise", firewall.address, "--advertise", url)
    start_nginx(site, port, "TLSv1.2")
    site.admin.put("blobs", "large", bytes(range(256)) * 4096)
    ticket = site.ticket("wary", "client")
    untrusted = command("login", ticket, "--node", site.folder / "wary", "--address", url)
    assert untrusted.returncode == 5 and "SSL_CERT_FILE" in untrusted.stderr, untrusted.stderr

    monkeypatch.setenv("SSL_CERT_FILE", str(site.folder / "cert.pem"))
    assert login(site, "client").returncode == 0
    status = command("--node", site.folder / "client", "--json", "status")
    assert json.loads(status.stdout)["client_transport"] == "websocket"

    edge = site.edge("shop")
    assert re.search(rf"upstream +{url}\ntransport +websocket\n", edge.ok("status"))

    source = """if True:
        import sys, foreshore
        with foreshore.open(sys.argv[1], ticket=sys.argv[2]) as db:
            db.sync()
            print(db.status()["transport"], len(db.get("blobs", "large").value))"""
    embedded = site.python(source, site.folder / "embedded", site.ticket("embedded"))
    assert embedded.line() == f"websocket {1 << 20}"


def test_a_proxy_is_given_its_password_and_resolves_the_name(site, firewall, proxy, monkeypatch):
    port = free_port()
    restart(site.core, "--advertise", firewall.address, "--advertise", f"wss://{NAME}")
    start_nginx(site, port, "TLSv1.3")
    proxy.routes[f"{NAME}:443"] = ("127.0.0.1", port)
    monkeypatch.setenv("SSL_CERT_FILE", str(site.folder / "cert.pem"))
    done = login(site, "client")
    assert done.returncode == 0, done.stderr

    monkeypatch.setenv("HTTPS_PROXY", f"http://ann:WRONG@{proxy.address}")
    refused = command("--node", site.folder / "client", "--timeout", "3s", "status")
    assert refused.returncode == 5 and "WRONG" not in refused.stderr
    assert "no answer over UDP" in refused.stderr and "HTTP 407" in refused.stderr, refused.stderr


def test_no_proxy_keeps_a_host_from_the_proxy(site, proxy, monkeypatch):
    # This is 127.0.0.1, in a form that does not count as loopback, which is always direct.
    host = "127.1"
    url = f"ws://{host}:{host_and_port(site.core.url)[1]}"
    words = ["login", site.ticket("client", "client"), "--node", site.folder / "client"]
    monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy.address}")
    monkeypatch.setenv("NO_PROXY", ".internal")
    assert "HTTP 407" in command(*words, "--address", url).stderr

    monkeypatch.setenv("NO_PROXY", f".internal, {host}")
    done = command(*words, "--address", url)
    assert done.returncode == 0, done.stderr


def test_an_edge_remembers_its_relays_url_for_a_start_without_udp(site, firewall, proxy):
    relay = site.edge("relay", "--advertise", f"ws://{NAME}")
    proxy.routes[f"{NAME}:80"] = host_and_port(relay.url)
    firewall.target = host_and_port(relay.address)
    shop = site.edge("shop", "--upstream", firewall.address)

    shop.child.end(signal.SIGKILL)
    firewall.target = None
    site.admin.put("stock", "tea", 7)
    shop.start()
    shop.ok("sync")
    assert shop.json("status")[0]["upstream"] == f"ws://{NAME}"
    assert shop.ok("get", "stock", "tea") == "7"


def test_flags_that_could_not_work_are_refused_before_anything_starts(tmp_path):
    for cause, flags in {
        "takes --http too, which": ["--advertise=wss://db.example"],
        "not a WebSocket URL": ["--http=127.0.0.1:0", "--advertise=https://db.example"],
        "one HOST:PORT": ["--advertise=127.0.0.1:1", "--advertise=127.0.0.1:2"],
        "--http-origin takes --http": [f"--http-origin={APP}"],
        "no path or wildcard": ["--http=127.0.0.1:0", "--http-origin=*"],
    }.items():
        done = command("core", "--data=core", "--listen=127.0.0.1:0", *flags, cwd=tmp_path)
        assert done.returncode == 2 and cause in done.stderr, done.stderr
    assert not (tmp_path / "core").exists()


def test_only_pages_of_a_named_origin_may_call_the_api(site):
    restart(site.core, "--http-origin", APP + "/", "--http-origin", "http://localhost:5173")
    anyone, admin = Web(site.core.url), Web(site.core.url, site.token("boss", "--role=admin"))
    path, allowed = "/v1/items/stock/tea", "Access-Control-Allow-Origin"
    asking = {
        "Access-Control-Request-Method": "PUT",
        "Access-Control-Request-Headers": "authorization,content-type",
    }

    preflight = anyone("OPTIONS", path, None, {"Origin": APP, **asking})
    assert (preflight.status, preflight.headers[allowed]) == (204, APP)
    assert "PUT" in preflight.headers["Access-Control-Allow-Methods"]
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,content-type"
    assert "Access-Control-Allow-Credentials" not in preflight.headers
    # A page must be able to read an error too.
    for web, status in [(admin, 200), (anyone, 401)]:
        response = web("PUT", path, 1, {"Origin": APP})
        assert (response.status, response.headers[allowed]) == (status, APP)
    with admin.open("GET", "/v1/watch/stock", None, {"Origin": APP}) as events:
        assert (events.status, events.headers[allowed]) == (200, APP)

    for other in ["http://app.example", APP + ".evil.example", APP + ":8443", "null"]:
        preflight = anyone("OPTIONS", path, None, {"Origin": other, **asking})
        assert preflight.status == 405 and allowed not in preflight.headers
        assert allowed not in admin("GET", path, None, {"Origin": other}).headers
