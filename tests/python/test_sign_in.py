"""Users who sign in at a real OpenID Connect provider, and the guide that shows how."""

import asyncio
import os
import re
import shutil
import socket
import subprocess
import time

import pytest
from nodes import ROOT, WAIT_LIMIT, Child, command, eventually
from transcripts import STEP, check_steps

import foreshore

PAGE = (ROOT / "docs/guides/sign-in.md").read_text()
# A machine under load must still use a token before it expires.
SHORT_LIFE = 6


@pytest.fixture
def example(tmp_path):
    """The example provider, with the packages that `./x` has installed from its lock file."""
    if not (modules := os.environ.get("FORESHORE_PROVIDER_MODULES")):
        assert not os.environ.get("CI"), "oidc-provider is not installed"
        pytest.skip("oidc-provider is not installed; use ./x")
    folder, leave = tmp_path / "examples/identity-provider", shutil.ignore_patterns("node_modules")
    shutil.copytree(ROOT / "examples/identity-provider", folder, ignore=leave)
    (folder / "node_modules").symlink_to(modules)
    return folder


def free_url():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"http://127.0.0.1:{probe.getsockname()[1]}"


class Provider:
    """A provider that the site's core trusts, whose users each have the notes that they own."""

    def __init__(self, site, example, seconds=3600):
        self.example, self.issuer, self.issued = example, free_url(), []
        site.children.append(Child("node", example / "provider.js", self.issuer, seconds))
        assert site.children[-1].line() == "ready"
        own = ["notes", "owner = {sub}"]
        trust = ["--issuer", self.issuer, "--audience", "notes"]
        site.core.ok("auth", "add", "idp", *trust, "--read-where", *own, "--write-where", *own)
        self.url = site.admin.cluster_url()

    def token(self, user):
        words = ["node", self.example / "token.js", self.issuer, user]
        self.issued.append(subprocess.check_output(words, text=True, timeout=WAIT_LIMIT).strip())
        return self.issued[-1]

    def open(self, folder, token, **options):
        db = foreshore.open(folder, url=self.url, token=token, **options)
        return db.with_timeout(WAIT_LIMIT)


def files_with(folder, text):
    found = []
    for file in folder.rglob("*"):
        try:
            found += [file] if text.encode() in file.read_bytes() else []
        except (FileNotFoundError, IsADirectoryError):
            continue
    return found


def no_token():
    raise OSError("the provider is down")


def test_the_guide_prints_what_it_shows(tmp_path, example):
    (install, _), *steps = STEP.findall(PAGE)
    assert 1 + len(steps) == PAGE.count("```sh")
    # `./x test` has made the same build in the debug profile, and installed from the same lock file.
    npm = "npm ci --prefix examples/identity-provider --ignore-scripts"
    assert install.splitlines() == ["./x build", npm]
    check_steps(steps, tmp_path, {"http://127.0.0.1:9400": free_url()})


def test_the_guides_programs_run(site, example, monkeypatch):
    provider = Provider(site, example)
    monkeypatch.chdir(site.folder)
    [python] = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    exec(python, {"url": provider.url, "get_token": lambda: provider.token("alice")})  # noqa: S102
    assert site.admin.get("notes", "idea").json()["text"] == "bring cake"
    assert files_with(site.folder / "notes-data", "bring cake") == []

    [rust] = re.findall(r"^```rust\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    tested = (ROOT / "tests/tests/system/edges/users.rs").read_text()
    assert "".join(rust.split()) in "".join(tested.split())


def test_a_watch_outlasts_its_tokens_and_none_is_stored(site, example):
    provider = Provider(site, example, SHORT_LIFE)

    async def main():
        loop = asyncio.get_running_loop()

        async def token():
            assert asyncio.get_running_loop() is loop
            return await asyncio.to_thread(provider.token, "alice")

        async with foreshore.aio.sign_in(provider.url, token, timeout=WAIT_LIMIT) as db:
            # By then the first token has expired.
            until, watch = time.monotonic() + SHORT_LIFE, await db.watch("notes")
            await asyncio.to_thread(eventually, "it expires", lambda: time.monotonic() > until)
            site.admin.put("notes", "b", {"owner": "bob"})
            site.admin.put("notes", "a", {"owner": "alice"})
            async for event in watch:
                if event.changes:
                    return [change.id for change in event.changes]

    assert asyncio.run(main()) == ["a"]
    assert len(provider.issued) > 1
    for token in provider.issued:
        assert files_with(site.folder, token.rsplit(".")[-1]) == []


def test_an_edge_works_with_an_expired_token_and_syncs_with_the_next(site, example):
    provider, folder = Provider(site, example, SHORT_LIFE), site.folder / "alice"
    site.admin.put("notes", "old", {"owner": "alice"})
    with provider.open(folder, lambda: provider.token("alice")) as db:
        db.sync()
    tokens = [provider.token("alice")]

    def problem():
        return db.status()["problem"] or ""

    with provider.open(folder, lambda: tokens[-1]) as db:
        eventually("it expires", lambda: "expired" in problem() and not db.status()["connected"])
    with pytest.raises(foreshore.ExpiredError):
        foreshore.sign_in(provider.url, tokens[-1])

    with provider.open(folder, lambda: tokens[-1] or provider.token("alice")) as db:
        assert db.get("notes", "old").json() == {"owner": "alice"}
        db.put("notes", "new", {"owner": "alice"})
        with pytest.raises(foreshore.ConditionFailedError, match="pending"):
            db.sign_out()
        assert "expired" in problem() and site.admin.get("notes", "new") is None
        tokens.append(None)
        db.sync()
        assert db.rejected() == [] and site.admin.get("notes", "new")
    for token in provider.issued:
        assert files_with(site.folder, token.rsplit(".")[-1]) == []


def test_a_folder_opens_only_for_its_user_in_any_process(site, example):
    provider, folder = Provider(site, example), site.folder / "device"
    alice, bob = provider.token("alice"), provider.token("bob")
    with provider.open(folder, alice) as owner:
        owner.sync()
        owner.put("notes", "diary", {"owner": "alice", "text": "private"})
        with pytest.raises(foreshore.DeniedError, match="another user"):
            provider.open(folder, bob)
        with provider.open(folder, alice) as attached:
            assert not attached.is_embedded and attached.get("notes", "diary")
            with pytest.raises(foreshore.InvalidError, match="another process"):
                attached.sign_out()
        owner.sync()
    with pytest.raises(foreshore.DeniedError, match="OSError: the provider is down"):
        provider.open(folder, no_token)
    with provider.open(folder, no_token, user=(provider.issuer, "alice")) as db:
        assert db.get("notes", "diary")
        eventually("it says why", lambda: "provider is down" in (db.status()["problem"] or ""))

    foreshore.wipe(folder)
    assert files_with(folder, "private") == []
    with provider.open(folder, bob) as db:
        db.sync()
        assert list(db.scan("notes")) == []


def test_a_flag_signs_the_command_in_and_a_variable_only_if_no_node_is_chosen(site, example):
    provider, file = Provider(site, example), site.folder / "alice.jwt"
    for owner in ["alice", "bob"]:
        site.admin.put("notes", owner, {"owner": owner})
    file.write_text(provider.token("alice") + "\r\n")
    as_bob = {"FORESHORE_URL": provider.url, "FORESHORE_TOKEN": provider.token("bob")}
    as_admin = {**as_bob, "FORESHORE_NODE": str(site.core.folder)}

    def owners(variables, *flags):
        done = command("scan", "notes", "--keys-only", *flags, env={**os.environ, **variables})
        assert done.returncode == 0, done.stderr
        return done.stdout.split()[2:]

    assert owners(as_bob) == ["bob"]
    assert owners(as_admin) == ["alice", "bob"]
    assert owners(as_admin, "--token-file", file) == ["alice"]
    assert owners(as_admin, "--url", provider.url) == ["bob"]

    failed = command("status", "--url", provider.url, "--token-command", "echo SECRET; exit 3")
    assert failed.returncode == 6 and "--token-command ended" in failed.stderr
    assert "SECRET" not in failed.stderr
