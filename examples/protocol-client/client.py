"""A Foreshore client made from docs/reference/protocol.md alone, on aioquic and msgpack.

`python client.py TICKET NS` enrols, and then watches, writes and reads an item. The ticket's grant
must cover NS. It is here to show the protocol: it keeps its key in memory, and never reconnects.
"""

import asyncio
import base64
import itertools
import secrets
import ssl
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import msgpack
from aioquic.asyncio.client import connect
from aioquic.asyncio.protocol import QuicConnectionProtocol
from aioquic.quic.configuration import QuicConfiguration
from blake3 import blake3
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import NameOID

PROTOCOL = 1
NODE_NAME = "node.foreshore.internal"
WHOLE_STREAM = 2**64 - 1
TIMEOUT_MS = 10_000


class NodeError(Exception):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


@dataclass
class Ticket:
    fingerprint: bytes
    secret: bytes
    addresses: list[str]

    @classmethod
    def parse(cls, text: str) -> "Ticket":
        raw = base64.urlsafe_b64decode(text.strip().removeprefix("fst1") + "==")
        body, checksum = raw[:-4], raw[-4:]
        if blake3(body).digest()[:4] != checksum:
            raise ValueError("the ticket is cut short or mistyped")
        return cls(body[:32], body[32:52], body[52:].decode().split())


@dataclass
class Identity:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate
    authority: x509.Certificate


class Connection(QuicConnectionProtocol):
    async def receive(self, stream: asyncio.StreamReader) -> Any:
        try:
            length = int.from_bytes(await stream.readexactly(4))
            return msgpack.unpackb(await stream.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise NodeError("outcome_unknown", "the connection was lost") from None

    async def greet(self, expected: str, **fields: Any) -> Any:
        reader, writer = await self.create_stream()
        writer.write(frame({"protocol": PROTOCOL, **fields}))
        writer.write_eof()
        return payload(await self.receive(reader), expected)


def frame(message: Any) -> bytes:
    body: bytes = msgpack.packb(message)
    return len(body).to_bytes(4) + body


def payload(choice: Any, expected: str) -> Any:
    named: dict[str, Any] = {choice: None} if isinstance(choice, str) else choice
    [(name, content)] = named.items()
    if name in ("error", "refused"):
        raise NodeError(content["kind"], content["message"])
    if name != expected:
        raise NodeError("internal", f"expected {expected}, and got {name}")
    return content


@asynccontextmanager
async def dial(address: str, tls: QuicConfiguration) -> AsyncIterator[Connection]:
    tls.alpn_protocols, tls.server_name = ["foreshore"], NODE_NAME
    host, port = address.rsplit(":", 1)
    async with connect(
        host.strip("[]"), int(port), configuration=tls, create_protocol=Connection
    ) as connection:
        assert isinstance(connection, Connection)
        yield connection


def check_core(chain: list[x509.Certificate], fingerprint: bytes) -> x509.Certificate:
    """The authority's certificate, if the chain is that of one of its cores."""
    for authority in chain[1:]:
        key = authority.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        if blake3(key).digest() == fingerprint:
            chain[0].verify_directly_issued_by(authority)
            roles = chain[0].subject.get_attributes_for_oid(NameOID.ORGANIZATIONAL_UNIT_NAME)
            is_current = chain[0].not_valid_after_utc.timestamp() > time.time()
            if [role.value for role in roles] == ["core"] and is_current:
                return authority
    raise NodeError("denied", "the node is not a core of the ticket's cluster")


async def enrol(ticket: Ticket) -> Identity:
    key = ec.generate_private_key(ec.SECP256R1())
    request = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(key, hashes.SHA256())
    # There is no root to check against yet. The chain is checked before the secret is sent.
    async with dial(ticket.addresses[0], QuicConfiguration(verify_mode=ssl.CERT_NONE)) as core:
        authority = check_core(core.quic_connection.tls.peer_certificates, ticket.fingerprint)
        asked = {"secret": ticket.secret, "signing_request": request.public_bytes(Encoding.DER)}
        enrolled = await core.greet("enrolled", enrol=asked)
    return Identity(key, x509.load_der_x509_certificate(enrolled["certificate"]), authority)


class Client:
    """Requests may overlap. They share one stream, and their replies come in any order."""

    def __init__(self, connection: Connection, writer: asyncio.StreamWriter, now: int) -> None:
        self._connection, self._writer = connection, writer
        self._clock_offset = now - time.monotonic_ns() // 1000
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._seen = bytes(16)

    async def request(self, request: Any, expected: str, **context: Any) -> Any:
        number, reply = next(self._ids), asyncio.get_running_loop().create_future()
        self._waiting[number] = reply
        self._writer.write(self._frame(number, request, context))
        content = payload(await asyncio.wait_for(reply, TIMEOUT_MS / 1000 + 1), expected)
        if isinstance(content, dict) and "position" in content:
            self._seen = max(self._seen, content["position"], key=lambda position: position[8:])
        return content

    async def get(self, ns: str, id: str, key: bytes = b"") -> Any:
        return (await self.request({"get": {"ns": ns, "id": id, "key": key}}, "item"))["item"]

    async def put(self, ns: str, id: str, value: bytes, **fields: Any) -> Any:
        ops = [{"put": {"ns": ns, "id": id, "value": {"inline": value}, **fields}}]
        return await self.request({"write": {"ops": ops, "request": self.new_id()}}, "receipt")

    async def watch(self, scope: str, **fields: Any) -> AsyncIterator[Any]:
        reader, writer = await self._connection.create_stream()
        writer.write(self._frame(0, {"watch": {"scope": scope, **fields}}, {}))
        writer.write_eof()
        while (reply := (await self._connection.receive(reader))["reply"]) != "done":
            yield payload(reply, "event")

    def new_id(self) -> Any:
        now = time.monotonic_ns() // 1000 + self._clock_offset
        return {"generated": {"created": now, "nonce": secrets.randbits(64)}}

    def _frame(self, number: int, request: Any, context: dict[str, Any]) -> bytes:
        if any(self._seen):
            context["seen"] = self._seen
        fields = {"id": number, "timeout_ms": TIMEOUT_MS, "context": context, "request": request}
        return frame(fields)

    async def _hand_out_replies(self, reader: asyncio.StreamReader) -> None:
        try:
            while (answer := await self._connection.receive(reader))["id"] != WHOLE_STREAM:
                if not (reply := self._waiting.pop(answer["id"])).done():
                    reply.set_result(answer["reply"])
            payload(answer["reply"], "error")
        except NodeError as error:
            for reply in (it for it in self._waiting.values() if not it.done()):
                reply.set_exception(error)


async def keep_alive(connection: Connection) -> None:
    with suppress(ConnectionError):
        while True:
            await asyncio.sleep(1)
            await connection.ping()


@asynccontextmanager
async def session(address: str, identity: Identity) -> AsyncIterator[Client]:
    tls = QuicConfiguration(certificate=identity.certificate, private_key=identity.key)
    tls.load_verify_locations(cadata=identity.authority.public_bytes(Encoding.PEM))
    async with dial(address, tls) as connection:
        welcome = await connection.greet("welcome")
        reader, writer = await connection.create_stream()
        client = Client(connection, writer, welcome["time"])
        chores = asyncio.gather(client._hand_out_replies(reader), keep_alive(connection))
        try:
            yield client
        finally:
            chores.cancel()
            await asyncio.gather(chores, return_exceptions=True)


async def main(ticket_text: str, ns: str) -> None:
    ticket = Ticket.parse(ticket_text)
    async with session(ticket.addresses[0], await enrol(ticket)) as client:
        events = client.watch(ns)
        # The first event says that the watch is in place.
        await anext(events)
        await client.put(ns, "greeting", b'"hello"')
        print("read", (await client.get(ns, "greeting"))["value"].decode())
        async for event in events:
            if commit := event.get("commit"):
                print("saw", commit["changes"][0]["put"]["item"]["id"], "by", commit["author"])
                return


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1], sys.argv[2]))
