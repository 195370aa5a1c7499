"""The examples, and the snippets in the manual, run as they are written."""

import json
import os
import re
import subprocess
import sys

import pytest
from nodes import ROOT

SLOW = 500


def run(*words, **options):
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, timeout=SLOW, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def snippets(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    )


def test_the_listings_pipeline_ends_with_the_truth_however_often_it_runs(site):
    for _ in range(2):
        said = run(sys.executable, ROOT / "examples/listings/pipeline.py", site.core.folder)
        assert "superseded" in said and "listings have their latest price" in said


def test_semantic_search_answers_from_its_edge_with_the_core_stopped(site, tmp_path):
    rows = [
        "question;topic",
        "My card has still not arrived;card",
        '"What does it cost; sending money abroad?";fees',
        "I have forgotten my passcode;login",
        "Branch ZQ7741 has a garden;codes",
    ]
    (tmp_path / "faq.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    search = [sys.executable, ROOT / "examples/semantic-search/search.py"]
    edge = ["--edge", tmp_path / "replica"]
    run(
        *search,
        "index",
        tmp_path / "faq.csv",
        "--column=question",
        "--node",
        site.core.folder,
        *edge,
    )
    site.core.stop()
    questions = "cannot sign in\nprice of an international transfer\nzq7741\n"
    found = run(*search, "ask", "--k=1", *edge, input=questions).splitlines()
    scores, hits = zip(*(line.split(" ", 1) for line in found), strict=True)
    assert [json.loads(row)["topic"] for row in hits] == ["login", "fees", "codes"]
    # Only a row that is in both rankings scores more than 1/61.
    assert [float(score) > 0.02 for score in scores] == [False, False, True]


def test_the_readme_works_as_it_is_written(tmp_path):
    _, shell = snippets("README.md", "sh")
    [python] = snippets("README.md", "python")
    (tmp_path / "snippet.py").write_text(python)
    # The one change: a free port, since the usual one may be taken.
    shell = shell.replace("core --data core", "core --data core --listen 127.0.0.1:0")
    script = f"trap 'kill $(jobs -p); wait' EXIT\n{shell}\n{sys.executable} snippet.py"
    said = run("bash", "-eu", "-c", script, cwd=tmp_path)
    assert said.splitlines()[-2:] == ['{"pence": 240}', "{'pence': 240}"]


def test_the_python_page_works_as_it_is_written(site, tmp_path):
    site.deploy_counter()
    prelude = f"ticket = {site.ticket('app')!r}\n"
    run(
        sys.executable,
        "-c",
        prelude + "\n".join(snippets("docs/guides/python.md", "python")),
        cwd=tmp_path,
    )


@pytest.mark.parametrize(
    "page",
    [
        "guides/events.md",
        "guides/aggregates.md",
        "reference/filters.md",
        "reference/row-filters.md",
        "guides/delayed.md",
        "guides/patches.md",
        "guides/validation.md",
    ],
)
def test_a_page_of_commands_works_as_it_is_written(site, tmp_path, page):
    site.deploy_counter()
    (tmp_path / "products.csv").write_text("sku,price,stock\ntea,15,3\n")
    (tmp_path / "deletes.jsonl").write_text('{"op": "delete", "ns": "stock", "id": "a"}\n')
    for name in ("products", "sessions"):
        site.admin.create_namespace(name)
    variables = {**os.environ, "FORESHORE_NODE": str(site.core.folder)}
    assert run(
        "bash", "-eu", "-c", "".join(snippets(f"docs/{page}", "sh")), env=variables, cwd=tmp_path
    )


def test_the_http_page_works_as_it_is_written(site):
    site.deploy_counter()
    site.admin.create_index("stock", "near", dim=2, metric="l2")
    script = "\n".join(snippets("docs/reference/http.md", "sh")[1:]).replace(
        "http://127.0.0.1:7480", site.core.url
    )
    said = run(
        "bash", "-eu", "-c", script, env={**os.environ, "FORESHORE_NODE": str(site.core.folder)}
    )
    assert '"count": 12' in said and '"error"' not in said
