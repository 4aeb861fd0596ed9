"""Models that were saved in format version 1 still load, and give what they gave then.

``models_v1.json`` maps each model's files to their JSON, or to their bytes in Base64. It is never
written again: a change that breaks these tests needs a new format version, and must read this one.
"""

import base64
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import fractional_matrix_power

import hdmv

MODELS = json.loads(Path(__file__).with_name("models_v1.json").read_text())
TRAINING = np.array([[1.0, 2.0], [3.0, 1.0], [4.0, 6.0], [0.0, -1.0], [7.0, 2.0]])
ROWS = np.array([[2.0, 5.0], [-1.0, 0.5]])
WHITE = (ROWS - [3, 2]) @ fractional_matrix_power(np.cov(TRAINING.T), -0.5)


@pytest.mark.parametrize(
    ("name", "method", "expected"),
    [
        ("Whitening", "transform", WHITE),
        ("IterativeWhitening", "transform", WHITE),
        ("MahalanobisDistance", "distance", np.linalg.norm(WHITE, axis=1) * np.sqrt(5 / 4)),
    ],
)
def test_version_1_model_gives_its_known_output(name, method, expected, tmp_path):
    for key, content in MODELS[name].items():
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        raw = (
            base64.b64decode(content) if isinstance(content, str) else json.dumps(content).encode()
        )
        (tmp_path / key).write_bytes(raw)
    model = hdmv.load(tmp_path)
    assert type(model).__name__ == name
    assert_allclose(getattr(model, method)(ROWS), expected, atol=1e-6)
