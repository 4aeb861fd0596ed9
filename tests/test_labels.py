"""Results keep the shape and labels of cubes, DataFrames and xarray objects."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from helpers import correlated, unreadable
from numpy.testing import assert_allclose, assert_array_equal

import hdmv
from hdmv.cli.main import main
from hdmv.io.readers import open_source

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
X = correlated(210, 4, mean=2.0)
NAMES = list("abcd")
CUBE = X.reshape(5, 6, 7, 4)
VALUES, VECTORS = np.linalg.eigh(np.cov(X, rowvar=False))
WHITE = (X - X.mean(axis=0)) @ (VECTORS / np.sqrt(VALUES)) @ VECTORS.T
DISTANCES = np.linalg.norm(WHITE, axis=1)
FRAME = pd.DataFrame(X, pd.date_range("2020", periods=210, name="day"), NAMES)
ARRAY = xr.DataArray(
    CUBE,
    {
        "time": pd.date_range("2020", periods=5),
        "y": ("y", np.arange(6.0), {"units": "m"}),
        "band": np.array(NAMES, object),
        "height": (("y", "x"), np.arange(42).reshape(6, 7)),
        "run": 3,
    },
    ("time", "y", "x", "band"),
    "light",
    {"units": "W"},
)
WHITE_ARRAY = ARRAY.copy(data=WHITE.reshape(CUBE.shape))


def zca(data, **options):
    return hdmv.Whitening(**options).fit_transform(data)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("kind", ["numpy", "dask", "zarr", "npy"])
def test_cubes_come_back_in_their_shape(kind, axis, tmp_path, rng):
    cube = data = np.moveaxis(CUBE, -1, axis)
    if kind == "dask":
        data = da.from_array(cube, chunks=(2, 3, 4, 3))
    elif kind == "zarr":
        data = zarr.create_array(tmp_path / "c.zarr", data=cube, chunks=(1, 3, 4, 3))
    elif kind == "npy":
        np.save(data := tmp_path / "c.npy", cube)
    source = open_source(data, feature_axis=axis)
    for start, stop in np.sort(rng.integers(0, 211, (8, 2))):
        assert_array_equal(source.read(slice(start, stop), slice(1, 3)), X[start:stop, 1:3])
    white = zca(source)
    assert isinstance(white, np.ndarray if kind == "numpy" else da.Array)
    assert_allclose(white, np.moveaxis(WHITE.reshape(CUBE.shape), -1, axis), 0, 1e-9)
    distances = hdmv.MahalanobisDistance(ddof=1).fit(source).distance(source)
    assert_allclose(distances, DISTANCES.reshape(5, 6, 7))


@pytest.mark.parametrize("n_rows", [1, 5, 20, 100])
def test_lazy_results_are_shaped_without_joining_blocks(n_rows):
    shaped = open_source(CUBE).restore(da.from_array(X, chunks=(n_rows, 3)))
    assert np.prod(shaped.chunksize[:3]) <= n_rows
    assert_array_equal(shaped, CUBE)


def test_options_given_to_read_carry_through(tmp_path):
    zarr.create_array(tmp_path / "t.zarr", data=np.vstack([X.T, X.T[:1] ** 2]))
    lazy = hdmv.read(tmp_path / "t.zarr", feature_axis=0, columns="0:4")
    assert_array_equal(lazy, X.T)
    assert_allclose(hdmv.whiten(lazy, tmp_path / "o.zarr", hdmv.Whitening()), WHITE.T, 0, 1e-9)


def test_masked_values_in_a_cube_are_missing():
    cube = np.ma.masked_equal(np.arange(24).reshape(2, 3, 4), 22)
    rows = open_source(cube, feature_axis=1).read(slice(1, 8))
    assert np.argwhere(np.isnan(rows)).tolist() == [[5, 2]]


def test_frames_keep_their_labels_and_match_by_name():
    model, expected = hdmv.Whitening().fit(FRAME), pd.DataFrame(WHITE, FRAME.index, NAMES)
    shuffled = FRAME[list("dbca")].assign(note="text")
    pd.testing.assert_frame_equal(model.transform(shuffled), expected)
    pd.testing.assert_frame_equal(model.inverse_transform(expected), FRAME)
    distances = hdmv.MahalanobisDistance(ddof=1).fit(FRAME).distance(shuffled)
    pd.testing.assert_series_equal(distances, pd.Series(DISTANCES, FRAME.index))
    assert list(zca(FRAME, method="pca").columns) == ["pc0", "pc1", "pc2", "pc3"]
    with pytest.raises(ValueError, match="lack 'b'"):
        model.transform(FRAME.drop(columns="b"))


def test_numbers_as_column_labels_are_matched_too():
    frame = FRAME.set_axis([400, 410, 420, 430], axis=1)
    white = hdmv.Whitening().fit(frame).transform(frame.iloc[:, ::-1])
    pd.testing.assert_frame_equal(white, pd.DataFrame(WHITE, frame.index, frame.columns))


@pytest.mark.parametrize("dtype", ["Int64", "Float64", "int64[pyarrow]", object])
def test_nullable_columns_give_missing_values(dtype):
    frame = (FRAME * 100).round().astype(int).astype({"b": dtype})
    expected = zca(frame.to_numpy(float)[1:])
    frame.iloc[0, 1] = pd.NA
    with pytest.raises(ValueError, match=r"row 0, column 1 \('b'\)"):
        zca(frame)
    white = zca(frame, nan_policy="omit").to_numpy()
    assert np.isnan(white[0]).all()
    assert_allclose(white[1:], expected, 0, 1e-9)


@pytest.mark.parametrize("column", ["text", FRAME.index, pd.Categorical([1, 2] * 105)])
def test_a_column_that_is_not_numbers_is_named(column):
    with pytest.raises(ValueError, match="'extra' must hold numbers"):
        zca(FRAME.assign(extra=column))


def test_dask_frames_stay_lazy():
    frame = dd.from_pandas(FRAME, npartitions=3)
    white = hdmv.Whitening().fit(frame).transform(frame[list("dcba")])
    assert isinstance(white, dd.DataFrame)
    expected = pd.DataFrame(WHITE, FRAME.index, NAMES)
    pd.testing.assert_frame_equal(white.compute(), expected, check_freq=False)
    distances = hdmv.MahalanobisDistance(ddof=1).fit(frame).distance(frame)
    assert_allclose(distances.compute(), DISTANCES)


@pytest.mark.parametrize("lazy", [False, True])
def test_xarray_objects_keep_their_labels(lazy):
    array = ARRAY.chunk(time=2, band=3) if lazy else ARRAY
    model = hdmv.Whitening().fit(array)
    white = model.transform(array.isel(band=[2, 0, 3, 1]))
    assert (white.chunks is not None) == lazy
    assert (white.name, white.attrs) == ("light", {})
    xr.testing.assert_allclose(white, WHITE_ARRAY)
    dataset = array.to_dataset("band")
    xr.testing.assert_allclose(
        model.transform(dataset[list("dcab")]), WHITE_ARRAY.to_dataset("band")
    )
    for data in (array, dataset):
        distances = hdmv.MahalanobisDistance(ddof=1).fit(data).distance(data)
        xr.testing.assert_allclose(distances, np.sqrt((WHITE_ARRAY**2).sum("band")))
    assert list(zca(array, method="pca").band) == ["pc0", "pc1", "pc2", "pc3"]


def test_lazy_xarray_is_not_read_by_transform(tmp_path):
    model = hdmv.Whitening().fit(ARRAY)
    assert model.transform(ARRAY.copy(data=unreadable(CUBE.shape))).chunks
    ARRAY.to_zarr(tmp_path / "in.zarr")
    unchunked = xr.open_zarr(tmp_path / "in.zarr", chunks=None)
    assert model.transform(unchunked.light).chunks
    for data in (unchunked.light, xr.open_zarr(tmp_path / "in.zarr").light * 2):
        with pytest.raises(ValueError, match="source"):
            hdmv.whiten(data, tmp_path / "in.zarr", overwrite=True)


@pytest.mark.parametrize("stored", [2, 3, None])
def test_xarray_opens_what_is_written(stored, tmp_path):
    data = ARRAY.transpose("time", "band", ...)
    if stored:
        data.to_zarr(data := tmp_path / "in.zarr", zarr_format=stored)
    out = tmp_path / "out.zarr"
    hdmv.whiten(hdmv.read(data, feature_axis="band"), out, hdmv.Whitening())
    white = xr.open_zarr(out, consolidated=False).light
    xr.testing.assert_allclose(white, WHITE_ARRAY.transpose("time", "band", ...))
    assert white.y.attrs == {"units": "m"}
    assert "units" not in white.attrs
    assert_allclose(open_source(out).read(slice(None)), WHITE, 0, 1e-9)


@pytest.mark.parametrize("method", ["zca", "pca"])
def test_stacked_variables_are_written_apart(method, tmp_path):
    ARRAY.to_dataset("band").to_zarr(tmp_path / "in.zarr")
    with pytest.raises(ValueError, match="several arrays"):
        hdmv.read(tmp_path / "in.zarr")
    source, out = hdmv.read(tmp_path / "in.zarr", key="d,a,c"), tmp_path / "out.zarr"
    written = hdmv.whiten(source, out, hdmv.Whitening(method))
    expected = zca(ARRAY.to_dataset("band")[list("dac")], method=method)
    xr.testing.assert_allclose(xr.open_zarr(out, consolidated=False), expected)
    assert_allclose(written, np.stack(list(expected.values()), axis=-1), 0, 1e-9)


def test_one_value_for_each_row_of_stacked_variables_is_named_result(tmp_path):
    ARRAY.to_dataset("band").to_zarr(tmp_path / "in.zarr")
    main(["distance", str(tmp_path / "in.zarr"), str(tmp_path / "out.zarr"), "--key", "d,a,c"])
    assert list(xr.open_zarr(tmp_path / "out.zarr", consolidated=False)) == ["result"]


@pytest.mark.parametrize("name", ["in.zarr", "in.zarr/light", "in.nc"])
def test_scale_and_fill_are_applied_and_not_copied(name, tmp_path):
    array = ARRAY.round(3).copy()
    array[0, 0, 0, 0] = np.nan
    array.encoding = {
        "dtype": "int16",
        "scale_factor": 1e-3,
        "add_offset": 1.0,
        "_FillValue": -9999,
    }
    array.to_zarr(tmp_path / "in.zarr")
    array.to_netcdf(tmp_path / "in.nc", engine="h5netcdf")
    assert_allclose(hdmv.read(tmp_path / name), array, 0, 1e-9)
    hdmv.whiten(tmp_path / name, tmp_path / "out.zarr", hdmv.Whitening(nan_policy="omit"))
    white = xr.open_zarr(tmp_path / "out.zarr", consolidated=False).light
    assert not {"scale_factor", "add_offset"} & {*white.attrs, *white.encoding}
    xr.testing.assert_allclose(white, zca(array, nan_policy="omit"))


@pytest.mark.parametrize(
    ("fitted", "given"), [([0, 1, 2, 3], [3, 1, 0, 2]), ([3, 1, 0, 2], [0, 1, 2, 3])]
)
def test_columns_with_default_labels_are_matched_too(fitted, given):
    frame = pd.DataFrame(X)
    model = hdmv.Whitening().fit(frame[fitted]).refit()
    assert_allclose(model.transform(frame[given])[[0, 1, 2, 3]], WHITE, atol=1e-9)
