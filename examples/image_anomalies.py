"""Find pixels of an unusual material in a hyperspectral image cube."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import hdmv

rng = np.random.default_rng(0)
materials = rng.random((3, 40)).cumsum(axis=1) / 20
cube = rng.dirichlet(np.ones(3), (200, 300)) @ materials + 0.01 * rng.standard_normal(
    (200, 300, 40)
)
cube[120:123, 45:48, 17] -= 0.12  # An absorption line, well inside that band's usual range.

with TemporaryDirectory() as folder:
    path = Path(folder, "cube.zarr")
    hdmv.write(cube.astype(np.float32), path)

    # The last axis holds the variables, and results come back in the image's shape.
    detector = hdmv.OutlierDetector(hdmv.MahalanobisDistance(), false_alarm_rate=1e-7).fit(path)
    found = np.argwhere(detector.predict(path).compute() == -1)

band = detector.explain(cube[tuple(found.T)]).mean(axis=0).argmax()
print(f"{len(found)} anomalous pixels, from {found[0]} to {found[-1]}, driven by band {band}.")
assert found.tolist() == [[y, x] for y in range(120, 123) for x in range(45, 48)] and band == 17
