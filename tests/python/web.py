"""An HTTP client that holds every JSON response to the server's own description."""

import http.client
import json
import re
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

import jsonschema
from nodes import WAIT_LIMIT


def closed(schema):
    """Replies may gain fields, but the description must gain them too."""
    if isinstance(schema, list):
        return [closed(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {name: closed(part) for name, part in schema.items()}
    return {"additionalProperties": False, **inner} if "properties" in schema else inner


# Filled in by the first client. Every node serves the same.
DESCRIPTION = {}
COMPONENTS = {}


def resolve(part):
    if "$ref" not in part:
        return part
    *_, kind, name = part["$ref"].split("/")
    return DESCRIPTION["components"][kind][name]


def described(method, path):
    for template, operations in DESCRIPTION["paths"].items():
        if re.fullmatch(re.sub(r"{\w+}", "[^/]+", re.sub("{id}|{series}", ".+", template)), path):
            return operations.get(method.lower())
    return None


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    def ok(self):
        assert self.status == 200, self.body
        return self.json()

    def fails(self, status, kind, cause):
        error = self.json()["error"]
        assert (self.status, error["kind"]) == (status, kind), error
        assert cause in error["message"]


class Web:
    def __init__(self, url, token=None, tls=None):
        self.url, self.token, self.tls = url, token, tls

    def connection(self):
        address = urlsplit(self.url).netloc
        if self.tls:
            return http.client.HTTPSConnection(address, timeout=WAIT_LIMIT, context=self.tls)
        return http.client.HTTPConnection(address, timeout=WAIT_LIMIT)

    def open(self, method, path, body=None, headers=(), **query):
        headers = {"Connection": "close", **dict(headers)}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        if isinstance(body, dict | list | int):
            body = json.dumps(body).encode()
        query = {name.rstrip("_"): value for name, value in query.items()}
        connection = self.connection()
        connection.request(method, f"{path}?{urlencode(query, doseq=True)}", body, headers)
        return connection.getresponse()

    def __call__(self, method, path, body=None, headers=(), **query):
        if not DESCRIPTION:
            with self.open("GET", "/openapi.json") as opened:
                DESCRIPTION.update(json.load(opened))
            COMPONENTS.update(closed(DESCRIPTION["components"]))
        with self.open(method, path, body, headers, **query) as opened:
            response = Response(opened.status, opened.headers, opened.read())
        if operation := described(method, path):
            answer = resolve(operation["responses"]["200" if response.status == 200 else "default"])
            media = answer["content"][response.headers.get_content_type()]
            if response.headers.get_content_type() == "application/json":
                schema = {**closed(media["schema"]), "components": COMPONENTS}
                jsonschema.validate(response.json(), schema)
        return response

    def get(self, path, **query):
        return self("GET", path, **query)


def next_event(stream):
    """The id and the data of the next server-sent event."""
    fields = {}
    while (line := stream.readline().decode()) != "\n" or "data" not in fields:
        assert line, "the stream has ended"
        name, _, value = line.partition(":")
        fields[name] = value.strip()
    return fields.get("id"), json.loads(fields["data"])
