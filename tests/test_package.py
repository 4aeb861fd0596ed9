"""The package as a whole: the direction of its imports, its start-up and its compiled kernels."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hdmv

PACKAGE = Path(hdmv.__file__).parent
LEAVES = {"storable", "dtypes", "buffers", "extras", "__version__"}
BELOW_ESTIMATORS = {"engine", "io", "kernels", "spectral"}
MAY_IMPORT = {
    "spectral": set(),
    "kernels": {"spectral"},
    "io": set(),
    "engine": {"io", "kernels", "spectral"},
    "estimators": BELOW_ESTIMATORS,
    "multivariate": BELOW_ESTIMATORS | {"estimators"},
}
WHITEN = "import hdmv, numpy; hdmv.whiten(numpy.random.default_rng(0).random((50, 3)))"


def imported_names(folder):
    for file in (PACKAGE / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file.name, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from ((file.name, [*node.module.split("."), a.name]) for a in node.names)


def python(code, cwd=None, **environment):
    command = [sys.executable, "-c", code]
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_one_way(layer):
    allowed = MAY_IMPORT[layer] | LEAVES | {layer}
    ours = [(file, name[1]) for file, name in imported_names(layer) if name[:-1][:1] == ["hdmv"]]
    assert [(file, part) for file, part in ours if part not in allowed] == []


def test_rules_need_only_numpy_and_scipy():
    libraries = {name[0] for _, name in imported_names("spectral")} - sys.stdlib_module_names
    assert libraries <= {"hdmv", "numpy", "scipy"}


@pytest.mark.parametrize("name", dir(hdmv))
def test_every_public_name_exists_and_is_documented(name):
    assert getattr(hdmv, name).__doc__


def test_import_and_help_load_no_numerical_library():
    code = """
import runpy, sys
sys.argv = ["hdmv", "--help"]
runpy.run_module("hdmv", run_name="__main__")
print({"dask", "numba", "numpy", "scipy", "sklearn", "zarr"} & sys.modules.keys())
"""
    shown = python(code)
    assert shown.startswith("Usage: hdmv")
    assert shown.endswith("set()\n")


def test_a_second_process_compiles_nothing():
    python(WHITEN)
    log = python(WHITEN, NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in log
    assert "data saved" not in log


def test_an_install_with_nowhere_to_cache_works(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "hdmv", ignore=shutil.ignore_patterns("__pycache__"))
    # A file where each cache folder would go stops root too, which permissions would not.
    for folder in [copy, *(path for path in copy.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()
    blocked = str(copy / "__pycache__")
    places = {"HOME": blocked, "XDG_CACHE_HOME": blocked, "NUMBA_CACHE_DIR": blocked}
    assert python(f"{WHITEN}; print(hdmv.__file__)", tmp_path, **places).startswith(str(copy))
