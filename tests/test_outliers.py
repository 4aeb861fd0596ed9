import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from helpers import correlated, random_split, unreadable
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import check_estimator

import hdmv
from hdmv import OutlierDetector


def contaminated(rng, rows=1000, share=0.15):
    """A tight crowd of outliers, which hides itself from an untrimmed fit."""
    X, labels = correlated(rows, 6, condition=10), np.arange(rows) < share * rows
    X[labels] = 0.05 * rng.standard_normal((labels.sum(), 6)) + 4
    return X, labels


def slow_scores(X):
    """Trim as the docs say, with the polynomial from its normal equations."""
    found, kept = np.linalg.norm((X - X.mean(axis=0)) / X.std(axis=0), axis=1), None
    for _ in range(20):
        nearest = set(np.argsort(found)[: int(np.ceil(0.75 * len(X)))])
        if nearest == kept:
            break
        kept, part = nearest, X[sorted(nearest)]
        Z = (X - part.mean(axis=0)) / np.where(
            np.ptp(part, axis=0), part.std(axis=0), X.std(axis=0)
        )
        S = np.cov(Z[sorted(kept)].T, ddof=0)
        powers = [np.linalg.matrix_power(S, i) for i in range(3)]
        products = [[np.trace(a @ b @ S @ S) for a in powers] for b in powers]
        A = np.tensordot(np.linalg.solve(products, [np.trace(a @ S) for a in powers]), powers, 1)
        A *= np.linalg.matrix_rank(S) / np.trace(A @ S)
        found = np.sqrt(np.einsum("ij,jk,ik->i", Z, A, Z))
    return -found


def test_the_default_equals_its_definition_in_any_units(rng):
    X = contaminated(rng)[0]
    X = np.column_stack([X, np.arange(len(X)) % 200 == 0])  # Constant among the kept rows.
    expected = slow_scores(X)
    for data in X, X * np.geomspace(1e-9, 1e7, 7) - 3 * np.geomspace(1e-9, 1e7, 7):
        np.testing.assert_allclose(OutlierDetector().fit(data).score_samples(data), expected, 1e-8)


@pytest.mark.parametrize("shape", [(40, 600), (40, 100)], ids=["gram", "covariance"])
def test_wide_data_are_unit_free_and_flag_only_the_outlier(shape, rng):
    X = rng.standard_normal(shape)
    X[:, 0], X[7] = 0, 4 * X[7]
    X[7, 0] = 1
    scaled = X * np.geomspace(1e-4, 1e4, shape[1])
    model = OutlierDetector().fit(X)
    expected = OutlierDetector().fit(scaled).score_samples(scaled)
    np.testing.assert_allclose(model.score_samples(X), expected, rtol=1e-6)
    assert model.predict(X)[7] == -1 and (model.predict(X) == -1).sum() <= 3


@pytest.mark.parametrize(
    "distance",
    [
        None,
        hdmv.MahalanobisDistance(),
        hdmv.MahalanobisDistance(covariance=hdmv.covariance.LedoitWolf()),
        hdmv.MinimalVarianceDistance(route="matrix-free", standardize=True),
        hdmv.SimplicialDistance(k=2),
        hdmv.SimplicialDistance(k=2, delta=1, n_simplices=200),
        hdmv.WhiteningDistance(),
    ],
    ids=repr,
)
@pytest.mark.parametrize("max_samples", [None, 300])
def test_trimming_unmasks_a_crowd_of_outliers(distance, max_samples, rng):
    X, labels = contaminated(rng)
    model = OutlierDetector(distance, max_samples=max_samples, max_iter=5).fit(X)
    flagged = model.predict(X) == -1
    assert flagged[labels].all() and flagged[~labels].mean() < 0.05
    np.testing.assert_allclose(model.explain(X[:3]).sum(axis=1), 1)


def test_without_trimming_the_crowd_hides(rng):
    X, labels = contaminated(rng)
    assert (OutlierDetector(hdmv.MahalanobisDistance(), trim=0).fit_predict(X)[labels] == 1).all()


@pytest.mark.parametrize("trim", [0, 0.25, 0.5])
@pytest.mark.parametrize(("rows", "columns"), [(50_000, 1), (300_000, 8), (20_000, 80)])
def test_one_percent_of_gaussian_rows_is_flagged(rows, columns, trim, rng):
    X = rng.standard_normal((rows, columns)) @ rng.standard_normal((columns, columns))
    assert 0.007 < np.mean(OutlierDetector(trim=trim).fit_predict(X) == -1) < 0.013


@pytest.mark.parametrize("max_samples", [None, 500])
@pytest.mark.parametrize("share", [0, 0.0005, 0.02, 0.5])
def test_contamination_flags_that_share(share, max_samples):
    X = correlated(6000)
    flags = OutlierDetector(contamination=share, max_samples=max_samples).fit_predict(X)
    assert (flags == -1).sum() == round(share * len(X))


def test_chunks_and_memory_change_nothing(rng, tmp_path):
    X = contaminated(rng, 4000)[0]
    X[rng.integers(0, len(X), 50), 2] = np.nan
    options = {"contamination": 0.1, "max_samples": 1000, "nan_policy": "omit"}
    expected = OutlierDetector(**options).fit(X)
    hdmv.write(X, tmp_path / "x.zarr", chunks=(400, 4))
    lazy = da.from_array(X, chunks=(random_split(rng, len(X), 9), 4))
    for data, memory in (
        (lazy, "400kB"),
        (tmp_path / "x.zarr", None),
        (tmp_path / "x.zarr", "200kB"),
    ):
        model = OutlierDetector(**options, memory=memory).fit(data)
        assert isinstance(model.predict(data), da.Array)
        np.testing.assert_allclose(model.score_samples(data), expected.score_samples(X), rtol=1e-9)
        assert model.threshold_ == pytest.approx(expected.threshold_)


def test_a_sample_that_stays_in_the_store_works_in_other_processes(tmp_path):
    def on_copies(graph, keys, **_):
        return dask.get(cloudpickle.loads(cloudpickle.dumps(graph)), keys)

    X = correlated(4000)
    hdmv.write(X, tmp_path / "x.zarr", chunks=(400, X.shape[1]))
    with dask.config.set(scheduler=on_copies):
        model = OutlierDetector(memory="200kB", max_iter=2).fit(tmp_path / "x.zarr")
    assert model.threshold_ == pytest.approx(OutlierDetector(max_iter=2).fit(X).threshold_)


def test_a_large_source_is_read_twice(rng):
    reads = []
    lazy = da.from_array(correlated(5000), chunks=(5000, -1))
    counted = lazy.map_blocks(lambda block: reads.append(1) or block, meta=np.empty((0, 0)))
    OutlierDetector(max_samples=1000).fit(counted)
    assert len(reads) == 2


def test_omitted_rows_are_neither_inliers_nor_outliers(rng):
    X = contaminated(rng)[0]
    gappy = np.insert(X, 5, np.nan, axis=0)
    with pytest.raises(ValueError, match="row 5, column 0"):
        OutlierDetector().fit(gappy)
    model = OutlierDetector(nan_policy="omit").fit(gappy)
    expected = np.insert(OutlierDetector().fit(X).score_samples(X), 5, np.nan)
    np.testing.assert_allclose(model.score_samples(gappy), expected)
    assert model.predict(gappy)[5] == 0 and model.n_omitted_ == 1


def test_mostly_equal_rows_leave_the_others_as_outliers(rng):
    X = np.zeros((1000, 3))
    X[:10] = rng.standard_normal((10, 3)) + 5
    for data in X, scipy.sparse.csr_array(X):
        assert np.flatnonzero(OutlierDetector().fit_predict(data) == -1).tolist() == [*range(10)]


def test_explain_names_the_variable_that_breaks_a_correlation(rng):
    X = rng.standard_normal((2000, 1)) + 0.1 * rng.standard_normal((2000, 5))
    row = np.array([[1.5, 1.5, 0, 1.5, 1.5]])  # Column 2 has the most ordinary value.
    model = OutlierDetector().fit(X)
    assert model.predict(row) == -1 and model.explain(row)[0, 2] > 0.7


def test_a_saved_model_gives_the_same_answers(rng, tmp_path):
    X = contaminated(rng)[0]
    X[:, 0] = np.arange(len(X)) == 3
    model = OutlierDetector().fit(X)
    model.save(tmp_path / "model")
    loaded = hdmv.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.decision_function(X), model.decision_function(X))
    assert loaded.distribution_.sf(loaded.threshold_**2) == pytest.approx(0.01)


@pytest.mark.parametrize(
    "options",
    [{"contamination": 0.7}, {"trim": -1}, {"false_alarm_rate": 0}, {"distance": "mahalanobis"}],
)
def test_bad_parameters_are_refused_before_reading(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        OutlierDetector(**options).fit(unreadable((100, 3)))


@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_checks():
    check_estimator(OutlierDetector())


def test_beats_isolation_forest_on_the_odds_sets(data_folder, real_data):
    margins = []
    for path in data_folder.glob("odds_*.npz"):
        X, y = real_data(path.stem), real_data(path.stem, "y")
        models = OutlierDetector(), IsolationForest(random_state=0)
        ours, theirs = (roc_auc_score(y, -model.fit(X).score_samples(X)) for model in models)
        margins.append(ours - theirs)
    assert len(margins) == 14 and np.mean(margins) >= 0.02
