"""The manual's recipes do what it says."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist, squareform
from scipy.stats import spearmanr
from sklearn.manifold import ClassicalMDS, Isomap, LocallyLinearEmbedding
from sklearn.metrics import adjusted_rand_score


@pytest.fixture(scope="module")
def page():
    text, names = (Path(__file__).parents[1] / "docs" / "multivariate.md").read_text(), {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)), names)
    return names


@pytest.mark.parametrize("name", ["metric_map", "non_metric_map"])
def test_scaling_keeps_the_order_of_our_distances(page, name):
    assert spearmanr(pdist(page[name]), squareform(page["pairs"], checks=False)).statistic > 0.7


def test_graph_methods_depend_on_our_distances_alone(page):
    rows = ClassicalMDS(13, metric="precomputed").fit_transform(page["pairs"])
    isomap = Isomap(n_neighbors=10, metric="precomputed").fit_transform(page["pairs"])
    lle = LocallyLinearEmbedding(n_neighbors=10).fit_transform(rows)
    assert_allclose(pdist(page["isomap"]), pdist(isomap), atol=1e-6)
    assert_allclose(pdist(page["lle"]), pdist(lle), atol=1e-6)
    assert adjusted_rand_score(page["spectral"].fit_predict(rows), page["clusters"]) == 1


def test_neighbours_are_nearest_by_our_distance(page):
    assert_allclose(page["gaps"], np.sort(page["pairs"], axis=1)[:, 1:6], rtol=1e-6)
