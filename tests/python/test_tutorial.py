"""The tutorial's commands run in one shell, in order, and print what the page shows."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

from nodes import ROOT, WAIT_LIMIT

PAGE = (ROOT / "docs/tutorial.md").read_text()
# A block of commands, and the block of output that may follow it.
STEP = re.compile(r"^```sh\n([^`]*)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
END_OF_STEP = "<end of step>\n"
FAILED = "<command failed>\n"


def pattern(shown: str) -> str:
    """`...` stands for one word. A table's columns may be of any width."""
    words = (r"\S+".join(map(re.escape, word.split("..."))) for word in re.split(" +", shown))
    return " +".join(words)


def run_in_bash(script: str, folder: Path) -> str:
    """Returns both output streams as a terminal would show them, and leaves no node running."""
    output = folder / "output"
    with output.open("w") as file:
        shell = subprocess.Popen(
            ["bash", "-uc", script],
            cwd=folder,
            env={**os.environ, "TMPDIR": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        shell.wait(3 * WAIT_LIMIT)
    except subprocess.TimeoutExpired:
        raise AssertionError(f"the tutorial is stuck after:\n{output.read_text()}") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
    return output.read_text()


def test_the_tutorial_prints_what_it_shows(tmp_path: Path) -> None:
    (build, _), *steps = STEP.findall(PAGE)
    assert 1 + len(steps) == PAGE.count("```sh")

    # `./x test` has made the same build in the debug profile, so that takes the first step's place.
    assert all(line.startswith("./x ") for line in build.splitlines())
    (tmp_path / "target/release").mkdir(parents=True)
    (tmp_path / "target/release/foreshore").symlink_to(shutil.which("foreshore"))
    (tmp_path / "target/plugins").symlink_to(os.environ["FORESHORE_PLUGINS"])

    script = f"trap 'printf \"{FAILED}\"' ERR\n"
    script += "".join(f"{commands}printf '{END_OF_STEP}'\n" for commands, _ in steps)
    # The one change: a free port, since the usual one may be taken. A restart asks for it again.
    script = script.replace("core --data core", "core --data core --listen 127.0.0.1:0")
    outputs = run_in_bash(script, tmp_path).split(END_OF_STEP)

    for (commands, shown), printed in zip(steps, outputs, strict=False):
        # A command must fail where the page shows an error, and nowhere else.
        expected = re.sub(r"^error: .*\n", rf"\g<0>{FAILED}", shown, flags=re.MULTILINE)
        assert re.fullmatch(pattern(expected), printed), f"{commands}printed:\n{printed}"
    assert outputs[len(steps) :] == [""]


def test_the_tutorial_shows_the_function_that_it_deploys() -> None:
    [shown] = re.findall(r"^```rust\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    assert shown in (ROOT / "examples/till/plugin/src/lib.rs").read_text()
