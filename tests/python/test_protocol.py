"""The client in examples/protocol-client, which shares no code with the server."""

import asyncio
import json
import re
import struct
import subprocess
import sys

import client
import pytest
from nodes import ROOT, WAIT_LIMIT


def test_it_enrols_writes_reads_and_watches(site):
    words = [sys.executable, client.__file__, site.ticket("stranger", "client"), "stock"]
    said = subprocess.check_output(words, text=True, timeout=WAIT_LIMIT)
    assert said == 'read "hello"\nsaw greeting by stranger\n'
    assert site.admin.get("stock", "greeting").json() == "hello"


def as_on_the_wire(part):
    """The manual writes bytes as <text>, and a vector as <f32 ...>."""
    if isinstance(part, dict):
        return {name: as_on_the_wire(it) for name, it in part.items()}
    if isinstance(part, list):
        return [as_on_the_wire(it) for it in part]
    if isinstance(part, str) and part.startswith("<f32 "):
        return b"".join(struct.pack("<f", float(it)) for it in part[5:-1].split())
    return part[1:-1].encode() if isinstance(part, str) and part.startswith("<") else part


def test_every_request_in_the_manual_gets_the_reply_that_it_names(site):
    site.deploy_counter()
    site.admin.create_index("stock", "near", dim=2, metric="l2")
    manual = (ROOT / "docs/reference/protocol.md").read_text()
    examples = re.findall(r"^> (.+)\n< (\w+)$", manual, re.MULTILINE)
    assert len(examples) >= 10
    ticket = client.Ticket.parse(site.ticket("stranger", "client"))

    async def main():
        async with client.session(site.core.address, await client.enrol(ticket)) as session:
            for request, reply in examples:
                await session.request(as_on_the_wire(json.loads(request)), reply)

    asyncio.run(main())


def test_repeats_refusals_and_an_edge(site):
    edge = site.edge("shop")
    ticket = client.Ticket.parse(site.admin.invite("narrow", "client", read="stock", write="stock"))

    async def main():
        identity = await client.enrol(ticket)
        with pytest.raises(client.NodeError, match="ticket"):
            await client.enrol(ticket)
        async with client.session(edge.address, identity) as session:
            put = {"ns": "stock", "id": "a", "value": {"inline": b"1"}, "condition": "absent"}
            write = {"write": {"ops": [{"put": put}], "request": session.new_id()}}
            first = await session.request(write, "receipt")
            assert await session.request(write, "receipt", repeat=True) == first
            assert (await session.get("stock", "a"))["version"] == first["version"]
            with pytest.raises(client.NodeError) as refused:
                await session.get("notes", "a")
            assert refused.value.kind == "denied"
            with pytest.raises(client.NodeError, match="unknown field"):
                await session.put("stock", "a", b"2", condtion="absent")

    asyncio.run(main())


def test_it_keeps_its_secret_from_a_node_of_another_cluster(site):
    ticket = client.Ticket.parse(site.ticket("stranger", "client"))
    ticket.addresses = [site.node("core", "other").address]
    with pytest.raises(client.NodeError, match="not a core of the ticket's cluster"):
        asyncio.run(client.enrol(ticket))
