"""Whiten an int16 recording, so that spikes stand out from the noise that its channels share."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import hdmv

rng = np.random.default_rng(0)
n_samples, n_channels = 150_000, 32
signal = 20 * rng.standard_normal((n_samples, n_channels)) + 300 * rng.standard_normal(
    (n_samples, 1)
)
spike_times = rng.choice(n_samples, 100, replace=False)
signal[spike_times, 7] -= 200
signal[:, 20] = 0  # A dead channel.

with TemporaryDirectory() as folder:
    raw = Path(folder, "recording.npy")
    np.save(raw, signal.astype(np.int16))
    print("Dead channels:", hdmv.inspect(raw).constant)

    # ZCA keeps each output channel closest to its own electrode.
    white = hdmv.whiten(raw, Path(folder, "white.zarr"), hdmv.Whitening("zca", memory="100MB"))
    channel = white[:, 7].compute()

before = np.sum(signal[spike_times, 7] < -5 * signal[:, 7].std())
after = np.sum(channel[spike_times] < -5)
print(f"Of 100 spikes, {before} pass five deviations in the raw channel, and {after} once white.")
assert before < 5 and after > 95
