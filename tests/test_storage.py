"""Reading, writing and model files, and the targets that must be refused."""

import json

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import assert_white, correlated, files_in, unreadable, with_spectrum
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from zarr.codecs import BloscCodec, ZstdCodec

import hdmv
from hdmv import IterativeWhitening, MinimalVarianceWhitening, Whitening
from hdmv.io.model_file import StreamedArray, write_model
from hdmv.io.readers import open_source


@pytest.fixture
def X():
    return correlated(1000, 6, mean=3.0, dtype=np.float32)


@pytest.fixture
def source(X, tmp_path):
    path = tmp_path / "data" / "in.zarr"
    zarr.create_array(path, data=X, chunks=(130, 4))
    return path


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.zarr"


def stored(path):
    return zarr.open_array(path, mode="r")


@pytest.mark.parametrize(
    "layout",
    [{"zarr_format": 2}, {"zarr_format": 2, "order": "F"}, {"compressors": None},
     {"compressors": BloscCodec()}, {"shards": (260, 8)}],
    ids=["v2", "v2 Fortran", "raw", "blosc", "sharded"],
)  # fmt: skip
def test_read_zarr(X, target, layout):
    # Zarr stores no chunk that holds only the fill value.
    X[130:390] = 7
    zarr.create_array(target, data=X, chunks=(130, 4), fill_value=7, **layout)
    lazy = hdmv.read(target)
    assert isinstance(lazy, da.Array)
    assert_array_equal(lazy.compute(), X, strict=True)
    assert_white(hdmv.whiten(target))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_read_npy(X, tmp_path, order, dtype):
    np.save(tmp_path / "x.npy", X.astype(dtype, order=order))
    assert_array_equal(hdmv.read(tmp_path / "x.npy").compute(), X)
    assert_white(hdmv.whiten(tmp_path / "x.npy"))


def test_missing_source_is_named_and_not_created(tmp_path):
    with pytest.raises(ValueError, match=r"absent\.zarr"):
        hdmv.read(tmp_path / "absent.zarr")
    assert not list(tmp_path.iterdir())


def test_group_names_its_arrays(X, target):
    group = zarr.create_group(target)
    group.create_array("left", data=X)
    group.create_array("right", data=X)
    with pytest.raises(ValueError, match="left"):
        hdmv.read(target)
    assert_array_equal(hdmv.read(target / "left").compute(), X)


def test_damaged_chunk_is_an_error_and_leaves_no_output(source, target):
    model = Whitening().fit(source)
    chunk = source / "c" / "5" / "0"
    chunk.write_bytes(chunk.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"in\.zarr"):
        hdmv.whiten(source, target, model=model)
    assert not target.exists()


@pytest.mark.parametrize("wrap", [np.asarray, lambda X: da.from_array(X, ((1, 0, 332, 667), 4))])
@pytest.mark.parametrize(
    "layout",
    [{}, {"chunks": (77, 6)}, {"chunks": (300, 4)}, {"chunks": (5000, 6)},
     {"chunks": (50, 3), "shards": (350, 6)}, {"chunks": (64, 2), "shards": (128, 4)}],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("compressor", [None, "zstd"])
def test_write_in_any_layout(X, target, wrap, layout, compressor):
    hdmv.write(wrap(X), target, compressor=compressor, **layout)
    assert_array_equal(stored(target)[:], X, strict=True)
    assert {name: getattr(stored(target), name) for name in layout} == layout


def test_lazy_result_into_unlike_shards(X, source, target):
    hdmv.write(hdmv.whiten(source), target, chunks=(37, 3), shards=(111, 6))
    assert_allclose(stored(target)[:], hdmv.whiten(X), atol=1e-5)


@pytest.mark.parametrize(
    ("compressor", "codecs"), [(None, []), ("zstd", [ZstdCodec]), (BloscCodec(), [BloscCodec])]
)
def test_codec_and_attributes(X, target, compressor, codecs):
    hdmv.write(X, str(target), compressor=compressor, attributes={"unit": "µV"})
    assert list(map(type, stored(target).compressors)) == codecs
    assert stored(target).attrs["unit"] == "µV"
    assert_array_equal(stored(target)[:], X)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"compressor": "rar"}, "compressor"), ({"chunks": (0, 6)}, "chunk"),
     ({"chunks": (30, 6), "shards": (100, 6)}, "shard")],
)  # fmt: skip
def test_bad_layout_is_refused_and_loses_nothing(X, target, options, cause):
    hdmv.write(X, target)
    with pytest.raises(ValueError, match=f"(?i){cause}"):
        hdmv.write(unreadable((1000, 6)), target, overwrite=True, **options)
    assert_array_equal(stored(target)[:], X)


def test_whiten_records_how_the_output_was_made(X, source, target):
    model = MinimalVarianceWhitening(k=4, form="B")
    hdmv.whiten(source, target, model=model)
    assert_allclose(stored(target)[:], clone(model).fit_transform(X), atol=1e-5)
    record = json.dumps(stored(target).attrs["hdmv"])
    for fact in ("MinimalVarianceWhitening", '"k": 4', '"form": "B"', hdmv.__version__):
        assert fact in record


@pytest.mark.parametrize("job", [hdmv.write, hdmv.whiten])
def test_existing_target_needs_overwrite(X, target, job):
    hdmv.write(X[:10, :2], target, chunks=(1, 1))
    before = files_in(target)
    with pytest.raises(FileExistsError, match="overwrite") as refusal:
        job(unreadable((100, 6)), target)
    assert isinstance(refusal.value, ValueError)
    assert files_in(target) == before
    job(X, target, overwrite=True)
    assert stored(target).shape == X.shape
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize("job", [hdmv.write, hdmv.whiten])
def test_overwrite_spares_a_folder_of_other_files(X, tmp_path, job):
    (tmp_path / "notes.txt").write_text("keep")
    with pytest.raises(ValueError, match="Zarr"):
        job(X, tmp_path, overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "keep"


def test_overwrite_spares_other_files_in_a_zarr_store(X, target):
    hdmv.write(X, target)
    (target / "c" / "notes.txt").write_text("keep")
    before = files_in(target)
    with pytest.raises(ValueError, match=r"c/notes\.txt"):
        hdmv.whiten(unreadable((100, 6)), target, overwrite=True)
    assert files_in(target) == before
    (target / "c" / "notes.txt").rename(target / ".DS_Store")
    hdmv.write(X[:5], target, overwrite=True)
    assert_array_equal(stored(target)[:], X[:5])


@pytest.mark.parametrize("name", ["out.csv", "out.npy", "out.zarr.zip"])
def test_target_named_as_another_format_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="results are Zarr"):
        hdmv.whiten(unreadable((100, 6)), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_source_that_links_into_the_target_is_refused(X, source, tmp_path):
    zarr.create_group(tmp_path / "view.zarr")
    (tmp_path / "view.zarr" / "X").symlink_to(source)
    with pytest.raises(ValueError, match="source"):
        hdmv.whiten(tmp_path / "view.zarr", source, overwrite=True)
    assert_array_equal(stored(source)[:], X)


def test_work_folder_holds_no_source_or_model(X, target):
    inside = target.with_name(".out.zarr.hdmv-partial") / "x.zarr"
    with pytest.raises(ValueError, match="overlap"):
        hdmv.whiten(X, target, save_model=inside)
    hdmv.write(X, inside)
    with pytest.raises(ValueError, match="source"):
        hdmv.whiten(inside, target)
    assert_array_equal(stored(inside)[:], X)


def test_whiten_sets_parameters_of_its_model(X):
    X[3, 1] = np.nan
    white = hdmv.whiten(X, nan_policy="omit")
    assert np.isnan(white[3]).all()
    assert_white(np.delete(white, 3, axis=0))


def test_misplaced_arguments_are_named(X):
    with pytest.raises(ValueError, match="model="):
        hdmv.whiten(X, Whitening())
    with pytest.raises(ValueError, match="path or URL"):
        hdmv.whiten(X, out=np.empty_like(X))
    with pytest.raises(ValueError, match=r"'method'.*hdmv\.Whitening"):
        hdmv.whiten(X, method="zca")


def test_failed_overwrite_keeps_the_old_output(X, target):
    model = Whitening().fit(X)
    hdmv.write(X, target)
    before = files_in(target)
    X[900, 2] = np.nan
    with pytest.raises(ValueError, match="row 900"):
        hdmv.whiten(da.from_array(X, chunks=(100, 6)), target, model=model, overwrite=True)
    assert files_in(target) == before


@pytest.mark.parametrize("where", ["same", "holds", "inside", "roundabout", "link"])
@pytest.mark.parametrize("opened", [str, stored, hdmv.read, da.from_zarr])
def test_target_that_overlaps_the_source_is_refused(source, tmp_path, where, opened):
    zarr.create_group(source.parent)
    (tmp_path / "link").symlink_to(source)
    target = {
        "same": source,
        "holds": source.parent,
        "inside": source / "c" / "out.zarr",
        "roundabout": source / ".." / "in.zarr",
        "link": tmp_path / "link",
    }[where]
    before = files_in(source.parent)
    data = opened(str(source))
    with pytest.raises(ValueError, match=r"source|input"):
        hdmv.whiten(data, target, overwrite=True)
    with pytest.raises(ValueError, match=r"source|input"):
        hdmv.write(hdmv.whiten(data)[::2] + 1, target, overwrite=True)
    assert files_in(source.parent) == before


def test_mapped_source_is_not_overwritten(X, tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, X)
    for data in (path, np.load(path, mmap_mode="r")):
        with pytest.raises(ValueError, match=r"source|input"):
            hdmv.whiten(data, path, overwrite=True)
    assert_array_equal(np.load(path), X)


def test_neighbour_with_a_longer_name_is_no_overlap(source):
    hdmv.whiten(source, f"{source}.white")
    assert_white(stored(f"{source}.white")[:])


def test_target_under_a_file_is_refused_before_reading(tmp_path):
    (tmp_path / "plain").write_text("keep")
    with pytest.raises(ValueError, match="plain"):
        hdmv.whiten(unreadable((100, 6)), tmp_path / "plain" / "out.zarr")


@pytest.mark.parametrize(
    "model",
    [
        *map(Whitening, ["zca", "pca", "cholesky", "zca-cor", "pca-cor"]),
        MinimalVarianceWhitening(k=np.int64(3), alpha=0.6, form="C", standardize=True),
        IterativeWhitening(),
        IterativeWhitening(MinimalVarianceWhitening(k=3, form="B")),
    ],
    ids=repr,
)
def test_saved_model_is_the_same_model(rng, target, model):
    X = with_spectrum([5, 3, 1, 0.5], columns=7, mean=2.0)
    rows = rng.standard_normal((20, 7))
    model = clone(model).fit(X)
    hdmv.save(model, target)
    loaded = hdmv.load(target)
    assert repr(clone(loaded)) == repr(clone(model)).replace("np.int64(3)", "3")
    assert (loaded.rank_, loaded.route_) == (model.rank_, model.route_)
    assert type(loaded.mean_) is type(loaded.eigenvalues_) is np.ndarray
    Z = model.transform(rows)
    assert_allclose(loaded.transform(rows), Z, rtol=0, atol=1e-13)
    assert_allclose(loaded.inverse_transform(Z), model.inverse_transform(Z), atol=1e-12)
    expected = clone(model).fit(np.r_[X, rows]).transform(rows)
    assert_allclose(loaded.partial_fit(rows).transform(rows), expected, atol=1e-9)


def test_loaded_model_can_try_another_k(X, target):
    hdmv.save(MinimalVarianceWhitening(k=2).fit(X), target)
    expected = MinimalVarianceWhitening(k=4).fit_transform(X)
    assert_allclose(hdmv.load(target).refit(k=4).transform(X), expected, atol=1e-6)


def test_saved_model_keeps_column_names(X, target):
    frame = pd.DataFrame(X, columns=list("abcdeµ"))
    hdmv.save(Whitening().fit(frame), target)
    assert list(hdmv.load(target).feature_names_in_) == list("abcdeµ")
    with pytest.raises(ValueError, match="µ"):
        hdmv.load(target).transform(frame.rename(columns={"µ": "u"}))


def test_model_file_holds_only_numbers_and_json(X, target):
    hdmv.save(IterativeWhitening().fit(X), target)
    members = zarr.open_group(target, mode="r").members(max_depth=None)
    kinds = {member.dtype.kind for _, member in members if isinstance(member, zarr.Array)}
    assert "f" in kinds
    assert kinds <= set("biuf")


def test_model_from_a_later_format_is_refused(X, target):
    hdmv.save(Whitening().fit(X), target)
    zarr.open_group(target).attrs["format_version"] = 999
    with pytest.raises(ValueError, match="999"):
        hdmv.load(target)


def test_model_with_lost_arrays_is_refused(X, target):
    hdmv.save(Whitening().fit(X), target)
    for path in files_in(target):
        if path.name != "zarr.json":
            path.unlink()
    with pytest.raises(ValueError, match=r"out\.zarr"):
        hdmv.load(target)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("zarr.json", lambda text: text[:50]),
        ("zarr.json", lambda text: text.replace(b'"zca"', b'"pca"')),
        ("zarr.json", lambda text: text.replace(b"format_version", b"version")),
        ("*.mean/zarr.json", lambda text: text[:50]),
        ("*.mean/c/0", lambda raw: raw[::-1]),
        ("*.mean/c/0", lambda raw: b""),
    ],
)
def test_damaged_model_is_refused(X, target, file, damage):
    hdmv.save(Whitening().fit(X), target)
    path = next(target.glob(file))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"out\.zarr is damaged"):
        hdmv.load(target)


def test_loading_opens_nothing_that_a_model_names(tmp_path, target):
    np.save(tmp_path / "x.npy", np.eye(3))
    write_model(StreamedArray(open_source(tmp_path / "x.npy"), (3, 3), None), target, False)
    with pytest.raises(ValueError, match="outside itself"):
        hdmv.load(target)


def test_save_refusals(X, target):
    with pytest.raises(ValueError, match="fit"):
        hdmv.save(Whitening(), target)
    assert not target.exists()
    hdmv.save(Whitening().fit(X), target)
    with pytest.raises(FileExistsError, match="overwrite"):
        hdmv.save(Whitening("pca").fit(X), target)
    assert hdmv.load(target).method == "zca"
    hdmv.save(Whitening("pca").fit(X), target, overwrite=True)
    assert hdmv.load(target).method == "pca"


def test_load_refuses_what_is_no_model(source, tmp_path):
    zarr.create_group(tmp_path / "group.zarr")
    for path in (source, tmp_path / "group.zarr", tmp_path / "absent"):
        with pytest.raises(ValueError, match=path.name):
            hdmv.load(path)


def test_a_model_is_never_saved_over_its_training_data(tmp_path):
    X = np.random.default_rng(0).random((50, 3))
    stored = zarr.create_array(tmp_path / "x.zarr", data=X)
    model = hdmv.Whitening().fit(tmp_path / "x.zarr")
    for each in (model, model.refit(method="pca")):
        with pytest.raises(ValueError, match="source"):
            hdmv.save(each, tmp_path / "x.zarr", overwrite=True)
    np.testing.assert_array_equal(stored[:], X)
