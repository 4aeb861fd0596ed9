"""The fused kernels, at each width and remainder that their vectors and strips treat apart."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hdmv.kernels import narrow
from hdmv.kernels.tiles import kernel_ready

HEIGHTS = (1, 7, 8, 17, 700)


@pytest.mark.parametrize("n_rows", HEIGHTS)
def test_moments_equal_the_definition(n_rows):
    rng = np.random.default_rng(n_rows)
    for width in [*range(1, 50), 73, 127, narrow.MOMENTS_WIDTH]:
        X, centre = rng.standard_normal((n_rows, width)), rng.standard_normal(width)
        totals, gram = np.ones(width), np.ones((width, width))
        narrow.add_moments(kernel_ready(X), centre, totals, gram)
        assert_allclose(totals - 1, (X - centre).sum(axis=0), atol=1e-10)
        assert_allclose(gram - 1, np.triu((X - centre).T @ (X - centre)), atol=1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_rows", HEIGHTS)
def test_products_equal_the_definition_and_stay_in_their_rows(n_rows, dtype):
    rng = np.random.default_rng(n_rows)
    for width in range(1, narrow.PRODUCT_WIDTH + 1):
        for n_outputs in {1, width, int(rng.integers(1, narrow.PRODUCT_WIDTH))}:
            X, centre = rng.standard_normal((n_rows, width)).astype(dtype), rng.random(width)
            matrix = rng.standard_normal((width, n_outputs)).astype(dtype)
            out = np.full((n_rows + 20, n_outputs), 7, dtype)
            narrow.multiply(*map(kernel_ready, (X, centre, matrix)), out[1 : n_rows + 1])
            tolerance = 200 * np.finfo(dtype).eps
            assert_allclose(out[1 : n_rows + 1], (X - centre) @ matrix, rtol=0, atol=tolerance)
            assert (np.delete(out, np.s_[1 : n_rows + 1], axis=0) == 7).all()
