"""Backups, against an endpoint and a bucket that the tests run on loopback."""

import json
import os
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from nodes import Site, command, eventually
from test_sinks import Endpoint, endpoint  # noqa: F401

from foreshore import Put


@pytest.fixture(autouse=True)
def environment(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("FORESHORE_BACKUP_PASSPHRASE", "low tide")


def test_a_restored_core_touches_nothing_outside_until_it_is_activated(
    site: Site,
    endpoint: Endpoint,  # noqa: F811
    tmp_path: Path,
) -> None:
    place, copy = tmp_path / "backups", tmp_path / "copy"
    endpoint.secret = site.admin.create_sink("out", "stock", endpoint.url)
    site.core.ok("backup", "create", place)
    site.core.stop()
    restore = command("restore", place, "--data", copy)
    assert restore.returncode == 0 and "cluster activate" in restore.stderr
    before = sorted(place.rglob("*"))

    core = site.node("core", "copy", f"--backup-to={place}", "--backup-log-every=100ms")
    core.ok("put", "stock", "practice", "1")
    core.ok("put", "notes", "delayed", "1", "--delay=1ms")
    assert "cluster activate" in core.run("backup", "create", place).stderr
    # A restart gives each duty time to act, and an only core archives its log as it stops.
    core.stop()
    core.start()
    assert "cluster activate" in core.json("sink", "list")[0]["problem"]
    assert "cluster activate" in core.json("status")[0]["problem"]
    assert len(core.json("delayed", "list")) == 1
    assert endpoint.attempts == [] and sorted(place.rglob("*")) == before

    core.ok("cluster", "activate")
    endpoint.wait_for("practice")
    assert endpoint.ids() == ["gap", "practice"]
    eventually("the task runs", lambda: core.run("get", "notes", "delayed").returncode == 0)
    eventually("the schedule runs", lambda: sorted(place.rglob("*")) != before)


class Bucket(ThreadingHTTPServer):
    """As much of S3 as Google Cloud Storage has, and a container's service for credentials."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), BucketHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects: dict[str, bytes] = {}


class BucketHandler(BaseHTTPRequestHandler):
    server: Bucket

    def reply(self, status: int, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"tag"')
        self.send_header("Last-Modified", formatdate(usegmt=True))
        self.end_headers()
        self.wfile.write(body)

    def key(self) -> str:
        assert "Credential=of-the-role/" in self.headers["Authorization"]
        return urlsplit(self.path).path.removeprefix("/bucket").lstrip("/")

    def do_GET(self) -> None:
        if self.path == "/credentials":
            keys = {"AccessKeyId": "of-the-role", "SecretAccessKey": "secret", "Token": "token"}
            self.reply(200, json.dumps(keys | {"Expiration": "2200-01-01T00:00:00Z"}).encode())
        elif key := self.key():
            found = self.server.objects.get(key)
            self.reply(404) if found is None else self.reply(200, found)
        else:
            prefix = parse_qs(urlsplit(self.path).query)["prefix"][0]
            modified = f"<LastModified>{datetime.now(UTC).isoformat()}</LastModified>"
            listed = "".join(
                f"<Contents><Key>{key}</Key><Size>{len(body)}</Size>{modified}</Contents>"
                for key, body in list(self.server.objects.items())
                if key.startswith(prefix)
            )
            self.reply(200, f"<ListBucketResult>{listed}</ListBucketResult>".encode())

    def do_PUT(self) -> None:
        self.server.objects[self.key()] = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(200)

    def do_DELETE(self) -> None:
        self.server.objects.pop(self.key(), None)
        self.reply(204)

    def do_POST(self) -> None:
        self.reply(400, b"there is no bulk delete")

    def log_message(self, *_: object) -> None:
        pass


@pytest.fixture
def bucket() -> Iterator[Bucket]:
    with Bucket() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_bucket_without_bulk_delete_works_under_a_containers_role(
    site: Site, bucket: Bucket, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / "token").write_text("token")
    for name, value in {
        "AWS_ENDPOINT_URL": bucket.url,
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{bucket.url}/credentials",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(tmp_path / "token"),
        # Whatever goes wrong, the last source of credentials is this server too.
        "AWS_METADATA_ENDPOINT": bucket.url,
    }.items():
        monkeypatch.setenv(name, value)
    for value in (1, 2):
        site.admin.write([Put("stock", "a", value)])
        site.core.ok("backup", "create", "s3://bucket/place")
    site.core.ok("backup", "prune", "s3://bucket/place", "--keep=1")
    assert sum(key.startswith("place/backups/") for key in bucket.objects) == 1
    site.core.ok("restore", "s3://bucket/place", "--data", tmp_path / "restored")
    assert site.node("core", "restored").ok("get", "stock", "a") == "2"
