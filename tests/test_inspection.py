import json

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from helpers import correlated
from sklearn.datasets import load_digits, make_blobs

import hdmv
from hdmv.cli.main import main

MARKUP = r"[red]$\frac$"


@pytest.fixture
def frame():
    frame = pd.DataFrame(correlated(400, 4) * [1, 1e3, 1, 1e-3], columns=["a", "b", "c", MARKUP])
    frame["sum"], frame["flat"] = frame.a + 2e-3 * frame.b, 14.62
    frame.loc[[3, 8], "c"], frame.loc[9, "a"] = np.nan, np.inf
    return frame


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Run a command line in an empty folder, and give what it prints."""
    monkeypatch.chdir(tmp_path)

    def command(line):
        main(line.split())
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in line else out

    return command


def test_faults_are_named(frame):
    found = hdmv.inspect(frame)
    assert (found.missing, found.infinite, found.n_complete) == ({"c": 2}, {"a": 1}, 397)
    assert (found.constant, found.dependent, found.rank) == (["flat"], {"sum": ["a", "b"]}, 4)
    assert "--nan-policy omit" in repr(found) and "--standardize" in repr(found)
    with pytest.raises(ValueError, match="row 3"):
        hdmv.inspect(frame, nan_policy="raise")


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, da.from_array])
def test_scores_are_those_of_the_whitened_data(form):
    X = load_digits().data
    found = hdmv.inspect(form(X))
    assert (found.rank, found.constant, found.route) == (61, [0, 32, 39], "covariance")
    eigenvalues = np.linalg.eigvalsh(np.cov(X.T))[3:]
    assert found.condition == pytest.approx(eigenvalues[-1] / eigenvalues[0])
    after = np.linalg.eigvalsh(np.cov(hdmv.MinimalVarianceWhitening(4).fit_transform(X).T))
    assert found.scores[4] == pytest.approx(np.mean((np.sqrt(after.clip(0)) - 1) ** 2), rel=1e-6)
    assert found.scores_standardized[3] == pytest.approx(0.122, abs=5e-4)


def test_wide_and_estimated_routes(rng):
    X = rng.standard_normal((30, 700))
    X[:, 5], X[2, 9] = 1, np.nan
    found = hdmv.inspect(X)
    assert (found.route, found.rank, found.constant, found.missing) == ("gram", 28, [5], {9: 1})
    assert found.dependent is None
    estimated = hdmv.inspect(correlated(300, 40), route="matrix-free")
    assert estimated.rank is None and list(estimated.scores) == [5]
    for each in found, estimated:
        assert len(hdmv.plots.overview(each).axes) == 4


def test_data_that_cannot_be_whitened_still_get_a_report(frame):
    found = hdmv.inspect(frame.assign(c=np.nan))
    assert found.missing == {"c": 400} and "no rows" in found.problem
    assert "'c'" in found.recommendation[0]
    assert "no variance" in hdmv.inspect(np.ones((5, 2))).problem
    assert "memory" in hdmv.inspect(np.eye(50, 3000), memory="300kB").problem


def test_plots_draw_the_data(frame):
    from matplotlib.figure import Figure

    X = correlated(3000, 5)
    model = hdmv.Whitening().fit(X)
    ax = hdmv.plots.spectrum(model, Figure().subplots())
    np.testing.assert_allclose(ax.lines[0].get_ydata(), np.geomspace(1, 0.01, 5))
    for rows in None, X[:2000]:
        before, after = hdmv.plots.correlations(model, rows, Figure().subplots(1, 2))
        np.testing.assert_allclose(before.images[0].get_array(), np.corrcoef(X.T), atol=0.05)
        np.testing.assert_allclose(after.images[0].get_array(), np.eye(5), atol=0.05)
    ax = hdmv.plots.score_by_k(model, Figure().subplots())
    assert ax.lines[0].get_ydata()[4] == pytest.approx(0, abs=1e-12)
    for measure in hdmv.MinimalVarianceDistance(), hdmv.OutlierDetector():
        ax = hdmv.plots.distance_histogram(measure.fit(X), X, Figure().subplots())
        bars, law = ax.patches[0].get_data().values, ax.lines[-1].get_ydata()
        assert np.abs(bars.cumsum() - law.cumsum()).max() < 0.03


def test_inspect_command_keeps_names_as_text(command, frame, tmp_path):
    frame.to_csv("in.csv", index=False)
    assert repr(MARKUP) in command("inspect in.csv --plot out.svg")
    assert MARKUP in (tmp_path / "out.svg").read_text()
    assert command("inspect in.csv --json")["dependent"] == {"sum": ["a", "b"]}
    with pytest.raises(SystemExit):
        command("inspect in.csv --plot out.svg")


def test_outliers_command_writes_scores_and_flags(command, frame):
    frame = frame.drop(columns="sum")
    frame.loc[77, MARKUP] = 0.05
    frame.to_csv("in.csv", index=False)
    found = command("outliers in.csv out --nan-policy omit --save-model m --json")
    model, stored = hdmv.OutlierDetector(nan_policy="omit").fit(frame), zarr.open_array("out")
    np.testing.assert_allclose(stored[:, 0], -model.score_samples(frame))
    np.testing.assert_array_equal(stored[:, 1], model.predict(frame).map({-1: 1, 1: 0}))
    assert stored.attrs["hdmv"]["settings"]["columns"] == ["score", "flag"]
    assert (found["n_flagged"], found["n_omitted"]) == (np.nansum(stored[:, 1]), 3)
    assert found["worst"][0]["row"] == 77 and found["worst"][0]["drivers"][0]["column"] == MARKUP
    assert repr(MARKUP) in command("outliers in.csv again --model m")
    np.testing.assert_array_equal(zarr.open_array("again")[:], stored[:])


@pytest.mark.filterwarnings("ignore:Consolidated")
@pytest.mark.parametrize(
    "source", ["cube.npy --feature-axis 0", "cube --feature-axis band", "set --key u,v"]
)
def test_outliers_command_finds_the_pixel_in_a_cube(source, command, rng):
    cube = rng.standard_normal((2, 20, 30))
    cube[1, 7, 9] = 30
    np.save("cube.npy", cube)
    xr.DataArray(cube, dims=["band", "y", "x"], name="light").to_zarr("cube")
    xr.Dataset({"u": (["y", "x"], cube[0]), "v": (["y", "x"], cube[1])}).to_zarr("set")
    found = command(f"outliers {source} out --contamination 0.01 --json")
    assert found["n_flagged"] == 6 and found["worst"][0]["position"] == [7, 9]


@pytest.mark.parametrize("options", ["", "--k 2"])
def test_cluster_command_writes_labels(options, command):
    X, y = make_blobs(600, 4, centers=3, random_state=1)
    np.save("in.npy", X)
    found = command(f"cluster in.npy out --clusters 3 --save-model m --json {options}")
    assert found["sizes"] == [200] * 3 and hdmv.purity(y, zarr.open_array("out")[:]) == 1
    command("cluster in.npy again --model m")
    np.testing.assert_array_equal(zarr.open_array("again")[:], zarr.open_array("out")[:])
