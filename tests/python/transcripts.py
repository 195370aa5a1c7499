"""Running the commands of a page in one shell, in order, and comparing what they print."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

from nodes import WAIT_LIMIT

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
        raise AssertionError(f"the page is stuck after:\n{output.read_text()}") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
    return output.read_text()


def check_steps(steps: list[tuple[str, str]], folder: Path, changes: dict[str, str]) -> None:
    """`folder` stands for a checkout that has been built. `changes` are for ports that may be taken."""
    (folder / "target/release").mkdir(parents=True)
    (folder / "target/release/foreshore").symlink_to(shutil.which("foreshore"))
    (folder / "target/plugins").symlink_to(os.environ["FORESHORE_PLUGINS"])

    script = f"trap 'printf \"{FAILED}\"' ERR\n"
    script += "".join(f"{commands}printf '{END_OF_STEP}'\n" for commands, _ in steps)
    # A core takes a free port, and asks for it again at a restart.
    changes = {**changes, "core --data core": "core --data core --listen 127.0.0.1:0"}
    for old, new in changes.items():
        script = script.replace(old, new)
    outputs = run_in_bash(script, folder).split(END_OF_STEP)

    for (commands, shown), printed in zip(steps, outputs, strict=False):
        # A command must fail where the page shows an error, and nowhere else.
        expected = re.sub(r"^error: .*\n", rf"\g<0>{FAILED}", shown, flags=re.MULTILINE)
        assert re.fullmatch(pattern(expected), printed), f"{commands}printed:\n{printed}"
    assert outputs[len(steps) :] == [""]
