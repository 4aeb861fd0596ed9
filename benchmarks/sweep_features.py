"""Each public feature as one task, beside the ways in which a user could do it without hdmv.

A task takes the data and their class labels. Libraries are imported inside it, so that a peer's
process loads only its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy as np

Task = Callable[[Any, np.ndarray], Any]
DENSE, NARROW = ("tiny", "tall", "wide"), ("tiny", "tall")
CLUSTERS = COMPONENTS = 4
PROJECTED = QUERIES = 200
#: The one peer that is given a Dask array, and not all the data in memory.
LAZY_PEER = "dask-ml"


@dataclass(frozen=True)
class Feature:
    ours: Task
    peers: dict[str, Task]
    shapes: tuple[str, ...] = NARROW
    #: The arguments of the command that does the same, after which come IN and OUT.
    command: tuple[str, ...] = ()
    #: Whether a result is right. Without it, every peer is taken to be.
    is_right: Callable[[np.ndarray], bool] | None = None
    #: What the task minimises. A peer that ends over 1% above hdmv has not done the job.
    loss: Callable[[np.ndarray, np.ndarray], float] | None = None
    #: Whether it needs values that are not negative.
    counts: bool = False


def estimator(name: str, then: str | None, *arguments: Any, **keywords: Any) -> Task:
    """The task of fitting the class ``name``, and calling its method ``then`` on the same data."""

    def task(X: Any, y: np.ndarray) -> Any:
        module, _, attribute = name.rpartition(".")
        model = getattr(import_module(module), attribute)(*arguments, **keywords)
        labels = (y,) if "Discriminant" in name else ()
        if then is not None and then.startswith("fit_"):
            return getattr(model, then)(X, *labels)
        model.fit(X, *labels)
        return None if then is None else getattr(model, then)(X)

    return task


def same_name(name: str, module: str, then: str | None, *arguments: Any, **keywords: Any) -> tuple:
    """Our task and scikit-learn's, for a class that has the same name in both."""
    theirs = estimator(f"sklearn.{module}.{name}", then, *arguments, **keywords)
    ours = estimator(f"hdmv.multivariate.{name}", then, *arguments, **keywords)
    return ours, {"scikit-learn": theirs}


def is_white(Z: np.ndarray) -> bool:
    centred = Z - Z.mean(axis=0, dtype=np.float64)
    products = centred.T @ centred if len(Z) > Z.shape[1] else centred @ centred.T
    rank = min(len(Z) - 1, Z.shape[1])
    values = np.linalg.eigvalsh(products / (len(Z) - 1))[-rank:]
    return bool(np.abs(values - 1).max() <= (1e-3 if Z.dtype == np.float32 else 1e-6))


def inertia(X: np.ndarray, labels: np.ndarray) -> float:
    groups = (X[labels == label] for label in np.unique(labels))
    return sum(len(rows) * rows.var(axis=0, dtype=np.float64).sum() for rows in groups)


def _floats(X: Any) -> np.ndarray:
    X = X.toarray() if hasattr(X, "toarray") else X
    return X.astype(np.result_type(X.dtype, np.float32), copy=False)


def _numpy_scores(X: Any, y: np.ndarray) -> np.ndarray:
    X = _floats(X)
    centred = X - X.mean(axis=0, dtype=np.float64).astype(X.dtype)
    if len(X) > X.shape[1]:
        values, vectors = np.linalg.eigh(centred.T @ centred / (len(X) - 1))
        return centred @ ((vectors / np.sqrt(values)) @ vectors.T)
    values, vectors = np.linalg.eigh(centred @ centred.T / (len(X) - 1))
    return ((vectors[:, 1:] / np.sqrt(values[1:])) @ vectors[:, 1:].T) @ centred


def _numpy_mahalanobis(X: Any, y: np.ndarray) -> np.ndarray:
    scores = _numpy_scores(X, y)
    return np.sqrt(np.einsum("ij,ij->i", scores, scores))


def _numpy_polynomial(X: Any, y: np.ndarray) -> np.ndarray:
    centred = _floats(X) - _floats(X).mean(axis=0)
    values, vectors = np.linalg.eigh(np.cov(centred.T))
    gains = np.polynomial.Chebyshev.fit(values, values**-0.5, 4, w=np.sqrt(values))(values)
    return centred @ ((vectors * gains) @ vectors.T).astype(centred.dtype)


def _faiss_whiten(X: Any, y: np.ndarray) -> np.ndarray:
    import faiss

    X = np.ascontiguousarray(_floats(X), np.float32)
    matrix = faiss.PCAMatrix(X.shape[1], min(len(X) - 1, X.shape[1]), -0.5)
    matrix.max_points_per_d = len(X)
    matrix.train(X)
    return matrix.apply(X)


def _faiss_kmeans(X: Any, y: np.ndarray) -> np.ndarray:
    import faiss

    X = np.ascontiguousarray(X, np.float32)
    model = faiss.Kmeans(X.shape[1], CLUSTERS, max_points_per_centroid=len(X), niter=10)
    model.train(X)
    return model.assign(X)[1]


def _function(name: str) -> Task:
    return lambda X, y: attrgetter(name)(import_module("hdmv"))(X)


def _numpy_covariance(X: Any, y: np.ndarray) -> np.ndarray:
    return np.cov(X.T if isinstance(X, np.ndarray) else X.toarray().T)


def _numpy_spectrum(X: Any, y: np.ndarray) -> np.ndarray:
    return np.linalg.eigvalsh(_numpy_covariance(X, y))


def _numpy_correspondence(X: Any, y: np.ndarray) -> np.ndarray:
    rows, columns = X.sum(axis=1, dtype=float), X.sum(axis=0, dtype=float)
    scaled = X / np.sqrt(rows)[:, None] / np.sqrt(columns)
    axes = np.linalg.eigh(scaled.T @ scaled)[1][:, -3:-1]
    return X @ (axes * np.sqrt(columns.sum() / columns)[:, None]) / rows[:, None]


def _numpy_sample(X: Any, y: np.ndarray) -> np.ndarray:
    return X[:, np.sort(np.random.default_rng(0).choice(X.shape[1], PROJECTED, replace=False))]


def _pairwise(X: Any, y: np.ndarray) -> Any:
    import hdmv

    rows = hdmv.read(X) if isinstance(X, str) else X
    return hdmv.MahalanobisDistance().fit(X).pairwise(X, np.asarray(rows[:QUERIES]))


def _sklearn_pairwise(X: Any, y: np.ndarray) -> np.ndarray:
    from sklearn.metrics import euclidean_distances

    scores = _numpy_scores(X, y)
    return euclidean_distances(scores, scores[:QUERIES])


def _cca(name: str) -> Task:
    def task(X: Any, y: np.ndarray) -> None:
        if isinstance(X, str):
            X = import_module("hdmv").read(X)
        half = X.shape[1] // 2
        import_module(name).CCA(2).fit(X[:, :half], X[:, half:])

    return task


def _peers(then: str | None, name: str, *arguments: Any, **keywords: Any) -> dict[str, Task]:
    """scikit-learn's class, and the same in its intelex build."""
    return {
        label: estimator(f"{package}.{name}", then, *arguments, **keywords)
        for label, package in (("scikit-learn", "sklearn"), ("intelex", "sklearnex"))
    }


_BOTH = "fit_transform"
FEATURES = {
    "whiten": Feature(
        _function("whiten"),
        {
            **_peers(_BOTH, "decomposition.PCA", whiten=True),
            "NumPy": _numpy_scores,
            "faiss": _faiss_whiten,
            LAZY_PEER: estimator("dask_ml.decomposition.PCA", _BOTH, whiten=True),
        },
        (*DENSE, "sparse"),
        ("whiten",),
        is_white,
    ),
    "minimal-variance whitening": Feature(
        estimator("hdmv.MinimalVarianceWhitening", _BOTH),
        {"NumPy": _numpy_polynomial},
        command=("whiten", "--k", "5"),
    ),
    "simplicial whitening": Feature(
        estimator("hdmv.SimplicialWhitening", _BOTH), {"NumPy": _numpy_polynomial}
    ),
    "minimal-variance scaling": Feature(
        estimator("hdmv.MinimalVarianceScaler", _BOTH), {"NumPy": _numpy_polynomial}
    ),
    "moments": Feature(_function("moments"), {"NumPy": _numpy_covariance}, (*NARROW, "sparse")),
    **{
        label: Feature(_function(name), {"NumPy": _numpy_spectrum})
        for label, name in [
            ("rank", "estimate_rank"),
            ("Wasserstein score", "scores.wasserstein"),
            ("inspect", "inspect"),
        ]
    },
    "pairwise": Feature(_pairwise, {"scikit-learn": _sklearn_pairwise}),
    "Mahalanobis": Feature(
        estimator("hdmv.MahalanobisDistance", "distance"),
        {
            "scikit-learn": estimator("sklearn.covariance.EmpiricalCovariance", "mahalanobis"),
            "NumPy": _numpy_mahalanobis,
        },
        (*NARROW, "sparse"),
        ("distance", "--method", "mahalanobis"),
    ),
    **{
        f"{label} distance": Feature(
            estimator(f"hdmv.{name}", "distance"), {"NumPy": _numpy_mahalanobis}, (*DENSE, "sparse")
        )
        for label, name in [
            ("minimal-variance", "MinimalVarianceDistance"),
            ("simplicial", "SimplicialDistance"),
        ]
    },
    "outliers": Feature(
        estimator("hdmv.OutlierDetector", "score_samples"),
        {"IsolationForest": estimator("sklearn.ensemble.IsolationForest", "score_samples")},
        command=("outliers",),
    ),
    "K-means": Feature(
        estimator("hdmv.KMeans", "fit_predict", CLUSTERS),
        {**_peers("fit_predict", "cluster.KMeans", CLUSTERS), "faiss": _faiss_kmeans},
        DENSE,
        ("cluster", "--clusters", str(CLUSTERS)),
        loss=inertia,
    ),
    **{
        name: Feature(
            estimator(f"hdmv.covariance.{name}", None),
            {"scikit-learn": estimator(f"sklearn.covariance.{name}", None)},
        )
        for name in ("LedoitWolf", "OAS")
    },
    "sparse projection": Feature(
        estimator("hdmv.RandomProjection", _BOTH, PROJECTED, kind="sparse"),
        {
            "scikit-learn": estimator(
                "sklearn.random_projection.SparseRandomProjection",
                _BOTH,
                PROJECTED,
                dense_output=True,
            )
        },
        ("wide", "sparse"),
    ),
    "variable sample": Feature(
        estimator("hdmv.VariableSampler", _BOTH, PROJECTED), {"NumPy": _numpy_sample}, ("wide",)
    ),
    "projection": Feature(
        estimator("hdmv.RandomProjection", _BOTH, PROJECTED),
        {
            "scikit-learn": estimator(
                "sklearn.random_projection.GaussianRandomProjection", _BOTH, PROJECTED
            )
        },
        ("wide", "sparse"),
        ("project", "--components", str(PROJECTED)),
    ),
    "PCA": Feature(
        estimator("hdmv.multivariate.PCA", _BOTH, COMPONENTS),
        _peers(_BOTH, "decomposition.PCA", COMPONENTS),
        (*DENSE, "sparse"),
    ),
    "classical scaling": Feature(
        estimator("hdmv.multivariate.ClassicalMDS", _BOTH), _peers(_BOTH, "decomposition.PCA", 2)
    ),
    "correspondence": Feature(
        estimator("hdmv.multivariate.CorrespondenceAnalysis", _BOTH),
        {"NumPy": _numpy_correspondence},
        counts=True,
    ),
    "copula": Feature(
        estimator("hdmv.multivariate.GaussianCopula", _BOTH),
        {
            "scikit-learn": estimator(
                "sklearn.preprocessing.QuantileTransformer", _BOTH, output_distribution="normal"
            )
        },
    ),
    "factor analysis": Feature(*same_name("FactorAnalysis", "decomposition", None, 2)),
    "ICA": Feature(*same_name("FastICA", "decomposition", None, COMPONENTS, random_state=0)),
    "graphical lasso": Feature(*same_name("GraphicalLasso", "covariance", None)),
    "CCA": Feature(
        _cca("hdmv.multivariate"), {"scikit-learn": _cca("sklearn.cross_decomposition")}
    ),
    "LDA": Feature(*same_name("LinearDiscriminantAnalysis", "discriminant_analysis", "predict")),
    "QDA": Feature(*same_name("QuadraticDiscriminantAnalysis", "discriminant_analysis", "predict")),
    "RDA": Feature(
        estimator("hdmv.multivariate.RegularizedDiscriminantAnalysis", "predict"),
        same_name("QuadraticDiscriminantAnalysis", "discriminant_analysis", "predict")[1],
    ),
}
