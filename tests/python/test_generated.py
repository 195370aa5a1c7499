"""Generated files are committed, so they must match their sources."""

import runpy

from nodes import ROOT


def test_the_blocking_api_is_what_the_asyncio_one_generates():
    generator = runpy.run_path(str(ROOT / "sdk/python/generate_blocking.py"))
    committed = generator["TARGET"].read_text("utf-8")
    assert committed == generator["generate"](), "run sdk/python/generate_blocking.py"
