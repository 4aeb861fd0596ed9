import os
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="session")
def data_folder():
    if "HDMV_DATA" not in os.environ:
        pytest.skip("set HDMV_DATA to the folder of real data sets")
    return Path(os.environ["HDMV_DATA"])


@pytest.fixture(scope="session")
def real_data(data_folder):
    """Load an array of a real data set: ``real_data("isolet")``, ``real_data("isolet", "y")``."""

    def load(name, key="X"):
        with np.load(data_folder / f"{name}.npz") as arrays:
            return arrays[key]

    return load


@pytest.fixture
def rng():
    return np.random.default_rng(0)
