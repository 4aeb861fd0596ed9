"""Whiten stored embeddings, save the model, and search with new queries."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import hdmv

rng = np.random.default_rng(0)
# Like real embeddings, these share an offset and a few loud directions that mean nothing.
meanings = rng.standard_normal((20_000, 96))
offset, loud = 2 * rng.standard_normal(96), 4 * rng.standard_normal((4, 96))


def embed(rows):
    style = rng.standard_normal((len(rows), 4)) @ loud
    return (rows + 0.5 * rng.standard_normal(rows.shape) + offset + style).astype(np.float32)


def recall(documents, queries):
    """Give the share of queries whose nearest document, by cosine, is the right one."""
    similarity = queries @ documents.T / np.linalg.norm(documents, axis=1)
    return np.mean(similarity.argmax(axis=1) == np.arange(len(queries)))


documents, queries = embed(meanings), embed(meanings[:300])
with TemporaryDirectory() as folder:
    raw, white, saved = (Path(folder, name) for name in ("raw.zarr", "white.zarr", "model.zarr"))
    hdmv.write(documents, raw)
    hdmv.whiten(raw, white, save_model=saved)

    # Later, wherever the queries arrive.
    after = recall(hdmv.read(white).compute(), hdmv.load(saved).transform(queries))

before = recall(documents, queries)
print(f"The right document comes first for {before:.0%} of queries, and {after:.0%} once white.")
assert after > 0.95 > before
