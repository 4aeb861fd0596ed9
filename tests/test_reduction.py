"""Random projection and variable sampling."""

import json

import dask.array as da
import numpy as np
import pytest
import zarr
from helpers import assert_white, unreadable
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from scipy.spatial.distance import pdist
from sklearn.pipeline import make_pipeline
from sklearn.random_projection import johnson_lindenstrauss_min_dim
from sklearn.utils.estimator_checks import check_estimator

import hdmv
from hdmv import RandomProjection, VariableSampler
from hdmv.cli.main import main
from hdmv.engine import reduction

kinds = pytest.mark.parametrize("kind", ["gaussian", "sparse"])


def reducer(kind, width=21, **settings):
    if kind == "sample":
        return VariableSampler(width, rescale=True, random_state=0, **settings)
    return RandomProjection(width, kind=kind, random_state=0, **settings)


@pytest.fixture(params=["rows", "columns"])
def either_blocks(request, monkeypatch):
    if request.param == "columns":
        for kind in (reduction.Reduction, reduction.SignMatrix, reduction.ColumnSample):
            monkeypatch.setattr(kind, "suits_rows", lambda *_: False)
        monkeypatch.setattr(reduction, "block_width", lambda *_: 128)
        monkeypatch.setattr(reduction, "band_height", lambda *_: 32)


@kinds
@pytest.mark.parametrize("data", ["normal", "one-hot", "counts"])
def test_distances_stay_within_eps(rng, kind, data):
    X = {
        "normal": lambda: rng.standard_normal((200, 4000)),
        "one-hot": lambda: np.eye(200, 4000),
        "counts": lambda: rng.poisson(2 / np.arange(1, 4001), (200, 4000)),
    }[data]()
    model = RandomProjection(eps=0.3, kind=kind, random_state=1).fit(X)
    assert model.n_components_ == johnson_lindenstrauss_min_dim(200, eps=0.3)
    ratios = pdist(model.transform(X), "sqeuclidean") / pdist(X, "sqeuclidean")
    assert np.abs(ratios - 1).max() < 0.3


def test_gaussian_entries_are_independent_and_normal():
    matrix = reducer("gaussian", 50).fit_transform(np.eye(2000)) * np.sqrt(50)
    assert stats.kstest(matrix.ravel(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(matrix.T) - np.eye(50)).max() < 4.5 / np.sqrt(2000)
    assert abs(np.mean(matrix[1:] * matrix[:-1])) < 4 / np.sqrt(matrix.size)


def test_sparse_entries_keep_each_column_at_unit_length():
    matrix = reducer("sparse", 100, density=0.2).fit_transform(np.eye(500))
    assert_array_equal(np.count_nonzero(matrix, axis=1), 20)
    assert_allclose(np.linalg.norm(matrix, axis=1), 1)


@pytest.mark.parametrize("kind", ["gaussian", "sparse", "sample"])
def test_every_form_of_input_meets_the_same_matrix(rng, tmp_path, either_blocks, kind):
    X = rng.poisson(0.3, (70, 300)).astype(float)
    model = reducer(kind).fit(unreadable(X.shape))
    expected = X @ model.transform(np.eye(300))
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(3, 300))
    model.save(tmp_path / "model")
    lazy = da.from_array(X, (9, 77))
    forms = [np.asfortranarray(X), lazy, lazy.map_blocks(sparse.csr_array), sparse.csr_array(X)]
    for given in (*forms, X.astype(np.uint8), tmp_path / "x.zarr"):
        found = hdmv.load(tmp_path / "model").transform(given)
        found = found.toarray() if sparse.issparse(found) else np.asarray(found)
        assert_allclose(found, expected, atol=1e-5)
    assert model.transform(X.astype(np.int16)).dtype == np.float32


@pytest.mark.parametrize("kind", ["gaussian", "sparse", "sample"])
@pytest.mark.parametrize("wrap", [np.asarray, sparse.csr_array])
def test_missing_values(rng, either_blocks, kind, wrap):
    X = rng.standard_normal((70, 300))
    X[41, 200] = np.inf
    with pytest.raises(ValueError, match=r"row 41\b.*column 200\b"):
        reducer(kind).fit(unreadable(X.shape)).transform(wrap(X))
    found = reducer(kind, nan_policy="omit").fit_transform(wrap(X))
    assert np.isnan(found[41]).all()
    assert np.isfinite(np.delete(found, 41, axis=0)).all()


def test_sampler_keeps_values_and_names(rng):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(rng.random((5, 26)), columns=list("abcdefghijklmnopqrstuvwxyz"))
    model = VariableSampler(4).fit(frame)
    assert_array_equal(model.transform(frame), frame[model.get_feature_names_out()])


@pytest.mark.parametrize("kind", ["gaussian", "sample"])
def test_as_a_pipeline_step(rng, kind):
    X = da.from_array(rng.standard_normal((200, 900)), (50, 300))
    assert_white(make_pipeline(reducer(kind), hdmv.Whitening()).fit_transform(X))


@pytest.mark.parametrize("kind", ["gaussian", "sparse", "sample"])
def test_scikit_learn_conventions(kind):
    check_estimator(reducer(kind, 1), on_skip=None)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (RandomProjection(eps=0.1), "Raise eps"),
        (RandomProjection(eps=2), "eps"),
        (RandomProjection(0), "n_components"),
        (RandomProjection(3, kind="dense"), "kind"),
        (RandomProjection(3, density=0.1), "sparse"),
        (VariableSampler(301), "300"),
    ],
)
def test_bad_settings_name_the_cause(model, cause):
    with pytest.raises(ValueError, match=cause):
        model.fit(unreadable((50, 300)))


@pytest.mark.parametrize("kind", ["gaussian", "sparse", "sample"])
def test_command(rng, tmp_path, monkeypatch, capsys, kind):
    monkeypatch.chdir(tmp_path)
    X = rng.standard_normal((30, 500))
    np.save("x.npy", X)
    main(f"project x.npy a.zarr --components 9 --kind {kind} --save-model m --json".split())
    assert json.loads(capsys.readouterr().out)["n_components"] == 9
    main(["project", "x.npy", "b.zarr", "--model", "m"])
    expected = reducer(kind, 9).set_params(**{"rescale": False} if kind == "sample" else {})
    for name in ("a.zarr", "b.zarr"):
        assert_allclose(zarr.open_array(name)[:], expected.fit_transform(X))


@pytest.mark.parametrize("options", ["", "--components 3 --eps 0.5", "--eps 0.5 --kind sample"])
def test_command_needs_one_size(tmp_path, capsys, options):
    with pytest.raises(SystemExit):
        main(["project", "x.npy", str(tmp_path / "out.zarr"), *options.split()])
    assert "--eps" in capsys.readouterr().err
