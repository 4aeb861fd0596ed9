"""Time start-up, and whitening in memory: ``python -m benchmarks.in_memory``."""

import sys
import time
from functools import partial

import click
import numpy as np
from sklearn.decomposition import PCA

import hdmv
from benchmarks import harness
from benchmarks.sweep import SETTLE_SECONDS

# The ranges that each case's rows and columns are drawn from.
CASES = (
    ((3_000_000, 5_000_000), (9, 13)),
    ((2_000_000, 3_000_000), (28, 33)),
    ((100_000, 300_000), (380, 420)),
    ((200, 500), (8, 16)),
    ((200, 500), (25, 60)),
)


def whitening_row(n: int, d: int, rng: np.random.Generator) -> list[str]:
    rotation = np.linalg.qr(rng.standard_normal((d, d))).Q
    mixing = (np.geomspace(1, 0.03, d)[:, None] * rotation).astype(np.float32)
    X = rng.standard_normal((n, d), dtype=np.float32) @ mixing + 1
    times = []
    for whiten in (hdmv.whiten, PCA(whiten=True).fit_transform):
        time.sleep(SETTLE_SECONDS)
        times.append(harness.best_time(partial(whiten, X), 4 if n > 1000 else 200))
    return [f"{n:,} x {d}", *(f"{1e3 * t:.2f} ms" for t in times), f"{times[1] / times[0]:.2f} x"]


def start_up(*arguments: str) -> float:
    return min(harness.run_command([sys.executable, *arguments]).seconds for _ in range(3))


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=click.IntRange(0), default=0, help="Draws the shapes.")
def main(seed: int) -> None:
    """Compare hdmv.whiten with PCA(whiten=True).fit_transform, warm, on float32."""
    print(harness.describe_machine("scikit-learn"), end="\n\n")
    rng = np.random.default_rng(seed)
    shapes = [[int(rng.integers(*bounds)) for bounds in case] for case in CASES]
    rows = [whitening_row(n, d, rng) for n, d in shapes]
    harness.print_table(("shape", "hdmv", "scikit-learn", "its time / hdmv's"), rows)
    theirs = start_up("-c", "import sklearn.base")
    ours = {
        "import hdmv": start_up("-c", "import hdmv"),
        "hdmv --help": start_up("-m", "hdmv", "--help"),
    }
    rows = [[name, f"{t:.2f} s", f"{t / theirs:.2f}"] for name, t in ours.items()]
    harness.print_table(("process", "time", "over `import sklearn.base`"), rows)


if __name__ == "__main__":
    main()
