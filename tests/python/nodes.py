"""Real nodes on loopback, and the command that talks to them. `./x test` builds both."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import foreshore

ROOT = Path(__file__).parents[2]
# Generous, since only a failure reaches it.
WAIT_LIMIT = 60


def eventually(what, check):
    deadline = time.monotonic() + WAIT_LIMIT
    while not (found := check()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)
    return found


def program(name):
    """Its path. Only in CI does a test fail for want of it."""
    if not (path := shutil.which(name)):
        assert not os.environ.get("CI"), f"there is no {name}"
        pytest.skip(f"there is no {name} on the PATH")
    return path


def plugin(name):
    return str(Path(os.environ["FORESHORE_PLUGINS"], f"{name}.wasm"))


def command(*words, **options):
    words = ["foreshore", *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True, timeout=WAIT_LIMIT, **options)


class Child:
    """A process that is spoken to in lines."""

    def __init__(self, *words, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(list(map(str, words)), bufsize=0, **pipes, **options)

    def line(self):
        assert select.select([self.process.stdout], [], [], WAIT_LIMIT)[0], "it says nothing"
        return self.process.stdout.readline().decode().rstrip("\n")

    def ask(self, text):
        self.process.stdin.write(f"{text}\n".encode())
        return self.line()

    def end(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        self.process.stdin.close()
        self.process.stdout.close()
        return self.process.wait(WAIT_LIMIT)


class Node:
    def __init__(self, kind, folder, *flags):
        self.kind, self.folder, self.flags = kind, folder, flags
        self.address, self.log = "127.0.0.1:0", folder.with_suffix(".log")
        self.start()

    def start(self):
        """On the QUIC port that it had before."""
        words = ["--data", self.folder, "--listen", self.address, "--http", "127.0.0.1:0"]
        with self.log.open("a") as log:
            self.child = Child("foreshore", self.kind, *words, *self.flags, stderr=log)
        ready = self.child.line()
        assert ready.startswith("ready "), self.log.read_text()
        self.address, self.url = ready.split()[1], self.child.line().split()[1]

    def stop(self):
        assert self.child.end(signal.SIGTERM) == 0, self.log.read_text()

    def run(self, *words):
        return command("--node", self.folder, *words)

    def ok(self, *words):
        done = self.run(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def json(self, *words):
        return [json.loads(line) for line in self.ok("--json", *words).splitlines()]


class Site:
    """A core with `stock` (serial), `notes` (timestamp) and `blobs` (bytes), and all that joins."""

    def __init__(self, folder):
        self.folder, self.nodes, self.children = folder, [], []
        self.core = self.node("core", "core")
        self.admin = foreshore.connect(self.core.folder, timeout=WAIT_LIMIT)
        self.admin.create_namespace("stock")
        self.admin.create_namespace("notes", mode="timestamp")
        self.admin.create_namespace("blobs", format="bytes")

    def node(self, kind, name, *flags):
        self.nodes.append(Node(kind, self.folder / name, *flags))
        return self.nodes[-1]

    def ticket(self, name, role="edge"):
        return self.admin.invite(name, role, read="*", write="*", call="*")

    def edge(self, name, *flags):
        edge = self.node("edge", name, "--join", self.ticket(name), *flags)
        edge.ok("sync")
        return edge

    def embedded(self, name="embedded"):
        db = foreshore.open(self.folder / name, ticket=self.ticket(name)).with_timeout(WAIT_LIMIT)
        db.sync()
        return db

    def token(self, name, *flags):
        return self.core.ok("token", name, *flags)

    def deploy_counter(self):
        self.core.ok("plugin", "deploy", "counter", plugin("counter"), "--read=*", "--write=*")

    def python(self, source, *arguments):
        self.children.append(Child(sys.executable, "-u", "-c", source, *arguments))
        return self.children[-1]

    def close(self):
        self.admin.close()
        for child in self.children + [node.child for node in self.nodes]:
            child.end()
