import errno
import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zarr

import hdmv
from hdmv.cli import commands
from hdmv.cli.main import main
from hdmv.engine.progress import watch


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        status = 0
        try:
            main(line.split())
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def data(run, rng):
    """Correlated rows, stored as in.zarr."""
    rows = rng.standard_normal((600, 6)) @ rng.standard_normal((6, 6)) + 50
    store("in.zarr", rows)
    return rows


def store(path, rows):
    zarr.create_array(path, data=rows, chunks=(len(rows) // 3 + 1, rows.shape[1]))


def read(path):
    return zarr.open_array(path, mode="r")[:]


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def eigenvalues(rows):
    """Of the covariance, largest first."""
    rows = rows.astype(np.float64)
    return np.linalg.svd(rows - rows.mean(axis=0), compute_uv=False) ** 2 / (len(rows) - 1)


def assert_white(rows, rank):
    values = eigenvalues(rows)
    tolerance = 1e-3 if rows.dtype == np.float32 else 1e-6
    np.testing.assert_allclose(values, np.arange(len(values)) < rank, rtol=0, atol=tolerance)


def assert_refused(result, cause):
    assert result.status != 0
    assert result.out == ""
    assert len(result.err.splitlines()) <= 2, result.err
    assert re.search(cause, result.err), result.err


def report_of(result):
    assert result.status == 0, result.err
    return json.loads(result.out)


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("ephys_locust", 4),
        ("nir_soil", 101),
        ("isolet", 617),
        ("musk_v2", 166),
        ("segmentation", 14),
        ("colon_alon", 61),
    ],
)
def test_real_data_come_out_white(real_data, run, name, rank):
    rows = real_data(name)
    store("real.zarr", rows)
    report = report_of(run("whiten real.zarr out.zarr --json"))
    assert (report["rank"], report["white"]) == (rank, True)
    assert read("out.zarr").shape == rows.shape
    assert_white(read("out.zarr"), rank)


@pytest.mark.parametrize("method", ["iterative", "zca", "pca", "cholesky", "zca-cor", "pca-cor"])
def test_full_methods_whiten(run, data, method):
    report = report_of(run(f"whiten in.zarr out.zarr --method {method} --json"))
    assert (report["method"], report["white"]) == (method, True)
    assert_white(read("out.zarr"), 6)


def test_k_alone_is_minimal_variance_and_the_scores_describe_the_output(run, data):
    report = report_of(run("whiten in.zarr out.zarr --k 3 --json"))
    assert (report["method"], report["k"], report["white"]) == ("minimal-variance", 3, False)
    for when, rows in [("before", data), ("after", read("out.zarr"))]:
        values = eigenvalues(rows)
        assert report[f"condition_{when}"] == pytest.approx(values[0] / values[-1])
        assert report[f"wasserstein_{when}"] == pytest.approx(np.mean((np.sqrt(values) - 1) ** 2))
    assert report["bytes_per_second"] == pytest.approx(data.nbytes / report["seconds"])


def test_options_reach_the_model(run, data):
    options = "--k 3 --alpha 0.6 --form B --standardize --seed 7 --memory 300MB --route covariance"
    assert run(f"fit in.zarr model {options}").status == 0
    expected = hdmv.MinimalVarianceWhitening(
        3, 0.6, "B", standardize=True, random_state=7, memory="300MB", route="covariance"
    )
    assert hdmv.load("model").get_params() == expected.get_params()


def test_k_sets_the_step_of_the_iterative_method(run, data):
    report = report_of(run("whiten in.zarr out.zarr --method iterative --k 3 --json"))
    assert (report["method"], report["k"]) == ("iterative", 3)
    assert_white(read("out.zarr"), 6)


def test_text_report_says_how_white(run, data):
    store("[bold]singular.zarr", np.c_[data, data[:, 0] + data[:, 1], np.full(600, 14.62)])
    text = run("whiten [bold]singular.zarr out.zarr").out
    assert "[bold]singular.zarr (600 x 8 float64" in text
    assert "6 of 8 (1 constant column, 1 eigenvalue counted as zero)" in text
    assert "0.25 is the lowest possible" in text
    assert "white in the 6 directions" in text
    assert "only partly white" in run("whiten in.zarr partly.zarr --k 2").out


@pytest.mark.parametrize("fitting", ["fit in.zarr model", "whiten in.zarr a --save-model model"])
def test_saved_model_whitens_new_rows(run, data, fitting):
    new = 2 * data[:10]
    np.save("new.npy", new)
    assert run(fitting).status == 0
    report = report_of(run("whiten new.npy out.zarr --model model --memory 100MB --json"))
    values, vectors = np.linalg.eigh(np.cov(data.T))
    expected = (new - data.mean(axis=0)) @ (vectors / np.sqrt(values)) @ vectors.T
    np.testing.assert_allclose(read("out.zarr"), expected, rtol=1e-6)
    assert "white" not in report
    assert (report["training"]["n_rows"], report["output"]["shape"]) == (600, [10, 6])


@pytest.mark.parametrize(("name", "n_codecs"), [("none", 0), ("zstd", 1), ("blosc", 1)])
def test_compressor(run, data, name, n_codecs):
    run(f"whiten in.zarr out.zarr --compressor {name}")
    codecs = zarr.open_array("out.zarr", mode="r").compressors
    assert [codec.to_dict()["name"] for codec in codecs] == [name] * n_codecs


def test_progress_goes_to_stderr_and_quiet_is_silent(run, data, monkeypatch):
    loud = run("whiten in.zarr a.zarr")
    assert "100%" in loud.err
    assert "%" not in loud.out
    assert vars(run("whiten in.zarr b.zarr --quiet")) == {"status": 0, "out": "", "err": ""}
    assert report_of(run("whiten in.zarr c.zarr --quiet --json"))["white"]
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "━" in run("whiten in.zarr d.zarr").err


def test_overwrite_replaces_the_output_and_the_model(run, data):
    run("whiten in.zarr out.zarr --save-model model --k 2")
    assert run("whiten in.zarr out.zarr --save-model model --overwrite").status == 0
    assert_white(read("out.zarr"), 6)
    assert isinstance(hdmv.load("model"), hdmv.IterativeWhitening)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("whiten in.zarr old.zarr", r"with --overwrite\."),
        ("whiten in.zarr new.zarr --save-model model", "--overwrite"),
        ("fit in.zarr model", "--overwrite"),
        ("whiten in.zarr in.zarr --overwrite", "in.zarr"),
        ("whiten in.zarr in.zarr/c/new --overwrite", "in.zarr"),
        ("whiten in.zarr . --overwrite", "in.zarr"),
        ("fit in.zarr in.zarr --overwrite", "in.zarr"),
        ("whiten in.zarr new.zarr --save-model in.zarr --overwrite", "in.zarr"),
        ("whiten in.zarr new.zarr --save-model ./new.zarr", "overlap"),
        ("whiten in.zarr new.zarr --save-model new.zarr/model", "overlap"),
        ("whiten in.zarr new/out.zarr --save-model new", "overlap"),
        ("whiten in.zarr model --model model --overwrite", "model"),
        ("whiten in.zarr model/out --model model", "model"),
        ("whiten in.zarr new.zarr --method zca --k 3", "--k cannot"),
        ("fit in.zarr new --method pca --form B", "--form cannot"),
        ("whiten in.zarr new.zarr --model model --standardize", "--standardize cannot"),
        ("whiten in.zarr new.zarr --model model --route auto", "--route cannot"),
        ("whiten in.zarr new.zarr --model model --save-model new", "--save-model cannot"),
        ("whiten in.zarr new.zarr --model old.zarr", "old.zarr"),
        ("whiten in.zarr new.zarr --model absent", "absent"),
        ("whiten absent.zarr new.zarr", "absent.zarr"),
        ("whiten in.zarr new.zarr --memory lots", "lots"),
        ("whiten in.zarr new.zarr --route scenic", "scenic"),
        ("whiten in.zarr new.zarr --nan-policy hope", "hope"),
        ("whiten in.zarr new.zarr --alpha nan", "alpha"),
        ("whiten in.zarr new.zarr --k 0", "--k"),
        ("whiten in.zarr", "OUT"),
        ("bleach in.zarr", "bleach"),
        ("demo --keep . --memory 1MB --method zca --k 2", "--k cannot"),
    ],
)
def test_mistakes_are_refused_before_any_pass(run, data, line, cause):
    run("whiten in.zarr old.zarr --save-model model")
    before, passes = files(), []
    with watch(lambda *step: passes.append(step)):
        assert_refused(run(f"{line} --quiet"), cause)
    assert passes == []
    assert files() == before


def test_model_must_be_a_whitening(run, data):
    hdmv.save(hdmv.moments(data), "moments")
    assert_refused(run("whiten in.zarr out.zarr --model moments"), "not a whitening")


def test_nan_is_located_and_nothing_is_written(run, data):
    data[431, 4] = np.nan
    store("gap.zarr", data)
    before = files()
    assert_refused(run("whiten gap.zarr out.zarr --save-model model --quiet"), "431.*4")
    assert files() == before


def test_omitted_rows_are_counted_and_stay_in_place(run, data):
    data[431, 4] = np.nan
    store("gap.zarr", data)
    assert "1 row with missing values" in run("whiten gap.zarr out.zarr --nan-policy omit").out
    assert np.isnan(read("out.zarr")[431]).all()
    assert_white(np.delete(read("out.zarr"), 431, axis=0), 6)


@pytest.mark.parametrize(
    ("failure", "cause", "status"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "No space left", 1),
        (MemoryError(), "--memory", 1),
        (KeyboardInterrupt(), "Interrupted", 130),
    ],
)
def test_failures_of_the_machine_get_a_short_message(
    run, data, monkeypatch, failure, cause, status
):
    def fail(*_, **__):
        raise failure

    monkeypatch.setattr("hdmv.estimators.jobs.fit_and_apply", fail)
    result = run("whiten in.zarr out.zarr")
    assert_refused(result, cause)
    assert result.status == status


def test_demo_whitens_a_store_larger_than_its_budget(run):
    report = report_of(run("demo --memory 8MB --keep demo --json"))
    raw, white = read("demo/raw.zarr"), read("demo/white.zarr")
    assert raw.nbytes > report["memory"] == 8_000_000
    assert report["condition_before"] == pytest.approx(1e8, rel=0.1)
    assert_white(white, raw.shape[1])
    assert report["output_eigenvalue_range"] == pytest.approx(eigenvalues(white)[[-1, 0]])
    assert_refused(run("demo --memory 8MB --keep demo"), "--overwrite")


def test_demo_cleans_up(run):
    assert not Path(report_of(run("demo --memory 8MB --json"))["input"]["path"]).parent.exists()


def test_demo_refuses_a_store_larger_than_the_disk(run, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    assert_refused(run("demo"), "disk")


def test_help_lists_every_command_with_its_whole_summary(run):
    shown = run("--help").out
    for module in Path(commands.__file__).parent.glob("[a-z]*.py"):
        assert f"\n  {module.stem} " in shown
    assert "...\n" not in shown.partition("Commands:")[2]
