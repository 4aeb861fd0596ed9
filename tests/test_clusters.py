"""Worker processes give the local result, for every route and estimator, even if one dies."""

import json
import os
import signal
import threading
import time
from operator import attrgetter

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
import zarr
from helpers import assert_white, correlated
from numpy.testing import assert_allclose

import hdmv
from hdmv.cli.main import main
from hdmv.engine.cluster import LOOPBACK, local_cluster
from hdmv.engine.plan import Job
from hdmv.engine.progress import watch
from hdmv.engine.routes import ROUTES

distributed = pytest.importorskip("distributed")

TALL = correlated(3000, 8, mean=3.0)
WIDE = np.random.default_rng(0).standard_normal((24, 3000))
WORKER_MEMORY = 2_000_000_000
SHARED = {"memory": "200kB", "random_state": 0}


def case(name, method, data="tall", **parameters):
    label = "-".join([name, *(str(value) for value in parameters.values())])
    return pytest.param(name, method, data, parameters, id=label)


CASES = [
    case("Whitening", "transform"),
    case("IterativeWhitening", "transform"),
    case("MinimalVarianceWhitening", "transform"),
    case("SimplicialWhitening", "transform"),
    case("Whitening", "transform", "wide", route="gram"),
    case("MahalanobisDistance", "distance", "wide", route="gram"),
    *(
        case("MinimalVarianceWhitening", "transform", k=2, route=route, memory="20MB")
        for route in ("matrix-free", "projection", "sample", "marchenko-pastur")
    ),
    case("MinimalVarianceDistance", "distance", k=2, route="matrix-free", memory="20MB"),
    case("MinimalVarianceScaler", "transform"),
    case("MahalanobisDistance", "distance"),
    case("MinimalVarianceDistance", "distance"),
    case("WhiteningDistance", "distance"),
    case("SimplicialDistance", "distance"),
    case("SimplicialDistance", "distance", delta=1.0, n_simplices=50, memory="20MB"),
    case("OutlierDetector", "score_samples", memory="2MB"),
    case("KMeans", "predict", n_clusters=2, memory="2MB"),
    case("RandomProjection", "transform", n_components=3),
    case("VariableSampler", "transform", n_components=3),
    case("multivariate.PCA", "transform", n_components=3),
    case("multivariate.ClassicalMDS", "transform"),
    case("multivariate.FactorAnalysis", "transform", n_components=2),
    case("multivariate.FastICA", "transform", "counts", n_components=2, memory="2MB"),
    case("multivariate.GraphicalLasso", "mahalanobis"),
    case("multivariate.GaussianCopula", "transform", memory="20MB"),
    case("multivariate.CorrespondenceAnalysis", "transform", "counts"),
    case("multivariate.CCA", "transform", n_components=1),
    case("multivariate.LinearDiscriminantAnalysis", "predict_proba"),
    case("multivariate.QuadraticDiscriminantAnalysis", "predict_proba"),
    case("multivariate.RegularizedDiscriminantAnalysis", "predict_proba"),
]


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(2, threads_per_worker=1, memory_limit=WORKER_MEMORY) as started:
        yield started


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as connected:
        connected.wait_for_workers(2, timeout=60)
        yield connected


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    zarr.create_array(folder / "tall", data=TALL, chunks=(250, 8))
    zarr.create_array(folder / "wide", data=WIDE, chunks=(8, 250))
    counts = np.random.default_rng(0).exponential([90, 40, 9, 4], (len(TALL), 4)).round() + 1
    zarr.create_array(folder / "counts", data=counts, chunks=(250, 4))
    zarr.create_array(folder / "labels", data=(TALL[:, 0] > 3).astype(int), chunks=(700,))
    return folder


def outcome(name, method, path, parameters):
    kind = attrgetter(name)(hdmv)
    shared = {key: value for key, value in SHARED.items() if key in kind._get_param_names()}
    if path.name == "wide":
        shared["memory"] = "1MB"
    model = kind(**shared | parameters)
    labels = path.with_name("labels") if name.endswith(("CCA", "DiscriminantAnalysis")) else None
    return np.asarray(getattr(model.fit(path, labels), method)(path))


def tasks_run(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


@pytest.mark.parametrize(("name", "method", "data", "parameters"), CASES)
def test_cluster_gives_the_local_result(client, stores, name, method, data, parameters):
    with dask.config.set(scheduler="threads", num_workers=1):
        expected = outcome(name, method, stores / data, parameters)
    before = tasks_run(client)
    assert_allclose(outcome(name, method, stores / data, parameters), expected, atol=1e-8)
    assert tasks_run(client) > before


def test_every_route_and_estimator_has_a_case():
    names = {*hdmv.__all__, *(f"multivariate.{name}" for name in hdmv.multivariate.__all__)}
    estimators = {name for name in names if hasattr(attrgetter(name)(hdmv), "fit")}
    assert estimators == {each.values[0] for each in CASES}
    assert {each.values[3].get("route", "covariance") for each in CASES} == set(ROUTES)


def test_plans_use_the_limits_of_a_worker(client):
    assert Job.of() == Job(WORKER_MEMORY // 2, threads=1)


def test_data_in_memory_stay_on_the_client(client, tmp_path):
    before = tasks_run(client)
    assert_white(hdmv.whiten(TALL))
    hdmv.whiten(TALL, tmp_path / "out.zarr")
    assert tasks_run(client) == before


def test_matrix_travels_once_and_rows_never(client, tmp_path, monkeypatch):
    rows = correlated(4000, 200)
    zarr.create_array(tmp_path / "in.zarr", data=rows, chunks=(100, 200))
    model = hdmv.Whitening().fit(rows).set_params(memory="2MB")

    def refuse(*_):
        raise AssertionError("the client read rows")

    def transfers():
        logs = client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
        return [key for log in logs.values() for entry in log for key in entry["keys"]]

    monkeypatch.setattr("hdmv.io.chunk_files.ChunkFiles.read", refuse)
    before, reports = transfers(), []
    with watch(lambda *report: reports.append(report)):
        hdmv.whiten(tmp_path / "in.zarr", tmp_path / "out.zarr", model)
    moved = [str(key) for key in transfers() if key not in before]
    assert sum(key.startswith("step-") for key in moved) <= 1
    assert all(key.startswith(("step-", "('hdmv-write")) for key in moved)
    written = zarr.open_array(tmp_path / "out.zarr")
    assert written.nchunks >= 20
    assert_white(written[:])
    assert reports[0][1] < reports[-1][1] == reports[-1][2]


def test_errors_of_the_data_reach_the_user(client, tmp_path):
    rows = TALL.copy()
    rows[2900, 3] = np.nan
    with pytest.raises(ValueError, match="row 2900, column 3"):
        hdmv.whiten(da.from_array(rows, (500, 8)), tmp_path / "out.zarr")
    assert not list(tmp_path.iterdir())


def test_worker_that_cannot_see_the_source_says_so(client, tmp_path):
    zarr.create_array(tmp_path / "in.zarr", data=TALL, chunks=(100, 8), shards=(500, 8))
    lazy = hdmv.whiten(tmp_path / "in.zarr")
    (tmp_path / "in.zarr").rename(tmp_path / "elsewhere")
    with pytest.raises(OSError, match="does not share"):
        lazy.compute()


def test_scheduler_option(cluster, client, stores, tmp_path, capsys):
    before = tasks_run(client)
    with dask.config.set(scheduler="threads"):
        address = cluster.scheduler_address
        main(["whiten", str(stores / "tall"), str(tmp_path / "out"), "--scheduler", address])
    assert "Writing: 100%" in capsys.readouterr().err
    assert tasks_run(client) > before
    assert_white(zarr.open_array(tmp_path / "out")[:])


def test_cluster_listens_on_loopback_alone(client):
    processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
    sockets = [each for process in processes for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {LOOPBACK}


@pytest.mark.parametrize("during", ["Fitting", "Writing"])
def test_worker_killed_in_mid_run(client, stores, tmp_path, during):
    def slow(block):
        time.sleep(0.1)
        return block

    victim, killed = next(iter(client.run(os.getpid).values())), threading.Event()

    def kill(label, done, total):
        if label == during and 2 < done < total and not killed.is_set():
            os.kill(victim, signal.SIGKILL)
            killed.set()

    rows = da.from_zarr(str(stores / "tall"), chunks=(125, 8)).map_blocks(slow, dtype=float)
    with watch(kill):
        hdmv.whiten(rows, tmp_path / "out.zarr", hdmv.Whitening(memory="60kB"))
    assert killed.is_set()
    expected = hdmv.Whitening().fit_transform(TALL)
    assert_allclose(zarr.open_array(tmp_path / "out.zarr")[:], expected, atol=1e-10)


def test_workers_option(stores, tmp_path, capsys):
    main(["whiten", str(stores / "tall"), str(tmp_path / "out"), "--workers", "1", "--json"])
    printed = capsys.readouterr()
    assert json.loads(printed.out)["white"]
    assert printed.err.splitlines()[-1] == "Writing: 100%"
    assert_white(zarr.open_array(tmp_path / "out")[:])
