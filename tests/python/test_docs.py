"""Every relative link in the Markdown files leads to a file, and to a heading if it names one."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROOT = Path(__file__).resolve().parents[2]
GENERATED = {"target", "node_modules"}

FENCED_CODE = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
INLINE_CODE = re.compile(r"(`+).+?\1")
HEADING = re.compile(r"^#+ +(.+)$", re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|^\[[^]]+\]: +(\S+)", re.MULTILINE)


def pages(root: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(root):
        folders[:] = [it for it in folders if not it.startswith(".") and it not in GENERATED]
        yield from (Path(folder, it) for it in files if it.endswith(".md"))


def prose(page: Path) -> str:
    return FENCED_CODE.sub("", page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives the headings. It numbers those that repeat."""
    titles = (LINK.sub("", it).strip().lower() for it in HEADING.findall(prose(page)))
    counts = Counter(re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in titles)
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def resolves(page: Path, link: str) -> bool:
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    if url.fragment and target.suffix == ".md" and target.exists():
        return unquote(url.fragment) in anchors(target)
    return target.exists()


def broken_links(page: Path) -> list[str]:
    links = (inline or named for inline, named in LINK.findall(INLINE_CODE.sub("", prose(page))))
    return [link for link in links if not resolves(page, link)]


def test_every_relative_link_and_anchor_resolves() -> None:
    found = sorted(pages(ROOT))
    assert ROOT / "docs/reference/cli.md" in found
    broken = [f"{page.relative_to(ROOT)}: {link}" for page in found for link in broken_links(page)]
    assert not broken, "\n".join(broken)


def test_a_missing_file_or_heading_is_reported(tmp_path: Path) -> None:
    (tmp_path / "other.md").write_text(
        "# The `sync` command\n## Twice\n## Twice\n```\n# Code\n```\n"
    )
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n"
        "[a](#top) [b](other.md#the-sync-command) [c](other.md#twice-1) [d](https://example.com)\n"
        "`[e](code.md)` [`f`](#bottom) [g](other.md#code) ![h](gone.png)\n"
        "[i]: gone.md#top\n"
    )
    assert broken_links(page) == ["#bottom", "other.md#code", "gone.png", "gone.md#top"]
