"""The tutorial's commands run in one shell, in order, and print what the page shows."""

import re
from pathlib import Path

from nodes import ROOT
from transcripts import STEP, check_steps

PAGE = (ROOT / "docs/tutorial.md").read_text()


def test_the_tutorial_prints_what_it_shows(tmp_path: Path) -> None:
    (build, _), *steps = STEP.findall(PAGE)
    assert 1 + len(steps) == PAGE.count("```sh")

    # `./x test` has made the same build in the debug profile, so that takes the first step's place.
    assert all(line.startswith("./x ") for line in build.splitlines())
    check_steps(steps, tmp_path, {})


def test_the_tutorial_shows_the_function_that_it_deploys() -> None:
    [shown] = re.findall(r"^```rust\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    assert shown in (ROOT / "examples/till/plugin/src/lib.rs").read_text()
