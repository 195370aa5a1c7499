"""Each command on the page for SQL users does what SQLite does with the statement above it."""

import json
import os
import re
import sqlite3
from contextlib import closing
from typing import Any

import pytest
from nodes import Site
from test_examples import run, snippets

PAGE = "docs/guides/sql.md"
# The lines of a statement, as comments, and then those of its command.
PAIR = re.compile(r"^((?:# .*\n)*)((?:[^#\n].*\n)+)", re.MULTILINE)
WITH_JSON = 'foreshore() { command foreshore --json "$@"; }\n'


def as_rows(said: str, statement: str, columns: list[str]) -> list[tuple[Any, ...]]:
    rows: list[tuple[Any, ...]] = []
    for line in map(json.loads, said.splitlines()):
        value = line["value"]
        if "id" in line:
            rows.append(tuple({"id": line["id"], **value}.get(name) for name in columns))
        elif "DISTINCT" in statement:
            rows.extend((it,) for it in value)
        else:
            rows.append((*line.get("group", []), *(value if isinstance(value, list) else [value])))
    return rows


def test_the_sql_page_agrees_with_sqlite(site: Site, capsys: pytest.CaptureFixture[str]) -> None:
    variables = {**os.environ, "FORESHORE_NODE": str(site.core.folder)}
    compared = 0
    with closing(sqlite3.connect(":memory:")) as sqlite:
        for comment, command in PAIR.findall("\n".join(snippets(PAGE, "sh"))):
            statement = re.sub(r"(?m)^# ", "", comment)
            said = run("bash", "-eu", "-c", WITH_JSON + command, env=variables)
            if not statement.startswith("SELECT"):
                sqlite.executescript(statement)
                assert statement or said, command
                continue
            cursor = sqlite.execute(statement)
            ours = as_rows(said, statement, [column[0] for column in cursor.description])
            theirs = cursor.fetchall()
            assert theirs and ours == (theirs if "ORDER BY" in statement else sorted(theirs))
            compared += 1
    assert compared >= 12

    exec("\n".join(snippets(PAGE, "python")), {"db": site.admin})  # noqa: S102
    assert capsys.readouterr().out.splitlines() == ["1001 Green tea", "1003 Green tea", "['tea']"]
    assert [item.id for item in site.admin.scan("products", where="reorder = true")] == ["coffee"]
