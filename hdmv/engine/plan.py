"""Choose block sizes and thread counts that keep a job within its memory."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hdmv.engine import cluster
from hdmv.io.dask_source import DaskSource
from hdmv.io.source import Source

BLOCK_BYTES = 16 * 2**20
#: Below this, starting threads costs more than it saves.
SMALL_BYTES = 2**21
# Beyond this many blocks the graph is the cost, so blocks grow, up to the size below.
_MANY_BLOCKS, _LARGEST_BLOCK_BYTES = 20_000, 256 * 2**20
_LEAST_SHARED_ROWS = 256
_DEFAULT_SHARE = 0.5


@dataclass(frozen=True)
class Job:
    """The resources and policy that all the passes of one call share.

    On a cluster, ``memory`` and ``threads`` are those of one worker.
    """

    memory: int
    threads: int
    nan_policy: str = "raise"

    @classmethod
    def of(cls, memory: int | str | None = None, nan_policy: str = "raise") -> Job:
        """Check a user's settings, and fill in what the machine or the workers have."""
        if nan_policy not in ("raise", "omit"):
            raise ValueError(f"nan_policy must be 'raise' or 'omit', not {nan_policy!r}.")
        available, threads = _machine_memory(), _local_threads()
        if (client := cluster.active_client()) and (limits := cluster.worker_limits(client)):
            # The client's memory counts too, because it decomposes what the workers have summed.
            available, threads = min(available, limits[0] or available), limits[1]
        budget = int(_DEFAULT_SHARE * available) if memory is None else _parse(memory)
        return cls(budget, threads, nan_policy)


@dataclass(frozen=True)
class Footprint:
    """The memory, in bytes, that a block function needs beside its block."""

    per_row: int = 0
    per_task: int = 0
    shared: int = 0


@dataclass(frozen=True)
class Plan:
    """The rows in one block, and how many blocks are worked on at once."""

    rows: int
    threads: int


def plan_rows(source: Source, job: Job, footprint: Footprint) -> Plan:
    """Plan a pass over full-width blocks of rows, or refuse one that cannot fit."""
    n_rows, band = source.shape[0], max(1, min(source.chunks[0], source.shape[0]))
    # A block is held beside the copy that is being assembled, filtered or passed on.
    row_cost = 2 * source.row_bytes + footprint.per_row
    # A stored chunk is decoded whole, beside its compressed form, however little of it is used.
    width_share = source.chunks[1] / source.shape[1] if len(source.shape) == 2 else 1
    chunk_bytes = int(band * source.row_bytes * min(1, width_share))
    # The chunks of a Dask array are its owner's affair.
    decoding = 0 if isinstance(source, DaskSource) else 2 * chunk_bytes
    least = footprint.per_task + decoding + row_cost
    available = job.memory - footprint.shared
    if least > available:
        raise ValueError(
            f"This job needs at least {size_text(footprint.shared + least)} of memory, and the "
            f"budget is {size_text(job.memory)}. Raise memory"
            + (", or store the data in smaller chunks." if 2 * decoding > least else ".")
        )
    is_small = n_rows * max(source.row_bytes, footprint.per_row) <= SMALL_BYTES
    if source.in_memory and is_small and least + n_rows * row_cost <= available:
        return Plan(max(1, n_rows), 1)
    stays_here = source.in_memory and cluster.active_client()
    threads = min(_local_threads() if stays_here else job.threads, available // least)
    most_rows = (available // threads - footprint.per_task - decoding) // row_cost

    row_bytes = max(source.row_bytes, footprint.per_row)
    total_bytes = n_rows * row_bytes
    wanted = max(BLOCK_BYTES, min(total_bytes // _MANY_BLOCKS, _LARGEST_BLOCK_BYTES))
    # A few blocks come out even, so that no thread works on alone.
    n_blocks = threads * max(1, -(-total_bytes // (wanted * threads)))
    wanted = min(wanted, max(SMALL_BYTES, total_bytes // n_blocks + row_bytes))
    # Setting up and merging a large result must not outweigh the work on the block.
    share = max(_LEAST_SHARED_ROWS, -(-n_rows // threads)) * row_bytes
    wanted = max(wanted, min(footprint.per_task, share))
    rows = min(max(wanted // row_bytes, band), most_rows)
    if rows >= band:
        rows -= rows % band
    else:
        rows = -(-band // -(-band // rows))
    return Plan(max(1, min(rows, n_rows)), threads)


def size_text(n_bytes: float) -> str:
    """Write a number of bytes in the decimal units that ``memory`` takes."""
    for unit in ("B", "kB", "MB", "GB"):
        if n_bytes < 999.5:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:,.1f} TB"


def _parse(memory: int | str) -> int:
    from dask.utils import parse_bytes

    try:
        budget = parse_bytes(memory if isinstance(memory, str) else int(memory))
    except (TypeError, ValueError, OverflowError):
        budget = 0
    if budget <= 1:
        raise ValueError(f"memory must be a size such as '2GB' or a byte count, not {memory!r}.")
    return budget


def _local_threads() -> int:
    import dask
    from dask.system import CPU_COUNT

    return dask.config.get("num_workers", None) or CPU_COUNT


@cache
def _machine_memory() -> int:
    import psutil

    # A container's limit, in either version of cgroups, is lower than what the host reports.
    files = map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    limits = [file.read_text().strip() for file in files if file.exists()]
    return min([psutil.virtual_memory().total, *(int(text) for text in limits if text.isdigit())])
