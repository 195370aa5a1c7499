"""Measures the Python package against what a Python program might embed instead.

`from_python.py get EDGE ROUNDS SECONDS` copies the edge's namespace `items` into SQLite, and reads
both at random. `from_python.py search EDGE FOLDER COUNT ROUNDS` searches its namespace `vectors`,
which holds the corpus in FOLDER. Each prints a line of JSON for each side in each round.
"""

import json
import random
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import libsql
import numpy as np
import qdrant_edge as qdrant
from rivals import Neighbours, Task, load_qdrant, rescoring, timed
from truth import K, nearest

import foreshore

SELECT = "SELECT value FROM items WHERE id = ?"
PRAGMAS = ("journal_mode = WAL", "mmap_size = 2147483648", "cache_size = -524288")
BATCH = 10_000


def open_sql(module: Any, path: Path) -> Any:
    db = module.connect(str(path))
    for pragma in PRAGMAS:
        db.execute(f"PRAGMA {pragma}").fetchall()
    return db


def compare_gets(edge: foreshore.Db, scratch: Path, rounds: int, seconds: float) -> None:
    values = {item.id: item.value for item in edge.scan("items")}
    with closing(open_sql(sqlite3, scratch / "items.db")) as db, db:
        db.execute("CREATE TABLE items (id TEXT PRIMARY KEY, value BLOB) WITHOUT ROWID")
        db.executemany("INSERT INTO items VALUES (?, ?)", values.items())
    ids = random.Random(1).sample(list(values), len(values))
    # New strings, so that they lie in memory in the order in which they are asked for.
    ids = [id.encode().decode() for id in ids]

    def from_edge(some: list[str]) -> list[bytes]:
        return [item.value for id in some if (item := edge.get("items", id))]

    def from_sql(module: Any) -> Callable[[list[str]], list[bytes]]:
        cursor = open_sql(module, scratch / "items.db").cursor()
        return lambda some: [cursor.execute(SELECT, (id,)).fetchone()[0] for id in some]

    sides = {"Foreshore": from_edge, "sqlite3": from_sql(sqlite3), "libsql": from_sql(libsql)}
    for name, read in sides.items():
        assert read(ids) == [values[id] for id in ids], f"{name} reads wrong values"
    for name, read in list(sides.items()) * rounds:
        count, started = 0, time.perf_counter()
        while (spent := time.perf_counter() - started) < seconds:
            first = count % len(ids)
            count += len(read(ids[first : first + BATCH]))
        print(json.dumps({"name": name, "speed": count / spent}), flush=True)


def compare_searches(edge: foreshore.Db, task: Task, rounds: int) -> None:
    edge.with_timeout("1h").wait_for_indexes("vectors")
    shard = load_qdrant(task)
    build = timed(shard.optimize)
    lists = task.queries.tolist()

    def on_edge(effort: int) -> Neighbours:
        options: Any = {"k": K, "effort": effort, "keys_only": True}
        return [
            [int(it.id) for it in edge.search("vectors", query, **options)]
            for query in task.queries
        ]

    def on_qdrant(effort: int) -> Neighbours:
        params = rescoring(effort)
        asked = (
            qdrant.QueryRequest(K, query=qdrant.Query.Nearest(it), params=params) for it in lists
        )
        return [[point.id for point in shard.query(request)] for request in asked]

    for _ in range(rounds):
        task.report("Foreshore", 0, on_edge)
        task.report("qdrant-edge-py", build, on_qdrant)
    shard.close()


def main(what: str, edge_folder: str, *rest: str) -> None:
    with foreshore.open(edge_folder) as edge, tempfile.TemporaryDirectory() as scratch:
        if what == "get":
            return compare_gets(edge, Path(scratch), int(rest[0]), float(rest[1]))
        base, queries = (np.load(Path(rest[0], name)) for name in ("base.npy", "queries.npy"))
        base = base[: int(rest[1])]
        task = Task(base, queries, nearest(base, queries), False, Path(scratch))
        return compare_searches(edge, task, int(rest[2]))


if __name__ == "__main__":
    main(*sys.argv[1:])
