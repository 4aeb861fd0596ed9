"""Whatever stops a run, the source and the old result are intact and the run can be resumed."""

import errno
import itertools
import os
import threading
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from faults import MEMORY, bucket, killed, s3_options  # noqa: F401
from helpers import correlated, files_in
from numpy.testing import assert_allclose, assert_array_equal

import hdmv
from hdmv.cli.main import main
from hdmv.engine.progress import watch
from hdmv.io import chunk_files, locks
from hdmv.io.folders import Folder
from hdmv.io.stores import open_store
from hdmv.io.writer import BlockWriter

X = correlated(6000, 6, mean=3.0)
OLD = np.arange(12.0).reshape(4, 3)


def model(**parameters):
    return hdmv.Whitening(memory=MEMORY, **parameters)


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(num_workers=1):
        yield


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "data" / "in.zarr"
    zarr.create_array(path, data=X, chunks=(500, 6))
    return path


@pytest.fixture
def expected(source):
    return np.asarray(hdmv.whiten(source, model=model()))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results" / "out.zarr"


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path):
    """A folder for targets, and the options that reach it."""
    if request.param == "local":
        return SimpleNamespace(folder=str(tmp_path / "results"), options=None)
    folder, options = map(request.getfixturevalue, ["bucket", "s3_options"])
    return SimpleNamespace(folder=folder, options=options)


@pytest.fixture
def written(monkeypatch):
    """The blocks that this process writes. Setting `fault` makes the fourth fail with it."""
    record, write = SimpleNamespace(blocks=[], fault=None), BlockWriter.write

    def recording(self, index, values):
        if record.fault and len(record.blocks) >= 3:
            raise record.fault
        record.blocks.append(index)
        return write(self, index, values)

    monkeypatch.setattr(BlockWriter, "write", recording)
    return record


def interrupt(written, job, *arguments, **keywords):
    written.blocks.clear()
    written.fault = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        job(*arguments, **keywords)
    written.fault, done, written.blocks = None, written.blocks, []
    return done


def shown(target, options=None):
    """What plain Zarr sees at a target."""
    try:
        return zarr.open(open_store(target, options), mode="r")[:]
    except FileNotFoundError:
        return None


def resumed(*arguments, **keywords):
    """Resume a whitening, and give the labels of its passes."""
    passes = set()
    with watch(lambda label, *_: passes.add(label)):
        hdmv.whiten(*arguments, resume=True, **keywords)
    return passes


def assert_nothing_else(place, *names):
    found = Folder.at(place.folder, place.options).sizes()
    assert {key.split("/")[0] for key in found} == set(names)
    assert not [key for key in found if "partial" in key]


@pytest.mark.parametrize(("point", "has_old"), [("fit", True), ("write", False), ("write", True)])
def test_kill_and_resume(source, expected, place, written, point, has_old):
    out, saved = f"{place.folder}/out.zarr", f"{place.folder}/model.zarr"
    keywords = {"save_model": saved, "storage_options": place.options}
    if has_old:
        hdmv.write(OLD, out, chunks=(1, 3), storage_options=place.options)
    before = files_in(source)
    assert killed(point, 4, source, out, model(), has_old, **keywords)
    assert_array_equal(shown(out, place.options), OLD if has_old else None)
    written.blocks.clear()
    passes = resumed(source, out, model(), **keywords)
    assert ("Fitting" in passes) == (point == "fit")
    result = zarr.open(open_store(out, place.options), mode="r")
    assert len(written.blocks) <= result.nchunks - (2 if point == "write" else 0)
    assert len(Folder.at(out, place.options).sizes()) == result.nchunks + 1
    assert_array_equal(result[:], expected)
    assert_allclose(hdmv.load(saved, storage_options=place.options).transform(X), expected)
    assert_nothing_else(place, "out.zarr", "model.zarr")
    assert files_in(source) == before


def kill_at_each_step_of_the_finish(source, expected, place, written, point, save):
    out, saved = f"{place.folder}/out.zarr", f"{place.folder}/model.zarr"
    keywords = {"save_model": saved if save else None, "storage_options": place.options}
    before, seen = files_in(source), set()
    for step in itertools.count(1):
        hdmv.write(OLD, out, True, storage_options=place.options)
        if save:
            hdmv.save(model().fit(OLD), saved, True, storage_options=place.options)
        if not killed(point, step, source, out, model(), True, **keywords):
            break
        visible = shown(out, place.options)
        seen.add(None if visible is None else len(visible))
        if visible is not None:
            assert_array_equal(visible, OLD if len(visible) == len(OLD) else expected)
        written.blocks.clear()
        passes = resumed(source, out, model(), **keywords)
        assert not written.blocks
        assert not (save and "Fitting" in passes)
        assert_array_equal(shown(out, place.options), expected)
        if save:
            assert hdmv.load(saved, storage_options=place.options).n_features_in_ == 6
        assert_nothing_else(place, "out.zarr", *["model.zarr"] * save)
    assert files_in(source) == before
    return seen


def test_kill_in_the_finish(source, expected, place, written):
    save = place.options is None
    seen = kill_at_each_step_of_the_finish(source, expected, place, written, "finish", save)
    assert seen - {None} == {len(OLD), len(X)}
    if os.uname().sysname == "Linux":
        assert None not in seen


def test_kill_where_folders_cannot_be_swapped(source, expected, out, written):
    place = SimpleNamespace(folder=str(out.parent), options=None)
    seen = kill_at_each_step_of_the_finish(source, expected, place, written, "renames", False)
    assert seen == {len(OLD), None, len(X)}


def test_resume_refuses_other_settings_and_keeps_the_work(source, expected, out, written):
    done = interrupt(written, hdmv.whiten, source, out, model())
    with pytest.raises(ValueError, match=r"settings have changed \(method\)"):
        resumed(source, out, model(method="pca"))
    with pytest.raises(ValueError, match="compressor"):
        resumed(source, out, model(), compressor="zstd")
    with pytest.raises(ValueError, match="model or the settings"):
        resumed(source, out, model().fit(X[:100]))
    assert "Fitting" not in resumed(source, out, model())
    assert not set(done) & set(written.blocks)
    assert_array_equal(shown(out), expected)


def test_resume_refuses_a_changed_source_and_a_new_run_starts_again(source, out, written):
    interrupt(written, hdmv.whiten, source, out, model())
    zarr.open_array(source)[5999, 0] = 100
    with pytest.raises(ValueError, match="source has changed"):
        resumed(source, out, model())
    hdmv.whiten(source, out, model())
    assert_allclose(shown(out), model().fit_transform(shown(source)), atol=1e-10)
    assert list(out.parent.iterdir()) == [out]


def test_resume_with_other_memory_keeps_the_blocks(source, expected, out, written):
    done = interrupt(written, hdmv.whiten, source, out, model())
    assert "Fitting" not in resumed(source, out, hdmv.Whitening())
    assert len(done) + len(written.blocks) == zarr.open_array(out).nchunks
    assert_allclose(shown(out), expected, atol=1e-12)


def test_resume_with_nothing_to_resume(source, expected, out, written):
    resumed(source, out, model())
    written.blocks.clear()
    resumed(source, out, model())
    assert not written.blocks
    with pytest.raises(FileExistsError, match="overwrite"):
        resumed(source, out, model(method="pca"))
    assert_array_equal(shown(out), expected)


@pytest.mark.parametrize(
    "layout", [{}, {"compressor": "zstd"}, {"chunks": (100, 3), "shards": (200, 6)}], ids=str
)
def test_write_resumes_a_lazy_result(source, out, written, layout):
    def lazy(factor):
        return factor * model().fit(source).transform(source)

    done = interrupt(written, hdmv.write, lazy(2), out, **layout)
    with pytest.raises(ValueError, match="changed"):
        hdmv.write(lazy(3), out, resume=True, **layout)
    hdmv.write(lazy(2), out, resume=True, **layout)
    assert not set(done) & set(written.blocks)
    assert_array_equal(shown(out), lazy(2).compute())


@pytest.mark.parametrize("wrap", [np.asarray, lambda X: da.from_array(X, (500, 6))])
def test_data_in_memory_are_compared_with_every_finished_block(out, written, wrap):
    done = interrupt(written, hdmv.write, wrap(X), out, chunks=(500, 6), memory=MEMORY)
    changed = X.copy()
    changed[sorted(done)[1][0] * 500 + 7] += 1
    with pytest.raises(ValueError, match="changed"):
        hdmv.write(wrap(changed), out, resume=True, chunks=(500, 6), memory=MEMORY)
    hdmv.write(wrap(X), out, resume=True, chunks=(500, 6), memory=MEMORY)
    assert_array_equal(shown(out), X)


def test_chunk_cut_short_by_a_power_failure_is_written_again(source, expected, out, written):
    interrupt(written, hdmv.whiten, source, out, model())
    next(out.parent.glob(".*/new-*/c/*/0")).write_bytes(b"\0" * 4096)
    resumed(source, out, model())
    assert_array_equal(shown(out), expected)


def command(capsys, *words):
    try:
        main(["whiten", *map(str, words), "--memory", MEMORY, "--quiet"])
    except SystemExit as stop:
        return stop.code, capsys.readouterr().err
    return 0, capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        (KeyboardInterrupt(), 130, "Interrupted"),
        (OSError(errno.ENOSPC, "No space left on device"), 1, "No space left"),
    ],
)
def test_fault_in_mid_chunk_gets_a_short_message(
    source, expected, out, capsys, monkeypatch, fault, status, cause
):
    hdmv.write(OLD, out)
    calls, write_file = itertools.count(), chunk_files.write_file

    def failing(path, values):
        if next(calls) < 3:
            return write_file(path, values)
        path.write_bytes(b"half")
        raise fault

    with monkeypatch.context() as patch:
        patch.setattr(chunk_files, "write_file", failing)
        code, message = command(capsys, source, out, "--overwrite")
    assert (code, len(message.strip().splitlines())) == (status, 2)
    assert cause in message
    assert message.endswith("continue with --resume.\n")
    assert_array_equal(shown(out), OLD)
    assert command(capsys, source, out, "--resume") == (0, "")
    assert_allclose(shown(out), expected, atol=1e-9)


@pytest.mark.parametrize("is_fitted", [False, True])
def test_corrupt_chunk_can_be_repaired_and_resumed(source, expected, out, capsys, is_fitted):
    options = []
    if is_fitted:
        options = ["--model", source.with_name("model.zarr")]
        model().fit(source).save(options[1])
    chunk = source / "c" / "6" / "0"
    whole = chunk.read_bytes()
    chunk.write_bytes(whole[:100])
    code, message = command(capsys, source, out, *options)
    assert code == 1
    assert "corrupt" in message
    assert len(message.splitlines()) <= 2
    assert shown(out) is None
    chunk.write_bytes(whole)
    assert command(capsys, source, out, *options, "--resume") == (0, "")
    assert_allclose(shown(out), expected, atol=1e-9)


@pytest.mark.parametrize(
    "words",
    ["whiten --route gram", "whiten --k 2 --route matrix-free", "distance", "outliers",
     "cluster --clusters 2", "project --components 3"],
)  # fmt: skip
def test_every_command_resumes(tmp_path, written, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hdmv.engine.plan.BLOCK_BYTES", 1)
    shape, chunks = ((24, 3000), (24, 250)) if "gram" in words else ((6000, 6), (500, 6))
    rows = np.random.default_rng(0).standard_normal(shape)
    zarr.create_array("in.zarr", data=rows, chunks=chunks)
    line = [*words.split(), "in.zarr"]
    main([*line, "whole.zarr"])
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("hdmv.estimators.jobs.save_for", raise_interrupt)
        main([*line, "out.zarr", "--save-model", "model.zarr"])
    assert shown("out.zarr") is None
    written.blocks.clear()
    capsys.readouterr()
    main([*line, "out.zarr", "--save-model", "model.zarr", "--resume"])
    assert "Resuming with the earlier fit" in capsys.readouterr().err
    assert not written.blocks
    assert_array_equal(shown("out.zarr"), shown("whole.zarr"))
    assert hdmv.load("model.zarr").n_features_in_ == shape[1]


def raise_interrupt(*_):
    raise KeyboardInterrupt


def paused_write(out, options):
    """Start writing ones in a thread that waits in its first block until it is let go."""
    run = SimpleNamespace(started=threading.Event(), go=threading.Event(), error=None)

    def wait(block):
        run.started.set()
        run.go.wait(30)
        return block

    def write():
        ones = da.ones((40, 2), chunks=10).map_blocks(wait, meta=np.empty((0, 0)))
        try:
            hdmv.write(ones, out, storage_options=options)
        except OSError as error:
            run.error = error

    run.thread = threading.Thread(target=write)
    run.thread.start()
    assert run.started.wait(30)
    return run


def test_second_run_on_a_target_is_refused(place):
    out = f"{place.folder}/out.zarr"
    first = paused_write(out, place.options)
    try:
        for resume in (False, True):
            with pytest.raises(ValueError, match="Another run"):
                hdmv.write(OLD, out, True, resume=resume, storage_options=place.options)
    finally:
        first.go.set()
        first.thread.join()
    assert_array_equal(shown(out, place.options), np.ones((40, 2)))
    assert_nothing_else(place, "out.zarr")


def test_run_whose_lease_has_lapsed_cannot_write(bucket, s3_options, monkeypatch):  # noqa: F811
    out = f"{bucket}/out.zarr"
    first = paused_write(out, s3_options)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0)
    try:
        hdmv.write(da.zeros((40, 2), chunks=10), out, storage_options=s3_options)
    finally:
        first.go.set()
        first.thread.join()
    assert "taken over" in str(first.error)
    assert_array_equal(shown(out, s3_options), np.zeros((40, 2)))
