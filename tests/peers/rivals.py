"""Measures other vector searches: `rivals.py FOLDER COUNT l2|cosine`.

Each builds with 16 links and 200 candidates on all processors, and is searched on one thread with
all queries in one call where it allows that. Prints a line of JSON for each: its name, the seconds
that it took to build, and its recall and queries a second at rising effort.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import faiss
import hnswlib
import numpy as np
import psycopg
import qdrant_edge as qdrant
import usearch.index
from numpy.typing import NDArray
from pgvector.psycopg import register_vector
from truth import K, nearest

LINKS, CANDIDATES = 16, 200
EFFORTS = (10, 14, 20, 28, 40, 56, 80, 112, 160, 224, 320, 448)
THREADS = len(os.sched_getaffinity(0))

Neighbours = Iterable[Iterable[int]]


@dataclass
class Task:
    base: NDArray[np.float32]
    queries: NDArray[np.float32]
    truth: NDArray[np.int64]
    # Over unit vectors, so the inner product serves.
    is_cosine: bool
    scratch: Path

    @property
    def dim(self) -> int:
        return int(self.base.shape[1])

    def report(self, name: str, build: float, search: Callable[[int], Neighbours]) -> None:
        curve = []
        search(EFFORTS[0])
        for effort in EFFORTS:
            seconds = [timed(partial(search, effort)) for _ in range(2)]
            started, found = time.perf_counter(), search(effort)
            seconds.append(time.perf_counter() - started)
            right = sum(len(set(a) & set(b)) for a, b in zip(found, self.truth, strict=True))
            curve.append((right / self.truth.size, len(self.queries) / min(seconds)))
            if curve[-1][0] >= 0.99:
                break
        print(json.dumps({"name": name, "build": build, "curve": curve}), flush=True)


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def with_faiss(task: Task, quantised: bool) -> None:
    metric = faiss.METRIC_INNER_PRODUCT if task.is_cosine else faiss.METRIC_L2
    index = faiss.index_factory(task.dim, f"HNSW{LINKS},{'SQ8' if quantised else 'Flat'}", metric)
    index.hnsw.efConstruction = CANDIDATES
    faiss.omp_set_num_threads(THREADS)
    build = timed(lambda: index.train(task.base)) + timed(lambda: index.add(task.base))
    faiss.omp_set_num_threads(1)
    reranking = faiss.IndexRefineFlat(index, faiss.swig_ptr(task.base))
    reranking.k_factor = 1.4

    def search(searched: faiss.Index, effort: int) -> Neighbours:
        index.hnsw.efSearch = effort
        found: Neighbours = searched.search(task.queries, K)[1]
        return found

    task.report("faiss 8-bit" if quantised else "faiss", build, partial(search, index))
    if quantised:
        task.report("faiss 8-bit re-ranked", build, partial(search, reranking))


def with_hnswlib(task: Task) -> None:
    index = hnswlib.Index("ip" if task.is_cosine else "l2", task.dim)
    index.init_index(len(task.base), M=LINKS, ef_construction=CANDIDATES)

    def search(effort: int) -> Neighbours:
        index.set_ef(effort)
        found: Neighbours = index.knn_query(task.queries, K, num_threads=1)[0]
        return found

    task.report("hnswlib", timed(lambda: index.add_items(task.base, num_threads=THREADS)), search)


def with_usearch(task: Task) -> None:
    metric = "ip" if task.is_cosine else "l2sq"
    index = usearch.index.Index(
        ndim=task.dim, metric=metric, dtype="f32", connectivity=LINKS, expansion_add=CANDIDATES
    )

    def search(effort: int) -> Neighbours:
        index.expansion_search = effort
        found: Neighbours = index.search(task.queries, K, threads=1).keys
        return found

    keys = np.arange(len(task.base))
    task.report("usearch", timed(lambda: index.add(keys, task.base, threads=THREADS)), search)


def load_qdrant(task: Task) -> qdrant.EdgeShard:
    distance = qdrant.Distance.Dot if task.is_cosine else qdrant.Distance.Euclid
    config = qdrant.EdgeConfig(
        vectors=qdrant.EdgeVectorParams(task.dim, distance),
        hnsw_config=qdrant.HnswIndexConfig(LINKS, CANDIDATES, 10, max_indexing_threads=THREADS),
        quantization_config=qdrant.ScalarQuantizationConfig(qdrant.ScalarType.Int8),
        optimizers=qdrant.EdgeOptimizersConfig(default_segment_number=1, indexing_threshold=1),
        max_search_threads=1,
    )
    shard = qdrant.EdgeShard.create(str(task.scratch / "qdrant"), config)
    for some in np.array_split(np.arange(len(task.base)), 50):
        points = [qdrant.Point(int(id), task.base[id].tolist()) for id in some]
        shard.update(qdrant.UpdateOperation.upsert_points(points))
    return shard


def rescoring(effort: int) -> qdrant.SearchParams:
    quantization = qdrant.QuantizationSearchParams(rescore=True, oversampling=1.4)
    return qdrant.SearchParams(hnsw_ef=effort, quantization=quantization)


def with_qdrant(task: Task) -> None:
    shard = load_qdrant(task)
    queries = [qdrant.Query.Nearest(query.tolist()) for query in task.queries]

    def search(effort: int) -> Neighbours:
        params = rescoring(effort)
        asked = [qdrant.QueryRequest(K, query=query, params=params) for query in queries]
        found = shard.query_batch(qdrant.QueryBatchRequest(asked))
        return [[point.id for point in points] for points in found]

    task.report("Qdrant Edge", timed(shard.optimize), search)
    shard.close()


def with_pgvector(task: Task) -> None:
    """One query at a time over a Unix socket, as a prepared statement in binary."""
    if not shutil.which("pg_ctl"):
        print("pgvector is left out, since there is no pg_ctl on the PATH", file=sys.stderr)
        return
    home = task.scratch / "postgres"
    home.mkdir()
    # PostgreSQL does not run as root.
    user = "nobody" if os.geteuid() == 0 else None
    if user:
        task.scratch.chmod(0o755)
        shutil.chown(home, user)

    def control(*words: str) -> None:
        command = ["pg_ctl", "--silent", "-D", str(home / "data"), *words]
        subprocess.run(command, check=True, user=user, cwd=home, stdout=sys.stderr)

    settings = "-c listen_addresses= -c shared_buffers=2GB -c maintenance_work_mem=2GB -c fsync=off"
    control("init", "-o", "--auth=trust --username=bench")
    control("start", "-l", str(home / "log"), "-o", f"-k {home} {settings}")
    try:
        with psycopg.connect(
            host=str(home), user="bench", dbname="postgres", autocommit=True
        ) as db:
            search_postgres(task, db)
    finally:
        control("stop", "--mode=immediate")


def search_postgres(task: Task, db: psycopg.Connection) -> None:
    ops, operator = ("vector_ip_ops", "<#>") if task.is_cosine else ("vector_l2_ops", "<->")
    db.execute("CREATE EXTENSION vector")
    register_vector(db)
    db.execute(f"CREATE TABLE items (id int, v vector({task.dim}) STORAGE PLAIN)")
    with db.cursor().copy("COPY items FROM STDIN (FORMAT BINARY)") as copy:
        copy.set_types(["int4", "vector"])
        for row in enumerate(task.base):
            copy.write_row(row)
    options = f"m = {LINKS}, ef_construction = {CANDIDATES}"
    build = timed(
        lambda: db.execute(f"CREATE INDEX ON items USING hnsw (v {ops}) WITH ({options})")
    )
    select = f"SELECT id FROM items ORDER BY v {operator} %b LIMIT {K}"

    def search(effort: int) -> Neighbours:
        db.execute(f"SET hnsw.ef_search = {effort}")
        run = partial(db.execute, select, prepare=True, binary=True)
        return [[row[0] for row in run([query])] for query in task.queries]

    task.report("pgvector", build, search)


def main(folder: Path, count: int, metric: str) -> None:
    base, queries = np.load(folder / "base.npy")[:count], np.load(folder / "queries.npy")
    with tempfile.TemporaryDirectory() as scratch:
        task = Task(base, queries, nearest(base, queries), metric == "cosine", Path(scratch))
        with_faiss(task, quantised=False)
        with_faiss(task, quantised=True)
        with_hnswlib(task)
        with_usearch(task)
        with_qdrant(task)
        with_pgvector(task)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
