"""Makes the vectors that the search benchmarks run on: `corpora.py NAME CACHE`.

Prints the folder, which holds `base.npy` and `queries.npy`. A second run finds them there.
"""

import gzip
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

Vectors: TypeAlias = NDArray[np.float32]

QUERIES = 1_000
GLOSSES = 50_000
MODEL = "Xenova/all-MiniLM-L6-v2"


def debian_files(package: str, folder: str, cache: Path) -> Path:
    """The folder as the package installs it, unpacked into the cache if it is not installed."""
    for root in (Path("/"), cache / package):
        if (root / folder).is_dir():
            return root / folder
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["apt-get", "download", package], cwd=scratch, check=True, stdout=sys.stderr)
        subprocess.run(
            ["dpkg", "-x", next(Path(scratch).glob("*.deb")), cache / package], check=True
        )
    return cache / package / folder


def fashion(cache: Path) -> tuple[Vectors, Vectors]:
    folder = debian_files("dataset-fashion-mnist", "usr/share/datasets/fashion-mnist", cache)

    def images(part: str) -> Vectors:
        pixels = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
        return np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 784).astype(np.float32)

    return images("train"), images("t10k")[:QUERIES]


def unit(vectors: Vectors) -> Vectors:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), np.float32)


def embed(texts: list[str]) -> Vectors:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(128)
    tokenizer.enable_padding()
    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    vectors = np.empty((len(texts), 384), np.float32)
    # Texts of one length together, so that little of the work is padding.
    lengths = [sum(tokenizer.encode(text).attention_mask) for text in texts]
    for batch in np.array_split(np.argsort(lengths), len(texts) // 32):
        encoded = tokenizer.encode_batch([texts[index] for index in batch])
        ids = np.array([it.ids for it in encoded])
        mask = np.array([it.attention_mask for it in encoded])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        vectors[batch] = (model.run(None, inputs)[0] * mask[:, :, None]).sum(axis=1)
    return unit(vectors)


def wordnet(cache: Path) -> tuple[Vectors, Vectors]:
    folder = debian_files("wordnet-base", "usr/share/wordnet", cache)
    lines = (line for path in folder.glob("data.*") for line in path.read_text().splitlines())
    glosses = sorted({line.split(" | ", 1)[1].strip() for line in lines if " | " in line})
    chosen = np.random.default_rng(1).permutation(len(glosses))[: GLOSSES + QUERIES]
    vectors = embed([glosses[index] for index in chosen])
    return vectors[:GLOSSES], vectors[GLOSSES:]


def wordnet_tenfold(cache: Path) -> tuple[Vectors, Vectors]:
    """WordNet has too few glosses, so each is also blended with nine others drawn at random."""
    folder = make("wordnet", cache)
    base, random = np.load(folder / "base.npy"), np.random.default_rng(2)
    blends = [unit(base + 0.7 * random.permutation(base)) for _ in range(9)]
    return np.concatenate([base, *blends]), np.load(folder / "queries.npy")


def make(name: str, cache: Path) -> Path:
    folder = cache / name
    if not (folder / "queries.npy").exists():
        folder.mkdir(parents=True, exist_ok=True)
        recipes = {"fashion": fashion, "wordnet": wordnet, "wordnet-tenfold": wordnet_tenfold}
        base, queries = recipes[name](cache)
        np.save(folder / "base.npy", base)
        np.save(folder / "queries.npy", queries)
    return folder


if __name__ == "__main__":
    print(make(sys.argv[1], Path(sys.argv[2])))
