"""The true neighbours, by brute force: `truth.py FOLDER COUNT EVERY`.

Prints, as JSON, the ten nearest to each query among every EVERYth of the first COUNT vectors. The
vectors that are searched by cosine have unit length, so Euclidean order serves for all.
"""

import json
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

K = 10


def nearest(base: NDArray[np.float32], queries: NDArray[np.float32]) -> NDArray[np.int64]:
    exact = base.astype(np.float64)
    lengths = np.einsum("ij,ij->i", exact, exact)
    scores = (lengths - 2 * some @ exact.T for some in np.array_split(queries, 10))
    return np.concatenate([np.argpartition(it, K - 1)[:, :K] for it in scores])


if __name__ == "__main__":
    folder, count, every = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    found = nearest(np.load(folder / "base.npy")[:count:every], np.load(folder / "queries.npy"))
    print(json.dumps((found * every).tolist()))
