"""Jobs in processes of their own that die by SIGKILL, and an S3 server on loopback."""

import itertools
import multiprocessing
import os
import shutil
import signal
import uuid
from pathlib import Path

import pytest

import hdmv
from hdmv.engine.step import ReduceStep
from hdmv.io import folders, staging
from hdmv.io.writer import BlockWriter

KEY, SECRET = "dummy-key-id", "dummy-secret-value"
# Small enough for the tests' stores to be cut into several blocks.
MEMORY = "150kB"


def aws_environment(endpoint):
    """Keep every request on the test's own server, and all real credentials out of it."""
    return {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_DEFAULT_REGION": "us-east-1",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@pytest.fixture(scope="module")
def s3_options():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        for name, value in aws_environment(endpoint).items():
            patch.setenv(name, value)
        yield {"key": KEY, "secret": SECRET, "endpoint_url": endpoint}
        server.stop()


@pytest.fixture
def bucket(s3_options):
    from hdmv.io.stores import filesystem

    url = f"s3://test-{uuid.uuid4().hex[:12]}"
    fs, path = filesystem(url, s3_options)
    fs.mkdir(path)
    return url


def killed(point, count, *arguments, **keywords):
    """Run `hdmv.whiten` until it passes `point` for the `count`-th time. False if it finishes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["faults", "warm_start", "hdmv.io.zarr_source", "s3fs"])
    process = context.Process(target=_whiten_until, args=(point, count, arguments, keywords))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        process.start()
    process.join(120)
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)


def _whiten_until(point, count, arguments, keywords):
    import dask

    if options := keywords.get("storage_options"):
        os.environ.update(aws_environment(options["endpoint_url"]))
    calls = itertools.count(1)

    def arm(owner, name):
        original = getattr(owner, name)

        def fatal(*arguments, **keywords):
            if next(calls) == count:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments, **keywords)

        setattr(owner, name, fatal)

    def arm_every_change():
        for kind in (folders.LocalFolder, folders.RemoteFolder):
            arm(kind, "_write")
            arm(kind, "remove")
        arm(Path, "rename")
        arm(shutil, "rmtree")
        if point == "finish":
            arm(staging, "_exchange")
        else:
            staging._exchange = lambda *folders: False

    if point == "fit":
        arm(ReduceStep, "__call__")
    elif point == "write":
        arm(BlockWriter, "write")
    else:
        write = hdmv.engine.writing.Writing.write
        hdmv.engine.writing.Writing.write = lambda self: (write(self), arm_every_change())
    with dask.config.set(num_workers=1):
        hdmv.whiten(*arguments, **keywords)
