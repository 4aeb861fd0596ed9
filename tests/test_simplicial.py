import pickle
from collections import Counter
from itertools import combinations

import dask.array as da
import mpmath
import numpy as np
import pytest
import zarr
from helpers import correlated, random_split, unreadable, with_spectrum
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, stats

import hdmv
from hdmv import SimplicialDistance
from hdmv.engine.simplices import choose_subsets

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def mean_volume(points, bases, delta):
    """The thesis's (3.3), with each determinant as a product of singular values."""
    edges = bases[None] - np.atleast_2d(points)[:, None, None, :]
    sides = np.linalg.svd(edges, compute_uv=False)
    sides[sides < 1e-13 * sides.max()] = 0
    return (sides.prod(axis=-1) ** delta).mean(axis=1)


def by_definition(model, X, points):
    bases = model.volumes_.vertices[model.volumes_.corners].astype(float)
    least, data, found = (mean_volume(p, bases, model.delta) for p in (model.centre_, X, points))
    return np.maximum(found - least, 0) / (data.mean() - least)


@pytest.mark.parametrize("delta", [0.1, 0.5, 1, 1.7, 2, 6])
@pytest.mark.parametrize(("k", "width"), [(1, 1), (1, 4), (2, 2), (3, 5), (4, 40)])
def test_volumes_match_determinants(rng, k, width, delta):
    X = rng.standard_normal((11, width)) + 100
    X[1] = X[0]
    points = np.vstack([X, 100 + 3 * rng.standard_normal((5, width))])
    model = SimplicialDistance(k, delta, method="volumes").fit(X)
    assert len(model.volumes_.corners) == len(list(combinations(X, k)))
    assert_allclose(model.distance(points) ** delta, by_definition(model, X, points), 1e-9, 1e-9)
    assert not model.sampling_error(points).any()


@pytest.mark.parametrize("delta", [0.7, 1, 2])
def test_sampled_volumes_match_determinants_and_average_one(delta):
    X = correlated(300, 8)
    model = SimplicialDistance(5, delta, 150).set_params(method="volumes").fit(X)
    powers = model.distance(X) ** delta
    assert_allclose(powers, by_definition(model, X, X), 1e-9, 1e-9)
    assert powers.mean() == pytest.approx(1)


@pytest.mark.parametrize("k", [1, 2, 3, 4])
@pytest.mark.parametrize("standardize", [False, True])
def test_all_simplices_equal_the_closed_form(rng, k, standardize):
    X, points = with_spectrum([9, 4, 1, 0.1], 14, columns=6), rng.standard_normal((20, 6))
    exact = SimplicialDistance(k, standardize=standardize).fit(X)
    volumes = SimplicialDistance(k, method="volumes", standardize=standardize).fit(X)
    assert_allclose(volumes.distance(points), exact.distance(points), rtol=1e-7)
    assert_allclose(volumes.centre_, exact.centre_, atol=1e-6)
    assert np.mean(exact.distance(X) ** 2) == pytest.approx(1)


def test_thin_simplices_match_exact_determinants():
    X = correlated(7, 4, condition=1e9)
    model = SimplicialDistance(4, 1).fit(X)

    def total(point):
        apex = mpmath.matrix([point.tolist()] * 4)
        return sum(abs(mpmath.det(mpmath.matrix(np.array(b)) - apex)) for b in combinations(X, 4))

    with mpmath.workdps(50):
        excess = np.array([float(total(x) - total(model.centre_)) for x in X])
    assert_allclose(model.distance(X), excess / excess.mean(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("k", "delta"), [(1, 1), (2, 1), (3, 1), (2, 1.3), (3, 5)])
def test_no_point_has_smaller_simplices_than_the_centre(rng, k, delta):
    X = rng.exponential(size=(12, 3)) * [100, 1, 0.01]
    model, bases = SimplicialDistance(k, delta).fit(X), np.array(list(combinations(X, k)))
    least = mean_volume(model.centre_, bases, delta)[0]
    search = optimize.minimize(
        lambda step: mean_volume(model.centre_ + step * X.std(axis=0), bases, delta)[0] / least,
        np.full(3, 0.05),
        method="Nelder-Mead",
        options={"xatol": 1e-7, "fatol": 1e-9},
    )
    assert search.fun > 1 - 1e-6


def test_in_one_dimension_the_centre_is_the_median(rng):
    X = rng.exponential(size=(101, 1))
    assert SimplicialDistance(1, 1).fit(X).centre_ == pytest.approx(np.median(X))


@pytest.mark.parametrize("delta", [1, 2])
@pytest.mark.parametrize("k", [5, 6, 7, 8, 9])
def test_thesis_data_set_d1_is_labelled_right(rng, k, delta):
    rotation = stats.ortho_group.rvs(10, random_state=1)
    X = rng.standard_normal((500, 10)) * np.sqrt([100, 10, 1, 1, *[1e-5] * 5, 0]) @ rotation
    X[450:] += 1
    distances = SimplicialDistance(k, delta, 500).fit(X[:450]).distance(X)
    assert distances[450:].min() > distances[:450].max()


@pytest.mark.parametrize("count", [7, 30])
def test_subsets_are_distinct_and_uniform(rng, count):
    draws = [choose_subsets(8, 3, count, rng).tolist() for _ in range(300)]
    assert all(len(set(map(tuple, draw))) == count for draw in draws)
    seen = Counter(tuple(subset) for draw in draws for subset in draw)
    assert set(seen) == set(combinations(range(8), 3))
    assert stats.chisquare(list(seen.values())).pvalue > 0.001


def test_chunking_and_container_do_not_matter(rng, tmp_path):
    X = correlated(700, 6)
    model = SimplicialDistance(3, 1, 200)
    expected = model.fit(X).distance(X)
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(33, 4))
    lazy = da.from_array(X, chunks=(random_split(rng, 700, 40), 2))
    for data in (lazy, tmp_path / "x.zarr", sparse.csr_array(X), np.asfortranarray(X)):
        assert_allclose(np.asarray(model.fit(data).distance(data)), expected, rtol=1e-10)
    assert not np.allclose(model.set_params(random_state=1).fit(X).distance(X), expected)


def test_a_long_store_is_sampled_throughout(rng):
    X = rng.standard_normal((400_000, 3))
    X[:, 0] = np.linspace(0, 1, len(X))
    model = SimplicialDistance(2, 1, 200).fit(da.from_array(X, chunks=(50_000, 3)))
    assert stats.kstest(model.volumes_.vertices[:, 0], "uniform").pvalue > 0.001
    assert model.distance(X).mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("delta", [1, 2])
def test_sampling_error_matches_the_spread_over_seeds(delta):
    X = correlated(300, 5)
    models = [
        SimplicialDistance(3, delta, 1000, method="volumes", random_state=seed).fit(X)
        for seed in range(30)
    ]
    spread = np.std([model.distance(X) for model in models], axis=0, ddof=1)
    stated = np.mean([model.sampling_error(X) for model in models], axis=0)
    assert np.median(stated / spread) == pytest.approx(1, abs=0.2)
    typical = np.median(spread / models[0].distance(X))
    assert models[0].report()["sampling_error"] == pytest.approx(typical, rel=0.4)


@pytest.mark.parametrize("delta", [0.05, 1, 400])
def test_extremes_stay_finite_and_ordered(delta):
    X = correlated(80, 10, condition=1e12)
    model = SimplicialDistance(6, delta, 300).fit(X)
    far = X[:1] + np.array([[1e3], [1e6], [1e30]])
    distances = model.distance(np.vstack([X, far]))
    assert np.isfinite([distances, model.sampling_error(np.vstack([X, far]))]).all()
    assert 0 <= distances[:80].min() <= distances[:80].max() < distances[80]
    assert (np.diff(distances[80:]) > 0).all()


@pytest.mark.parametrize("factor", [1e-100, 1e100])
def test_a_common_unit_does_not_matter(factor):
    X, model = correlated(60, 8), SimplicialDistance(7, 3, 100)
    assert_allclose(model.fit(X * factor).distance(X * factor), model.fit(X).distance(X), 1e-6)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int16, np.float16, np.float32])
def test_narrow_types_equal_float64(rng, dtype):
    X = (rng.integers(0, 3, (200, 6)) * 60).astype(dtype)
    model = SimplicialDistance(3, 1, 200)
    found = model.fit(X).distance(X)
    assert found.dtype == np.float32
    assert_allclose(found, model.fit(X.astype(float)).distance(X.astype(float)), rtol=1e-6)


def test_extreme_units_are_right_or_refused(rng):
    X, model = rng.standard_normal((200, 3)), SimplicialDistance(3, 1, 200)
    uneven = X * [1e6, 1, 1e-13]
    assert_allclose(model.fit(uneven).distance(uneven), model.fit(X).distance(X), atol=1e-4)
    with pytest.raises(ValueError, match="standardize"):
        model.fit(np.column_stack([uneven, 1e-13 * rng.standard_normal(200)]))


def test_wide_real_data(real_data):
    X = real_data("leukemia_golub")
    distances = SimplicialDistance(5, 1, 1000).fit(X[:60]).distance(X)
    assert distances.min() > 0
    assert distances[:60].mean() == pytest.approx(1)


def test_missing_values(rng):
    X = correlated(200, 4)
    gaps = rng.random(200) < 0.3
    gaps[:25] = True
    X[gaps, 2] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*row 0, column 2"):
        SimplicialDistance(2, 1).fit(X)
    model = SimplicialDistance(2, 1, 300, nan_policy="omit")
    found = model.fit(da.from_array(X, chunks=(20, 4))).distance(X)
    assert model.n_omitted_ == gaps.sum()
    assert_array_equal(np.isnan(found), gaps)
    assert_allclose(found[~gaps], model.fit(X[~gaps]).distance(X[~gaps]))


@pytest.mark.parametrize("delta", [1, 2])
def test_saving_and_pickling(tmp_path, delta):
    X = correlated(100, 5, dtype=np.float32)
    model = SimplicialDistance(3, delta, 200).fit(X)
    model.save(tmp_path / "model.zarr")
    for other in (hdmv.load(tmp_path / "model.zarr"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(other.distance(X), model.distance(X))
        assert_array_equal(other.sampling_error(X), model.sampling_error(X))
        assert other.report() == model.report()


def test_what_volumes_lack_is_refused_by_name():
    X = correlated(30, 4)
    model = SimplicialDistance(2, 1).fit(X)
    for name in ("pairwise", "transform", "fit_transform", "partial_fit"):
        with pytest.raises(ValueError, match=f"^{name} is not defined.*delta = 1"):
            getattr(model, name)(X)
    for name in ("distribution", "efficiency"):
        with pytest.raises(ValueError, match=f"^{name} is not defined"):
            getattr(model, name)()
    with pytest.raises(ValueError, match="in place of rows"):
        model.fit(hdmv.moments(X))
    assert not hasattr(model, "eigenvalues_")
    assert model.set_params(delta=2).fit(X).pairwise(X).shape == (30, 30)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"k": 0}, "k must"),
        ({"delta": 0}, "delta must"),
        ({"delta": np.nan}, "delta must"),
        ({"n_simplices": 0.5}, "n_simplices must"),
        ({"method": "other"}, "method must"),
        ({"delta": 1, "method": "polynomial"}, "needs delta = 2"),
        ({"delta": 1, "route": "gram"}, "route is not defined"),
        ({"delta": 1, "memory": "50MB"}, "Lower n_simplices"),
    ],
)
def test_bad_parameters_are_refused_before_reading(parameters, message):
    with pytest.raises(ValueError, match=message):
        SimplicialDistance(**parameters).fit(unreadable((100_000, 1000)))


@pytest.mark.parametrize("delta", [1, 2])
def test_data_without_volume_are_refused(delta):
    flat = with_spectrum([2, 1], 300, columns=5, mean=10, dtype=np.float32)
    for X, message in [
        (flat, "rank of the data, 2"),
        (np.ones((30, 5)), "no variance"),
        (np.eye(3), "rank of the data"),
        (np.ones((1, 5)), "1 sample"),
    ]:
        with pytest.raises(ValueError, match=message):
            SimplicialDistance(3, delta).fit(X)
