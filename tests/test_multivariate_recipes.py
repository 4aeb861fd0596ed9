"""The manual's recipes do what it says."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist, squareform
from scipy.stats import spearmanr
from sklearn.manifold import trustworthiness
from sklearn.metrics import adjusted_rand_score


@pytest.fixture(scope="module")
def page():
    text, names = (Path(__file__).parents[1] / "docs" / "multivariate.md").read_text(), {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)), names)
    return names


@pytest.mark.parametrize("name", ["metric_map", "non_metric_map"])
def test_scaling_keeps_the_order_of_our_distances(page, name):
    assert spearmanr(pdist(page[name]), squareform(page["pairs"], checks=False)).statistic > 0.7


@pytest.mark.parametrize("name", ["isomap", "lle"])
def test_embeddings_keep_our_neighbours(page, name):
    assert trustworthiness(page["pairs"], page[name], metric="precomputed") > 0.7


def test_spectral_clustering_finds_the_cultivars(page):
    assert adjusted_rand_score(page["names"][::2], page["clusters"]) > 0.7


def test_neighbours_are_nearest_by_our_distance(page):
    assert_allclose(page["gaps"], np.sort(page["pairs"], axis=1)[:, 1:6], rtol=1e-6)
