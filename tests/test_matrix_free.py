"""The matrix-free route and its shortcuts, against exact routes and explicit matrices."""

import json
import logging
import pickle
import shutil

import dask.array as da
import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from scipy import sparse

import hdmv
from hdmv.cli.main import cli
from hdmv.engine.matrix_free import leading_pairs
from hdmv.engine.plan import Job
from hdmv.engine.spectrum import Request
from hdmv.io.readers import open_source
from hdmv.spectral.dips import dips, lifted
from hdmv.spectral.polynomial import fit_polynomial
from hdmv.spectral.scores import wasserstein
from tests.helpers import covariance, unreadable, with_spectrum

SHORTCUTS = ["projection", "sample", "marchenko-pastur"]


def power_law(power=1.0, rank=250, rows=300, **options):
    return with_spectrum(np.arange(1.0, rank + 1) ** -power, rows, **options)


X = power_law(mean=3.0)


def free(k=5, **options):
    return hdmv.MinimalVarianceWhitening(k, **{"route": "matrix-free", **options})


def score(Z):
    return wasserstein(np.linalg.eigvalsh(covariance(Z)).clip(0), Z.shape[1])


def exact_score(data, k):
    return hdmv.MinimalVarianceWhitening(k).fit(data).report()["wasserstein_after"]


@pytest.mark.parametrize("k", [1, 2, 5])
@pytest.mark.parametrize(
    "data",
    [
        power_law(0.5),
        power_law(2),
        power_law(1, rank=199, rows=200, columns=400),
        with_spectrum(np.r_[8, [4.0] * 100, [1.0] * 100], 300),
        with_spectrum(np.r_[1e9, np.linspace(2, 1, 200)], 300),
    ],
    ids=["slow", "fast", "wide", "tied", "spike"],
)
def test_is_as_white_as_the_exact_route(data, k):
    model = free(k).fit(data)
    found, report = score(model.transform(data)), model.report()
    assert found <= exact_score(data, k) + 0.01
    assert abs(found - report["wasserstein_after"]) <= 4 * report["wasserstein_after_error"] + 1e-9
    assert model.rank_ is None and not report["white"]


def test_real_data(real_data):
    data = real_data("isolet")
    assert score(free().fit_transform(data)) <= exact_score(data, 5)


@pytest.mark.parametrize("form", ["A", "C"])
def test_transform_is_the_deflated_polynomial(form, rng):
    model, rows = free(form=form).fit(X), rng.standard_normal((7, 250))
    vectors, polynomial = model.spectrum_.vectors, model.gains_.recurrence
    rest = np.eye(250) - vectors @ vectors.T
    values, axes = np.linalg.eigh(rest @ covariance(X) @ rest)
    matrix = rest @ (axes * polynomial.evaluate(values)) @ axes.T @ rest
    matrix += vectors / np.sqrt(model.eigenvalues_[: vectors.shape[1]]) @ vectors.T
    np.testing.assert_allclose(model.transform(rows), (rows - X.mean(axis=0)) @ matrix, atol=1e-7)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: da.from_array(data, chunks=((1, 0, 120, 179), 90)),
        lambda data: zarr.create_array({}, data=data, chunks=(64, 100)),
        sparse.csr_array,
        lambda data: da.from_array(data, chunks=70).map_blocks(sparse.csr_array),
    ],
)
def test_chunking_and_sparsity_change_nothing(wrap):
    expected = free(random_state=3).fit(X).transform(X[:9])
    model = free(random_state=3).fit(wrap(X))
    np.testing.assert_allclose(model.transform(X[:9]), expected, atol=1e-8)
    lazy = model.transform(da.from_array(X[:9], chunks=4))
    np.testing.assert_allclose(lazy.compute(), expected, atol=1e-8)


def test_the_seed_matters_and_has_a_default():
    first, second, other = (free(random_state=seed).fit(X) for seed in (None, None, 1))
    assert np.array_equal(first.transform(X[:3]), second.transform(X[:3]))
    assert not np.array_equal(first.transform(X[:3]), other.transform(X[:3]))


@pytest.mark.parametrize("factor", [1e-120, 1e120])
def test_units_do_not_matter(factor):
    np.testing.assert_allclose(free().fit_transform(X * factor), free().fit_transform(X), atol=1e-7)


def test_rounding_is_neither_whitened_nor_blamed_for_small_columns(rng):
    pair = 1000 + rng.standard_normal((300, 2))
    data = np.c_[pair, pair.sum(axis=1), 1e-5 * rng.standard_normal(300)].astype(np.float32)
    assert len(free().fit(data).eigenvalues_) == 3


def test_standardize_and_constant_columns():
    data = X * np.geomspace(1e-12, 1e6, 250)
    data[:, 4] = 14.62
    model = free(standardize=True).fit(data)
    Z = model.transform(data)
    assert not Z[:, 4].any()
    scaled = X / X.std(axis=0, ddof=1)
    scaled[:, 4] = 0
    np.testing.assert_allclose(Z, free().fit_transform(scaled), atol=1e-7)
    np.testing.assert_allclose(model.inverse_transform(Z[:5]), data[:5], rtol=1e-6)


@pytest.mark.parametrize("route", ["matrix-free", *SHORTCUTS])
def test_tiny_data(route):
    model = hdmv.MinimalVarianceDistance(route=route).fit([[1, 2], [3, 4], [5, 6]])
    np.testing.assert_allclose(model.distance([[1, 2], [3, 4]]) ** 2, [1.5, 0], atol=1e-12)


@pytest.mark.parametrize(
    "model",
    [
        hdmv.MinimalVarianceDistance(k=2),
        hdmv.MinimalVarianceDistance(k=3),
        hdmv.MinimalVarianceDistance(k=4, standardize=True),
        hdmv.SimplicialDistance(k=3),
    ],
    ids=repr,
)
def test_distances_follow_the_exact_route(model, rng):
    data = power_law(0.5, rank=199, rows=200, columns=300)
    rows = np.vstack([data[:20], rng.standard_normal((5, 300))])
    expected = model.set_params(route="covariance").fit(data).distance(rows)
    found = model.set_params(route="matrix-free").fit(data).distance(rows)
    np.testing.assert_allclose(found, expected, rtol=0.05)
    np.testing.assert_allclose(np.linalg.norm(model.transform(rows), axis=1), found, rtol=1e-6)


def test_a_dipping_polynomial_is_lifted_but_not_flattened():
    nodes, counts = np.array([8.0, 4.0, 1.0]), np.array([1.0, 100.0, 100.0])
    line = fit_polynomial(nodes, 1 / nodes, nodes**2, 2, multiplicities=counts).recurrence
    assert line.evaluate(8) < 0 and dips(line, nodes, counts, 8)
    repaired = lifted(line, nodes, counts, 8)
    assert repaired.evaluate(0) > repaired.evaluate(8) > 0


def test_refit_reads_nothing_and_knows_its_limits():
    model = free().fit(X)
    assert score(model.refit(k=3).transform(X)) <= exact_score(X, 3)
    with pytest.raises(ValueError, match="up to k=8"):
        model.refit(k=12)
    with pytest.raises(ValueError, match="takes a polynomial"):
        hdmv.Whitening().fit(model)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (hdmv.Whitening(route="matrix-free"), "MinimalVarianceWhitening"),
        (free(form="B"), "form A or C"),
        (free(memory="10MB"), "Set memory="),
        (free(random_state="a"), "random_state"),
    ],
)
def test_refusals_come_before_reading(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(unreadable((100_000, 100_000)))


def test_passes_are_announced_and_kept_to(caplog):
    with caplog.at_level(logging.INFO, "hdmv"):
        report = free().fit(X).report()
    assert "up to 10 passes" in caplog.text and report["n_passes"] == 10


@pytest.mark.parametrize("wrap", [np.asarray, sparse.csr_array, da.from_array])
def test_a_model_of_data_with_no_address_stands_alone(wrap, tmp_path):
    model = free().fit(wrap(X))
    model.save(tmp_path / "model")
    for twin in hdmv.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_allclose(twin.transform(X[:4]), model.transform(X[:4]), atol=1e-10)


def test_data_changed_in_memory_are_refused():
    data = X.copy()
    model = free().fit(data)
    data[[0, 1], 5] = data[[1, 0], 5]
    with pytest.raises(ValueError, match="have changed"):
        model.transform(X[:2])


def test_a_saved_model_checks_its_store(tmp_path):
    path, saved = tmp_path / "data.zarr", tmp_path / "model"
    store = zarr.create_array(path, data=X, chunks=(100, 250))
    model = free().fit(path)
    model.save(saved)
    expected = model.transform(X[:3])
    with pytest.raises(ValueError):
        hdmv.whiten(X, path, hdmv.load(saved), overwrite=True)
    store[:] = X
    np.testing.assert_allclose(hdmv.load(saved).transform(X[:3]), expected, atol=1e-10)

    lazy = model.transform(da.from_array(X[:3]))
    store[250, 7] += 1e-6
    for use in lazy.compute, lambda: hdmv.load(saved).transform(X[:3]):
        with pytest.raises(ValueError, match=r"data\.zarr have changed"):
            use()
    shutil.rmtree(path)
    for stale in model, hdmv.load(saved):
        with pytest.raises(ValueError, match=r"data\.zarr are gone"):
            stale.transform(X[:3])


@pytest.mark.parametrize("route", SHORTCUTS)
@pytest.mark.parametrize("power", [0.3, 1, 2])
def test_shortcuts_cover_the_top_of_the_spectrum(route, power):
    data = power_law(power, rank=199, rows=200, columns=1500)
    model = free(route=route).fit(data)
    Z = model.transform(data)
    spreads = np.linalg.svd(Z, compute_uv=False) / np.sqrt(199)
    exact = hdmv.MinimalVarianceWhitening().fit(data)
    assert model.spectrum_.top >= exact.eigenvalues_[model.spectrum_.n_deflated]
    assert spreads.max() < 2 * (exact.gains_.values * np.sqrt(exact.eigenvalues_)).max()
    assert wasserstein(spreads**2, 1500) <= exact_score(data, 5) + 0.01
    assert model.route_ == route and model.report()["wasserstein_after"] is None


@pytest.mark.parametrize("data", [power_law(0.2), power_law(1, rank=3, columns=250)])
def test_leading_pairs_equal_lapack(data):
    found = leading_pairs(open_source(data), Job.of(), Request(), 5)
    values, vectors = np.linalg.eigh(covariance(data))
    m = min(5, np.linalg.matrix_rank(covariance(data)))
    np.testing.assert_allclose(found.eigenvalues, values[::-1][:m], rtol=1e-9)
    np.testing.assert_allclose(
        np.abs(vectors[:, ::-1][:, :m].T @ found.vectors), np.eye(m), atol=1e-4
    )
    assert found.total_variance == pytest.approx(values.sum())


def test_the_command_reports_passes_and_errors(tmp_path):
    np.save(tmp_path / "in.npy", X)
    command = ["whiten", str(tmp_path / "in.npy"), str(tmp_path / "out"), "--k", "4"]
    command += ["--route", "matrix-free", "--overwrite"]
    result = CliRunner().invoke(cli, command)
    assert "up to 9 passes" in result.stderr and "standard error" in result.stdout
    report = json.loads(CliRunner().invoke(cli, [*command, "--json"]).stdout)
    found = score(zarr.open(tmp_path / "out")[:])
    assert abs(found - report["wasserstein_after"]) < 4 * report["wasserstein_after_error"]
