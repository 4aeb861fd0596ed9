"""The same rows in every stored format, and the choices that readers make."""

import gzip
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray as xr
import zarr
from faults import bucket, s3_options  # noqa: F401
from helpers import assert_white, correlated
from numpy.testing import assert_allclose, assert_array_equal

import hdmv
from hdmv.cli.main import main
from hdmv.io import csv_source, parquet_source
from hdmv.io.readers import open_source

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
NAMES = list("abcde")
X = correlated(120, 5, mean=3.0)
FRAME = pd.DataFrame(X, columns=NAMES)


def zca(rows):
    values, vectors = np.linalg.eigh(np.cov(rows, rowvar=False))
    return (rows - rows.mean(axis=0)) @ (vectors / np.sqrt(values)) @ vectors.T


def dense(block):
    return block.toarray() if scipy.sparse.issparse(block) else block


def anndata(root, sparse):
    def put(group, name, values):
        if isinstance(group, zarr.Group):
            group.create_array(name, data=values, chunks=(47, *values.shape[1:]))
        else:
            group[name] = values.astype(object) if values.dtype.kind == "T" else values

    if sparse:
        matrix, group = scipy.sparse.csr_array(X), root.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": list(X.shape)})
        for name in ("data", "indices", "indptr"):
            put(group, name, getattr(matrix, name))
    else:
        put(root, "X", X)
    put(root.create_group("obsm"), "X_pca", X[:, :2])
    var = root.create_group("var")
    var.attrs["_index"] = "_index"
    put(var, "_index", np.array(NAMES, "T"))


def hdf5(fill):
    def save(path):
        with h5py.File(path, "w") as root:
            fill(root)

    return save


def in_parts(suffix, save):
    def save_all(path):
        folder = path.parent if "*" in path.name else path
        folder.mkdir(exist_ok=True)
        (folder / "_SUCCESS").touch()
        for number, rows in {2: slice(50), 10: slice(50, 51), 11: slice(51, None)}.items():
            save(folder / f"part{number}{suffix}", FRAME[rows])

    return save_all


def zipped(inner):
    def save(path):
        zarr.open_group(path.parent / "z" / inner).create_array("X", data=X, chunks=(50, 2))
        shutil.make_archive(path.with_suffix(""), "zip", path.parent / "z")

    return save


def lists(kind):
    table = pa.table({"text": ["t"] * len(X), "vector": pa.array(X.tolist(), kind)})
    return lambda path: pq.write_table(table, path, row_group_size=50)


LABELLED = xr.DataArray(X, {"band": NAMES}, ("row", "band"), "v")
SAVERS = {
    "v2.zarr": lambda p: zarr.create_array(p, data=X, chunks=(50, 2), zarr_format=2),
    "sharded.zarr": lambda p: zarr.create_array(p, data=X, chunks=(10, 5), shards=(40, 5)),
    "group.zarr": lambda p: zarr.open_group(p).create_array("deep/rows", data=X),
    "top.zip": zipped(""),
    "nested.zip": zipped("inner.zarr"),
    "xarray2.zarr": lambda p: LABELLED.to_zarr(p, zarr_format=2),
    "xarray3.zarr": lambda p: LABELLED.assign_coords(band=np.array(NAMES, object)).to_zarr(p),
    "x.nc": lambda p: LABELLED.to_netcdf(p, engine="h5netcdf"),
    "dense.zarr": lambda p: anndata(zarr.open_group(p), False),
    "csr.zarr": lambda p: anndata(zarr.open_group(p), True),
    "csr.h5ad": hdf5(lambda root: anndata(root, True)),
    "x.h5": hdf5(lambda root: root.create_dataset("g/rows", data=X, compression="gzip")),
    "x.npy": lambda p: np.save(p, X),
    "fortran.npy": lambda p: np.save(p, np.asfortranarray(X.astype(">f8"))),
    "part*.npy": in_parts(".npy", np.save),
    "x.npz": lambda p: np.savez_compressed(p, X=X, y=np.arange(len(X))),
    "sparse.npz": lambda p: scipy.sparse.save_npz(p, scipy.sparse.csr_array(X)),
    "x.parquet": lambda p: FRAME.assign(id=range(120), name="n").to_parquet(p, row_group_size=70),
    "indexed.parquet": lambda p: FRAME.set_axis(X[:, 0] * 2).to_parquet(p),
    "list.parquet": lists(pa.list_(pa.float64())),
    "fixed.parquet": lists(pa.list_(pa.float64(), 5)),
    "parquets": in_parts(".parquet", lambda p, frame: frame.to_parquet(p)),
    "x.csv": FRAME.to_csv,
    "x.tsv": lambda p: FRAME.to_csv(p, sep="\t", header=False, index=False),
    "x.txt": lambda p: np.savetxt(p, X, header=" ".join(NAMES)),
    "x.csv.gz": lambda p: p.write_bytes(gzip.compress(FRAME.to_csv().encode())),
    "part*.csv": in_parts(".csv", lambda p, frame: frame.to_csv(p)),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(csv_source, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(parquet_source, "_PIECE_BYTES", 600)


@pytest.fixture(params=SAVERS)
def stored(request, tmp_path):
    (tmp_path / "in").mkdir()
    path = tmp_path / "in" / request.param
    SAVERS[request.param](path)
    return path


@pytest.fixture
def command(capsys):
    def run(*words):
        try:
            main([*map(str, words), "--json"])
        except SystemExit as stop:
            assert not stop.code, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


def test_every_format_gives_any_range_after_pickling(stored, rng):
    opened = open_source(stored)
    source = pickle.loads(pickle.dumps(opened))
    assert source.shape == X.shape
    assert source.columns in (None, NAMES)
    for start, stop in [(0, 120), (120, 120), (7, 7), *np.sort(rng.integers(0, 121, (6, 2)))]:
        assert_array_equal(dense(source.read(slice(start, stop))), X[start:stop])
        assert_array_equal(dense(source.read(slice(start, stop), slice(1, 4))), X[start:stop, 1:4])
    assert_array_equal(dense(source.select([3, 0]).read(slice(None))), X[:, [3, 0]])


def test_every_format_gives_the_same_output(stored, tmp_path, command):
    command("whiten", stored, tmp_path / "out.zarr", "--method", "zca")
    written = zarr.open(tmp_path / "out.zarr", mode="r")
    assert_allclose(
        (written["v"] if isinstance(written, zarr.Group) else written)[:], zca(X), 0, 1e-9
    )


def test_every_format_is_read_from_a_url(stored, tmp_path):
    memory, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    for path in stored.parent.rglob("*"):
        if path.is_file():
            memory.pipe(f"{root}/{path.relative_to(stored.parent)}", path.read_bytes())
    source = open_source(f"memory://{root}/{stored.name}")
    assert_array_equal(dense(source.read(slice(5, 99))), X[5:99])
    assert all(place.startswith("memory://") for place in source.locations())
    assert source.fingerprint()


@pytest.mark.parametrize(
    "name", ["xarray3.zarr", "top.zip", "x.h5", "x.nc", "part*.npy", "parquets", "x.csv"]
)
def test_formats_are_read_from_s3(name, tmp_path, bucket, s3_options):  # noqa: F811
    SAVERS[name](tmp_path / name)
    system = fsspec.filesystem("s3", **s3_options)
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        system.pipe(f"{bucket}/{path.relative_to(tmp_path)}", path.read_bytes())
    opened = open_source(f"{bucket}/{name}", storage_options=s3_options)
    source = pickle.loads(pickle.dumps(opened))
    assert_array_equal(source.read(slice(5, 99)), X[5:99])
    assert source.fingerprint() == opened.fingerprint() is not None


@pytest.mark.parametrize("name", ["v2.zarr", "x.npy", "x.csv"])
def test_a_plain_web_server_is_read_and_its_password_not_kept(name, tmp_path):
    SAVERS[name](tmp_path / name)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://me:hidden@127.0.0.1:{server.server_port}/{name}"
            white = hdmv.whiten(url, tmp_path / "out.zarr", hdmv.Whitening())
        finally:
            server.shutdown()
    assert_allclose(white, zca(X), 0, 1e-9)
    assert "hidden" not in (tmp_path / "out.zarr" / "zarr.json").read_text()


def test_fingerprint_follows_files_and_options(stored):
    before = open_source(stored).fingerprint()
    assert before == open_source(stored).fingerprint()
    picked = open_source(stored, columns=[1])
    assert picked.fingerprint() != before
    assert open_source(picked.location, **picked.options).fingerprint() == picked.fingerprint()
    for path in stored.parent.rglob("*"):
        os.utime(path, ns=(1, 1))
    assert open_source(stored).fingerprint() != before


@pytest.mark.parametrize("name", ["x.csv", "x.parquet", "parquets", "csr.zarr", "xarray3.zarr"])
def test_stored_columns_are_matched_by_name(name, tmp_path):
    SAVERS[name](tmp_path / name)
    model = hdmv.Whitening().fit(FRAME[["d", "a", "b"]])
    assert_allclose(model.transform(tmp_path / name), zca(X[:, [3, 0, 1]]), 0, 1e-9)
    with pytest.raises(ValueError, match="lack 'z'"):
        hdmv.Whitening().fit(FRAME.rename(columns={"a": "z"})).transform(tmp_path / name)


@pytest.mark.parametrize("name", ["x.csv", "x.parquet"])
def test_a_model_finds_a_column_that_would_be_left_out(name, tmp_path):
    frame = FRAME.assign(day=range(120))
    (frame.to_csv if name == "x.csv" else frame.to_parquet)(tmp_path / name)
    assert open_source(tmp_path / name).columns == NAMES
    model = hdmv.Whitening().fit(frame)
    assert_allclose(model.transform(tmp_path / name), zca(frame.to_numpy()), 0, 1e-9)


@pytest.mark.parametrize(
    ("name", "target"), [("group.zarr", "group.zarr/new"), ("parquets", "parquets/new")]
)
def test_no_target_may_lie_in_a_source(name, target, tmp_path):
    SAVERS[name](tmp_path / name)
    with pytest.raises(ValueError, match="source"):
        hdmv.whiten(tmp_path / name, tmp_path / target, overwrite=True)


def test_every_store_of_a_glob_is_protected(tmp_path):
    for i in (1, 2):
        zarr.create_array(tmp_path / f"s{i}.zarr", data=X)
    with pytest.raises(ValueError, match="source"):
        hdmv.whiten(tmp_path / "s*.zarr", tmp_path / "s2.zarr", overwrite=True)


def test_keys_pick_and_stack_arrays(tmp_path):
    path = tmp_path / "g.zarr"
    for name, values in {"p": X, "q": X**2, "r": X[:, :2]}.items():
        zarr.open_group(path).create_array(name, data=values)
    with pytest.raises(ValueError, match=r"p \(120 x 5\), q .*--key"):
        hdmv.read(path)
    with pytest.raises(ValueError, match="no array 's'"):
        hdmv.read(path, key="s")
    with pytest.raises(ValueError, match="one shape"):
        hdmv.read(path, key="p,r")
    stacked = np.stack([X**2, X], axis=-1)
    assert_array_equal(hdmv.read(path, key="q,p"), stacked)
    white = hdmv.whiten(hdmv.read(path, key="q,p"), model=hdmv.Whitening())
    assert_allclose(white, zca(stacked.reshape(-1, 2)).reshape(stacked.shape), 0, 1e-9)


def test_unusable_inputs_are_named(tmp_path, monkeypatch):
    hdmv.save(hdmv.Whitening().fit(X), tmp_path / "model")
    scipy.sparse.save_npz(tmp_path / "csc.npz", scipy.sparse.csc_array(X))
    pq.write_table(pa.table({"v": [[1.0, 2.0], [1.0]]}), tmp_path / "ragged.parquet")
    pq.write_table(pa.table(list(X.T), list("aabcd")), tmp_path / "twice.parquet")
    FRAME.assign(tags=[[1, 2]] * len(X)).to_parquet(tmp_path / "tags.parquet")
    np.save(tmp_path / "n1.npy", X)
    np.save(tmp_path / "n2.npy", X[:, :3])
    for name in ("x.parquet", "x.h5", "x.zip", "x.xlsx"):
        (tmp_path / f"bad{name}").write_text("not this format")
    causes = {
        "model": "hdmv model, not data",
        "csc.npz": "CSC",
        "ragged.parquet": "row 1 of 'v' has 1 values",
        "twice.parquet": "Several columns are named 'a'",
        "tags.parquet": "Pick from 'tags', 'a'",
        "n*.npy": r"n2.npy has the shape \(120, 3\)",
        "none*.npy": "matches no file",
        "badx.parquet": "not a Parquet file",
        "badx.h5": "not an HDF5 or",
        "badx.zip": "not a ZIP file",
        "badx.xlsx": "neither",
    }
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            hdmv.Whitening().fit(tmp_path / name)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r'pip install h5py, .*pip install "\.\[hdf5\]"'):
        hdmv.read(tmp_path / "badx.h5")


def test_a_large_row_group_is_decoded_once(tmp_path, monkeypatch, rng):
    FRAME.to_parquet(tmp_path / "x.parquet")
    source, starts = open_source(tmp_path / "x.parquet"), []
    read = type(source)._read
    monkeypatch.setattr(type(source), "_read", lambda *given: starts.append(1) or read(*given))
    assert source.chunks[0] == 15
    for start in rng.permutation(range(0, 120, 4)):
        assert_array_equal(source.read(slice(start, start + 4)), X[start : start + 4])
    assert len(starts) == 1


@pytest.mark.parametrize("name", ["x.zarr", "v.zarr", "x.h5"])
def test_chunks_that_cut_across_rows_are_not_decoded_for_each_block(name, tmp_path, monkeypatch):
    cube, chunks = np.random.default_rng(0).standard_normal((200, 21, 9, 2)), (200, 8, 5, 2)
    if name == "x.h5":
        hdf5(lambda root: root.create_dataset("v", data=cube, chunks=chunks))(tmp_path / name)
    elif name == "x.zarr":
        zarr.create_array(tmp_path / name, data=cube, chunks=chunks)
    else:
        xr.DataArray(cube, name="v").to_zarr(tmp_path / name, encoding={"v": {"chunks": chunks}})
    source, calls = pickle.loads(pickle.dumps(open_source(tmp_path / name))), []
    decode = type(source.cube)._decode
    monkeypatch.setattr(type(source.cube), "_decode", lambda *a: calls.append(1) or decode(*a))
    blocks = [source.read(slice(start, start + 500)) for start in range(0, source.shape[0], 500)]
    assert_array_equal(np.vstack(blocks), cube.reshape(-1, 2))
    assert len(calls) < len(blocks) / 4


def test_few_row_groups_are_kept_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_source, "_MOST_KEPT_GROUPS", 2)
    FRAME.to_parquet(tmp_path / "x.parquet", row_group_size=20)
    source = open_source(tmp_path / "x.parquet")
    for _ in range(2):
        assert_array_equal(source.read(slice(None)), X)
    assert sum(bool(group.spool) for group in source._large.values()) == 2


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_parts_may_be_empty_but_not_hide_a_column(suffix, tmp_path):
    def save(*frames):
        for i, frame in enumerate(frames):
            getattr(frame, f"to_{suffix}")(tmp_path / f"{i}.{suffix}", index=False)
        return tmp_path / f"*.{suffix}"

    (tmp_path / f"._0.{suffix}").write_text("a file manager's note")
    parts = save(FRAME[:0], FRAME, FRAME[:0])
    assert_array_equal(hdmv.read(parts), X)
    assert_array_equal(hdmv.read(parts, columns="3,1"), X[:, [3, 1]])
    with pytest.raises(ValueError, match="no values of 'e'"):
        hdmv.read(save(FRAME[list("abcd")], FRAME))
    assert hdmv.read(parts, columns="a,b").shape == (240, 2)
    with pytest.raises(ValueError, match=rf"1\.{suffix}: There is no column 'e'"):
        hdmv.read(save(FRAME, FRAME[list("abcd")]))


def test_an_open_hdf5_file_is_a_source(tmp_path):
    SAVERS["x.h5"](tmp_path / "x.h5")
    with h5py.File(tmp_path / "x.h5") as root:
        for array in (hdmv.read(root), hdmv.read(root["g"], key="rows"), hdmv.read(root["g/rows"])):
            assert_array_equal(array, X)


def with_null_lists(path, frame):
    cells = [None if np.isnan(row).any() else row.tolist() for row in frame.to_numpy()]
    pq.write_table(pa.table({"vector": cells}), path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.csv", lambda p, frame: frame.to_csv(p, index=False)),
        ("x.tsv", lambda p, frame: frame.to_csv(p, sep="\t", na_rep="NA")),
        ("x.parquet", lambda p, frame: frame.to_parquet(p)),
        ("list.parquet", with_null_lists),
        ("x.npy", np.save),
    ],
)
def test_omitted_rows_stay_in_place_and_are_counted(name, save, tmp_path, command):
    frame = FRAME.copy()
    frame.iloc[[0, 118]], frame.iloc[40, 2] = np.nan, np.nan
    save(tmp_path / name, frame)
    out = tmp_path / "out.zarr"
    report = command("whiten", tmp_path / name, out, "--method", "zca", "--nan-policy", "omit")
    expected, complete = np.full(X.shape, np.nan), frame.notna().all(axis=1)
    expected[complete] = zca(X[complete])
    assert_allclose(zarr.open(out, mode="r")[:], expected, 0, 1e-9)
    assert report["n_omitted"] == 3


def test_numpy_input_loads_no_reader_library():
    script = (
        "import sys, numpy; from hdmv.io.readers import open_source; open_source(numpy.eye(2));"
        "print(*{'zarr', 'dask', 'fsspec', 'pandas', 'pyarrow', 'xarray'} & {*sys.modules})"
    )
    assert not subprocess.check_output([sys.executable, "-c", script]).strip()


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("formats/10x-10k-subset.zarr", (10000, 1000)),
        ("formats/pbmc68k_reduced.zarr.zip", (700, 765)),
        ("formats/embeddings_minilm.parquet", (1310, 384)),
        ("mice_protein.npz", (1080, 77)),
    ],
)
def test_real_stores_whiten(name, shape, data_folder, tmp_path, command, monkeypatch):
    monkeypatch.undo()
    report = command("whiten", data_folder / name, tmp_path / "out.zarr", "--nan-policy", "omit")
    white = zarr.open(tmp_path / "out.zarr", mode="r")[:]
    complete = white[~np.isnan(white).any(axis=1)]
    assert white.shape == shape
    assert len(complete) == (552 if "mice" in name else shape[0])
    assert_white(complete, report["rank"])


def test_real_cube_whitens_into_a_store_that_xarray_opens(data_folder, tmp_path, command):
    path, keys = data_folder / "formats/xarray_olci_cube.zarr", ["conc_chl", "conc_tsm", "kd489"]
    command("whiten", path, tmp_path / "out.zarr", "--key", ",".join(keys), "--nan-policy", "omit")
    cube, white = xr.open_zarr(path), xr.open_zarr(tmp_path / "out.zarr")
    xr.testing.assert_equal(white.coords.to_dataset(), cube.coords.to_dataset())
    rows = np.stack([white[key].values.ravel() for key in keys], axis=1)
    complete = cube[keys].to_dataarray().notnull().all("variable").values.ravel()
    assert complete.sum() == 72_387
    assert np.isnan(rows[~complete]).all()
    assert_white(rows[complete])
