"""Compare ways to scale columns before outlier detection and before PCA (thesis 5.3.4, 5.3.5)."""

import numpy as np
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import hdmv

SCALINGS = {
    "none": FunctionTransformer(),
    "standardised": StandardScaler(),
    "minimal-variance scales": hdmv.MinimalVarianceScaler(k=3),
    "minimal-variance whitening": hdmv.MinimalVarianceWhitening(k=3),
}
DATA = {
    "iris": load_iris(return_X_y=True),
    "wine": load_wine(return_X_y=True),
    "cancer": load_breast_cancer(return_X_y=True),
}


def outlier_score(scaling, X, y):
    """Thin class 0 to five rows, and look for them by the distance to the tenth neighbour."""
    kept = np.union1d(np.flatnonzero(y), np.flatnonzero(y == 0)[:5])
    neighbours = NearestNeighbors(n_neighbors=10).fit(scaling.fit_transform(X[kept]))
    return roc_auc_score(y[kept] == 0, neighbours.kneighbors()[0][:, -1])


def pca_score(scaling, X, y):
    """See how well K-means finds the classes in the first two principal components."""
    components = PCA(2).fit_transform(scaling.fit_transform(X))
    return adjusted_rand_score(y, hdmv.KMeans(y.max() + 1).fit_predict(components))


for title, score in ("Outliers: ROC AUC", outlier_score), ("PCA: adjusted Rand", pca_score):
    print(f"\n{title:28}", *(f"{name:>7}" for name in DATA))
    for name, scaling in SCALINGS.items():
        print(f"  {name:26}", *(f"{score(scaling, X, y):7.3f}" for X, y in DATA.values()))
