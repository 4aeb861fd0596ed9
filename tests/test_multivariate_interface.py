"""What every classical tool promises: scikit-learn's interface, any chunks, storage, clusters."""

import inspect
from importlib import import_module

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import random_split, unreadable
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.utils.estimator_checks import parametrize_with_checks

import hdmv
from hdmv import multivariate as mv

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

TOOLS = [
    mv.PCA(3),
    mv.FactorAnalysis(2, max_iter=50),
    mv.GraphicalLasso(1.0, enet_tol=1e-12),
    mv.CCA(2),
    mv.LinearDiscriminantAnalysis(),
    mv.LinearDiscriminantAnalysis("eigen", "auto"),
    mv.QuadraticDiscriminantAnalysis(),
    mv.RegularizedDiscriminantAnalysis(),
    mv.CorrespondenceAnalysis(),
    mv.GaussianCopula(20),
    mv.FastICA(3, random_state=0, max_iter=5),
    mv.ClassicalMDS(),
]
each_tool = pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: type(tool).__name__)
NIPALS_SETTINGS = ("algorithm", "deflation_mode", "mode", "param")
PEERS = {
    "decomposition": ["PCA", "FactorAnalysis", "FastICA"],
    "covariance": ["GraphicalLasso"],
    "cross_decomposition": ["CCA"],
    "discriminant_analysis": ["LinearDiscriminantAnalysis", "QuadraticDiscriminantAnalysis"],
    "manifold": ["ClassicalMDS"],
}


def data_for(tool):
    rng = np.random.default_rng(0)
    codes = np.sort(rng.integers(0, 3, 400))
    X = rng.exponential(size=(400, 6)) @ rng.random((6, 6)) * 9 + codes[:, None] * rng.random(6)
    X += rng.random(X.shape)
    if isinstance(tool, mv.CCA):
        return X, X[:, :3] + rng.standard_normal((400, 3))
    return X, np.array(["setter", "pug", "collie"])[codes] if is_classifier(tool) else None


def answer(model, X):
    names = ("predict_proba", "transform", "mahalanobis")
    return next(getattr(model, name) for name in names if hasattr(model, name))(X)


def assert_same(model, reference, X):
    assert_allclose(np.asarray(answer(model, X)), answer(reference, X), rtol=1e-7, atol=1e-8)


@parametrize_with_checks(
    [
        mv.PCA(),
        mv.FactorAnalysis(max_iter=5),
        mv.GraphicalLasso(max_iter=5),
        mv.CCA(1),
        mv.LinearDiscriminantAnalysis(),
        mv.QuadraticDiscriminantAnalysis(),
        mv.RegularizedDiscriminantAnalysis(),
        mv.CorrespondenceAnalysis(),
        mv.GaussianCopula(),
        mv.FastICA(max_iter=5),
        mv.ClassicalMDS(),
    ]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("module", "name"), [(m, n) for m in PEERS for n in PEERS[m]])
def test_changing_the_import_is_enough(module, name):
    theirs, ours = getattr(import_module(f"sklearn.{module}"), name), getattr(mv, name)
    wanted, given = (list(inspect.signature(kind).parameters.values()) for kind in (theirs, ours))
    described = [(p.name, p.kind, p.default) for p in given[: len(wanted)]]
    assert described == [(p.name, p.kind, p.default) for p in wanted]
    X, y = data_for(ours())
    X = np.random.default_rng(0).standard_normal(X.shape)
    public = {name for name in dir(theirs().fit(X, y)) if not name.startswith("_")}
    assert public - set(dir(ours().fit(X, y))) <= {"dissimilarity_matrix_", *NIPALS_SETTINGS}


@each_tool
def test_any_chunks_give_one_fit_and_lazy_answers(tool, rng):
    X, y = data_for(tool)
    lazy = da.from_array(X, chunks=(random_split(rng, 400, 9), (4, 2)))
    lazy_y = None if y is None else da.from_array(y, chunks=(37, 2)[: y.ndim])
    reference, model = clone(tool).fit(X, y), clone(tool).set_params(memory="100kB")
    model.fit(lazy, lazy_y).set_params(memory=None)
    assert_same(model, reference, X)
    assert isinstance(answer(model, lazy), da.Array)
    assert_allclose(answer(reference, lazy).compute(), answer(reference, X), atol=1e-9)


@each_tool
def test_sparse_rows_and_tables_are_as_arrays(tool):
    X, y = data_for(tool)
    reference, table = clone(tool).fit(X, y), pd.DataFrame(X, columns=list("abcdef"))
    assert_same(clone(tool).fit(sparse.csr_array(X), y), reference, X)
    result = answer(clone(tool).fit(table, y), table)
    assert isinstance(result, np.ndarray)
    assert_allclose(result, answer(reference, X), atol=1e-8)


@each_tool
def test_save_and_load(tool, tmp_path):
    X, y = data_for(tool)
    model = clone(tool).fit(X, y)
    hdmv.save(model, tmp_path / "model")
    loaded = hdmv.load(tmp_path / "model")
    assert loaded.get_params() == model.get_params()
    assert_allclose(answer(loaded, X), answer(model, X), atol=1e-12)
    if is_classifier(tool):
        assert_array_equal(loaded.predict(X), model.predict(X))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@each_tool
def test_missing_values_are_named_or_omitted(tool, bad):
    X, y = data_for(tool)
    spoilt = X.copy()
    spoilt[-1, 2] = bad
    with pytest.raises(ValueError, match="row 399, column 2"):
        clone(tool).fit(spoilt, y)
    if isinstance(tool, mv.GaussianCopula):
        tool = mv.GaussianCopula()  # Its sample of rows would otherwise differ.
    model = clone(tool).set_params(nan_policy="omit").fit(spoilt, y)
    assert_same(model, clone(tool).fit(X[:-1], None if y is None else y[:-1]), X)
    assert np.isnan(answer(model, spoilt)[-1]).all()


@each_tool
def test_too_wide_for_the_memory_is_refused_unread(tool):
    _, y = data_for(tool)
    with pytest.raises(ValueError, match=r"need.*[kMG]B"):
        clone(tool).set_params(memory="1MB").fit(unreadable((400, 100_000)), y)


def test_tables_come_out_on_request():
    X, _ = data_for(mv.PCA())
    table = pd.DataFrame(X, columns=list("abcdef"), index=np.arange(400) + 7)
    scores = mv.PCA(2).set_output(transform="pandas").fit_transform(table)
    assert list(scores.columns) == ["pca0", "pca1"]
    assert scores.index.equals(table.index)


def test_every_tool_fits_on_a_cluster(tmp_path):
    distributed = pytest.importorskip("distributed")
    zarr.create_array(tmp_path / "X", data=data_for(TOOLS[0])[0], chunks=(100, 6))
    references = [clone(tool).fit(*data_for(tool)) for tool in TOOLS]
    cluster = distributed.LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster), distributed.get_task_stream() as tasks:
        for tool, reference in zip(TOOLS, references, strict=True):
            X, y = data_for(tool)
            lazy_y = None if y is None else da.from_array(y, chunks=150)
            model = clone(tool).fit(tmp_path / "X", lazy_y)
            assert_allclose(
                answer(model, tmp_path / "X").compute(), answer(reference, X), atol=1e-7
            )
    assert len(tasks.data) >= 2 * len(TOOLS)
