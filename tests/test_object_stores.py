"""Sources, targets and models on S3, played by a moto server on loopback."""

import json
import logging

import dask.array as da
import numpy as np
import pytest
import zarr
from faults import KEY, SECRET, bucket, s3_options  # noqa: F401
from helpers import assert_white, correlated, unreadable
from numpy.testing import assert_allclose, assert_array_equal

import hdmv
from hdmv.cli.main import main
from hdmv.engine.writing import Writing
from hdmv.io.stores import filesystem, open_store, redacted

X = correlated(600, 5, mean=3.0)


@pytest.fixture
def options(request):
    return request.getfixturevalue("s3_options")


@pytest.fixture
def root(request):
    return request.getfixturevalue("bucket")


@pytest.fixture
def source(root, options):
    url = f"{root}/data/in.zarr"
    zarr.create_array(open_store(url, options, "w"), data=X, chunks=(200, 5))
    return url


def objects(url, options):
    fs, path = filesystem(url, options)
    return {key.removeprefix(path): fs.cat_file(key) for key in fs.find(path)}


def opened(url, options):
    return zarr.open(url, mode="r", storage_options=options)


def test_command_line_keeps_credentials_to_itself(source, root, options, capsys, caplog):
    shared = ["--storage-options", json.dumps(options), "--json"]
    with caplog.at_level(logging.INFO):
        main(["whiten", source, f"{root}/a.zarr", "--save-model", f"{root}/model.zarr", *shared])
        main(["whiten", source, f"{root}/b.zarr", "--model", f"{root}/model.zarr", *shared])
    assert_white(opened(f"{root}/a.zarr", options)[:])
    assert_array_equal(opened(f"{root}/a.zarr", options)[:], opened(f"{root}/b.zarr", options)[:])
    stored = b"".join(objects(root, options).values()).decode("latin-1")
    shown = "".join(capsys.readouterr()) + caplog.text + stored
    assert KEY not in shown
    assert SECRET not in shown


def test_model_that_refers_to_its_data_holds_no_credentials(root, options):
    wide = np.random.default_rng(0).standard_normal((12, 40))
    hdmv.write(wide, f"{root}/wide.zarr", storage_options=options)
    lazy = hdmv.read(f"{root}/wide.zarr", storage_options=options)
    model = hdmv.Whitening(route="gram").fit(lazy)
    hdmv.save(model, f"{root}/model.zarr", storage_options=options)
    assert not any(SECRET.encode() in content for content in objects(root, options).values())
    loaded = hdmv.load(f"{root}/model.zarr", storage_options=options)
    assert_allclose(loaded.transform(wide), model.transform(wide), atol=1e-10)


@pytest.mark.parametrize("where", ["data/in.zarr", "data/in.zarr/", "data", "data//in.zarr/c/x"])
@pytest.mark.parametrize("protocol", ["s3", "s3a"])
def test_target_that_overlaps_the_source_is_refused(source, root, options, where, protocol):
    target = f"{protocol}{root.removeprefix('s3')}/{where}"
    before = objects(root, options)
    model = hdmv.Whitening().fit(X)
    for data in (
        hdmv.read(source, storage_options=options),
        da.from_zarr(source, storage_options=options),
        opened(source, options),
    ):
        with pytest.raises(ValueError, match="source"):
            hdmv.write(model.transform(data)[::2] + 1, target, True, storage_options=options)
    with pytest.raises(ValueError, match="source"):
        hdmv.whiten(source, target, overwrite=True, storage_options=options)
    assert objects(root, options) == before


def test_overwrite_replaces_only_a_zarr_store(root, options):
    fs, path = filesystem(root, options)
    fs.pipe_file(f"{path}/notes/today.txt", b"keep")
    for target in (f"{root}/notes", f"{root}/notes/today.txt", root):
        with pytest.raises(ValueError, match="not a Zarr store"):
            hdmv.write(unreadable((9, 2)), target, True, storage_options=options)
    hdmv.write(X, f"{root}/note", storage_options=options)
    with pytest.raises(FileExistsError, match="overwrite"):
        hdmv.write(X, f"{root}/note", storage_options=options)
    assert fs.cat_file(f"{path}/notes/today.txt") == b"keep"


def test_each_overwrite_leaves_only_the_new_result(source, options):
    zarr.create_array(open_store(source, options, "w"), data=X, zarr_format=2, overwrite=True)
    for rows in (400, 300, 200):
        hdmv.write(X[-rows:], source, True, chunks=(100, 5), storage_options=options)
        assert_array_equal(opened(source, options)[:], X[-rows:])
        assert len(objects(source, options)) == rows // 100 + 1
    for width in (5, 3):
        hdmv.save(hdmv.Whitening().fit(X[:, :width]), source, True, storage_options=options)
        assert_allclose(hdmv.load(source, storage_options=options).mean_, X[:, :width].mean(0))


def test_xarray_store_is_replaced_whole(root, options, tmp_path, monkeypatch):
    xr = pytest.importorskip("xarray")
    cube = xr.Dataset(
        {"light": (("y", "x", "band"), X.reshape(20, 30, 5))},
        coords={"y": np.arange(20.0), "band": [4, 5, 6, 7, 8], "day": 3},
    )
    cube.to_zarr(tmp_path / "cube.zarr", consolidated=False)
    out = f"{root}/out.zarr"
    hdmv.whiten(tmp_path / "cube.zarr", out, storage_options=options)
    first = xr.open_zarr(out, storage_options=options).load()
    assert first.coords.equals(cube.coords)
    assert_white(first["light"].values.reshape(600, 5))
    (2 * cube).assign_coords(day=4).to_zarr(tmp_path / "cube.zarr", mode="w", consolidated=False)
    with monkeypatch.context() as patch:
        patch.setattr(Writing, "commit", lambda self: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            hdmv.whiten(tmp_path / "cube.zarr", out, overwrite=True, storage_options=options)
    assert xr.open_zarr(out, storage_options=options).identical(first)
    hdmv.whiten(tmp_path / "cube.zarr", out, resume=True, storage_options=options)
    assert xr.open_zarr(out, storage_options=options)["day"] == 4


def test_unwritable_target_is_refused_before_reading(options):
    with pytest.raises(OSError, match="no-such-bucket"):
        hdmv.whiten(unreadable((9, 2)), "s3://no-such-bucket/out.zarr", storage_options=options)
    with pytest.raises(ValueError, match="Cannot write"):
        hdmv.write(X, f"{options['endpoint_url']}/bucket/out.zarr")


@pytest.mark.parametrize("given", ['{"secret": "' + SECRET + '"', '{"endpoint_url": "%s"}'])
def test_bad_options_get_a_short_message(source, options, tmp_path, capsys, given):
    given = given.replace("%s", options["endpoint_url"])
    with pytest.raises(SystemExit):
        main(["whiten", source, str(tmp_path / "out.zarr"), "--storage-options", given])
    message = "".join(
        line for line in capsys.readouterr().err.splitlines(True) if "HTTP/" not in line
    )
    assert "JSON" in message or "credentials" in message
    assert SECRET not in message


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at s3://name:pa/ss@bucket/a.zarr: gone", "at s3://bucket/a.zarr: gone"),
        ("'https://host/a.zarr?X-Amz-Signature=abc&b=1'", "'https://host/a.zarr'"),
        ("https://host/a.npy?token is gone", "https://host/a.npy is gone"),
        ("s3://bucket/part-?.npy and a@b", "s3://bucket/part-?.npy and a@b"),
        ("http://host:9000/me@work/a", "http://host:9000/me@work/a"),
    ],
)
def test_redacted(text, shown):
    assert redacted(text) == shown
