"""Hybrid search over a column of any file that `foreshore import` reads, served offline.

It finds rows by what they mean, and by their words, which catches the names and codes that a model
does not know.

python search.py index questions.csv --column text --node core --edge replica
python search.py ask --edge replica "my card has not come"      # the core may be stopped
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import foreshore

MODEL, DIMENSIONS, LONGEST_TEXT = "Xenova/all-MiniLM-L6-v2", 384, 256
# Rows are imported into the one, and copied with their vectors into the other.
ROWS, NS = "text-rows", "texts"
BATCH = 32
TIMEOUT = "10m"


class Embedder:
    def __init__(self) -> None:
        self._tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self._tokenizer.enable_truncation(LONGEST_TEXT)
        self._tokenizer.enable_padding()
        self._model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))

    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """The sum over each text's tokens. Its length does not matter to the cosine."""
        encoded = self._tokenizer.encode_batch(texts)
        ids = np.array([it.ids for it in encoded])
        mask = np.array([it.attention_mask for it in encoded])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        tokens = self._model.run(None, inputs)[0]
        return np.asarray((tokens * mask[:, :, None]).sum(axis=1), np.float32)


def index(file: Path, column: str, node: Path, edge: Path) -> None:
    with foreshore.connect(node, timeout=TIMEOUT) as core:
        for name in (ROWS, NS):
            with suppress(foreshore.ConditionFailedError):
                core.create_namespace(name)
        with suppress(foreshore.ConditionFailedError):
            core.create_index(NS, "meaning", dim=DIMENSIONS, metric="cosine")
        with suppress(foreshore.ConditionFailedError):
            path = "'" + column.replace("'", "''") + "'"
            core.create_index(NS, "words", text=path, language="english")
        # The text is its row's id, so a second run, or a repeated text, adds nothing.
        command = shutil.which("foreshore") or sys.exit("the foreshore command is not on the PATH")
        flags = [f"--id={column}", "--allow-repeats"]
        arguments = [f"--node={node}", "import", *flags, "--", ROWS, str(file)]
        outcome = subprocess.run([command, *arguments])
        if outcome.returncode and not any(core.scan(ROWS, limit=1)):
            sys.exit(outcome.returncode)
        embed_all(core, (row for row in core.scan(ROWS) if is_new_or_changed(core, row)))
        is_new = not (edge / "profile.json").exists()
        ticket = core.invite(edge.name, "edge", read=NS) if is_new else None
        with foreshore.open(edge, ticket=ticket).with_timeout(TIMEOUT) as replica:
            replica.sync()
            replica.wait_for_indexes(NS)
    print(f"{edge} can now answer by itself")
    sys.exit(outcome.returncode)


def is_new_or_changed(core: foreshore.Db, row: foreshore.Item) -> bool:
    embedded = core.get(NS, row.id)
    return embedded is None or embedded.value != row.value


def embed_all(core: foreshore.Db, items: Iterable[foreshore.Item]) -> None:
    embed, rest = Embedder(), iter(items)
    while batch := list(itertools.islice(rest, BATCH)):
        vectors = embed([item.id for item in batch])
        core.write(
            foreshore.Put(NS, item.id, item.value, vector=vector)
            for item, vector in zip(batch, vectors, strict=True)
        )


def ask(edge: Path, questions: Iterable[str], k: int, where: str | None) -> None:
    embed = Embedder()
    with foreshore.open(edge) as replica:
        for question in filter(str.strip, questions):
            for hit in replica.search(NS, embed([question])[0], text=question, k=k, where=where):
                print(f"{hit.score:.4f}", json.dumps(hit.json(), ensure_ascii=False), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    indexing = commands.add_parser("index", help="load and embed a file, and copy it to an edge")
    indexing.add_argument("file", type=Path)
    indexing.add_argument("--column", default="text", help="the one to search [default: text]")
    indexing.add_argument("--node", type=Path, required=True, help="a running core's folder")
    asking = commands.add_parser("ask", help="print the best rows, with their scores")
    asking.add_argument("questions", nargs="*", help="[default: one for each line of stdin]")
    asking.add_argument("--k", type=int, default=5, help="how many rows [default: 5]")
    asking.add_argument("--where", help="a filter on the rows' other columns")
    for command in (indexing, asking):
        command.add_argument("--edge", type=Path, required=True, help="the edge's folder")
    given = parser.parse_args()
    try:
        if given.command == "index":
            index(given.file, given.column, given.node, given.edge)
        else:
            ask(given.edge, given.questions or sys.stdin, given.k, given.where)
    except foreshore.Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
