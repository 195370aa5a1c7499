"""The command's manners."""

import os
import pty
import subprocess

import pytest
from nodes import WAIT_LIMIT, command

from foreshore import Put


def test_a_mistyped_name_gets_a_suggestion_from_within_the_grant(site):
    site.deploy_counter()
    for words, meant in {
        "get stok tea": "stock",
        "scan Stock/a": "stock",
        "call countre add": "counter",
        "call counter ad": "add",
        "member revoke cor": "core",
    }.items():
        assert f'did you mean "{meant}"?' in site.core.run(*words.split()).stderr, words
    assert (
        "status" in command("stauts").stderr
        and "--limit" in command("scan", "a", "--limt=1").stderr
    )

    profile = site.folder / "narrow"
    command("login", site.admin.invite("narrow", "client", read="notes"), "--node", profile)
    refused = command("--node", profile, "get", "stok", "tea")
    assert refused.returncode == 6 and "stock" not in refused.stderr


@pytest.mark.parametrize(
    "words", ["scan stock", "export stock", "watch stock --with-state", "--help"]
)
def test_a_closed_pipe_ends_it_quietly(site, words):
    site.admin.write(Put("stock", str(n), "x" * 100) for n in range(3_000))
    reader, writer = os.pipe()
    os.close(reader)
    words = ["foreshore", "--node", site.core.folder, *words.split()]
    done = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE, timeout=WAIT_LIMIT)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_it_is_declined(no_color):
    ours, theirs = pty.openpty()
    variables = {"PATH": os.environ["PATH"], "TERM": "xterm", "NO_COLOR": no_color}
    subprocess.run(["foreshore", "get", "--help"], stdout=theirs, env=variables, check=True)
    shown = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert (b"\x1b[" in shown) == (not no_color)


def test_bash_completes_a_command():
    script = """source <(foreshore completions bash)
        COMP_WORDS=(foreshore ou) COMP_CWORD=1; _foreshore foreshore ou foreshore; echo "$COMPREPLY" """
    assert subprocess.check_output(["bash", "-c", script], text=True) == "outbox\n"


def test_an_unknown_setting_is_an_error(tmp_path):
    (tmp_path / "core.toml").write_text('data = "core"\nlisen = "127.0.0.1:0"\n')
    done = command("core", "--config", tmp_path / "core.toml")
    assert done.returncode == 2 and 'line 2: unknown setting "lisen"; did you mean' in done.stderr
