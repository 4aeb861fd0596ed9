"""Passes over blocks of columns: sum over them, and fill a result from the sums."""

from __future__ import annotations

import operator
import uuid
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from hdmv.engine.column_source import cut
from hdmv.engine.plan import SMALL_BYTES, Job
from hdmv.engine.run import run
from hdmv.engine.step import non_finite_cells, non_finite_error
from hdmv.io.source import Source
from hdmv.kernels.blas import one_blas_thread

#: Rows that are multiplied at once, so that making the other factor is a small share of the work.
BAND_ROWS = 2048
# Enough tasks to share out and to show progress, and few enough that merging them costs nothing.
_TASKS_IN_A_SUM = 32

Merge = Callable[[Any, Any], Any]


class ColumnGraph:
    """Calls of the methods of one object, ``work``, which travels to each worker once.

    A call gives a token that stands for its result in later calls. An ``eager`` graph makes each
    call at once instead, which suits small data and block functions.
    """

    def __init__(self, work: Any, job: Job, *, eager: bool = False, local: bool = False) -> None:
        self.job, self.eager, self.local = job, eager, local
        self.name = f"hdmv-columns-{uuid.uuid4().hex}"
        self.layer: dict[Any, Any] = {}
        self.work = work
        if not eager:
            from dask.task_spec import DataNode

            self.work = self._add(lambda key: DataNode(key, work))

    def call(self, method: str, *arguments: Any) -> Any:
        """Call ``work.method(*arguments)``."""
        return self._task(_call, self.work, method, *arguments)

    def total(
        self, method: str, blocks: Sequence[Any], *arguments: Any, merge: Merge = operator.add
    ) -> Any:
        """Merge ``work.method(columns, *arguments)`` over the blocks of columns, in their order."""
        n_tasks = 1 if self.eager else max(_TASKS_IN_A_SUM, 2 * self.job.threads)
        parts = [
            self._task(_total, self.work, method, merge, blocks[share], *arguments)
            for share in cut(len(blocks), -(-len(blocks) // n_tasks))
        ]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=False)
            parts = [self._task(merge, *pair) for pair in pairs] + parts[len(parts) // 2 * 2 :]
        return parts[0]

    def compute(self, token: Any, label: str) -> Any:
        """Give the result that a token stands for."""
        if self.eager:
            return token
        return run(self.layer, token.key, label, self.job.threads, self.local)

    def finish(self, tokens: Sequence[Any]) -> None:
        """Make the calls that write straight into a result, and so must run in this process."""
        self.local = True
        self.compute(self._task(_nothing, *tokens), "Applying")

    def array(
        self, tokens: Sequence[Any], axes: Sequence[Sequence[slice]], dtype: np.dtype, lazy: bool
    ) -> Any:
        """Join blocks, in C order over the parts of each axis, into a Dask or NumPy array."""
        indices = list(np.ndindex(*map(len, axes)))
        if lazy:
            import dask.array as da
            from dask.task_spec import Task

            for index, token in zip(indices, tokens, strict=True):
                key, task = (self.name, *index), self.layer.pop(token.key)
                self.layer[key] = Task(key, task.func, *task.args)
            chunks = tuple(tuple(part.stop - part.start for part in axis) for axis in axes)
            return da.Array(self.layer, self.name, chunks, meta=np.empty((0,) * len(axes), dtype))
        if self.eager and len(tokens) == 1:
            return tokens[0]
        result = np.empty([axis[-1].stop for axis in axes], dtype)
        done = [
            self._task(operator.setitem, result, tuple(map(operator.getitem, axes, index)), token)
            for index, token in zip(indices, tokens, strict=True)
        ]
        self.finish(done)
        return result

    def _task(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.eager:
            return _quietly(function, *arguments)
        from dask.task_spec import Task

        return self._add(lambda key: Task(key, _serially, function, *arguments))

    def _add(self, make: Callable[[Any], Any]) -> Any:
        from dask.task_spec import TaskRef

        key = (f"part-{self.name}", len(self.layer))
        self.layer[key] = make(key)
        return TaskRef(key)


def is_small(source: Source) -> bool:
    """Say whether a source is in memory, and too small for a graph to pay."""
    n_bytes = source.shape[0] * source.shape[1] * source.dtype.itemsize
    return source.in_memory and n_bytes <= SMALL_BYTES


def band_height(source: Source, job: Job, row_bytes: int) -> int:
    """Choose how many rows share one sweep over the columns, if each keeps ``row_bytes``."""
    most = max(1, job.memory // (16 * job.threads * row_bytes))
    height = min(BAND_ROWS, most)
    if source.chunks[0] <= min(2 * height, most):
        height += -height % max(1, source.chunks[0])
    return max(1, min(height, source.shape[0]))


def located_error(block: Any, rows: slice, columns: slice, names: Any) -> Exception:
    """Make the error for a block whose sums are not finite."""
    is_dense = isinstance(block, np.ndarray)
    block = block if is_dense else block.tocsr()
    bad_rows, bad_columns = non_finite_cells(block)
    if not len(bad_rows):
        return ValueError("The values are too large to sum. Scale the data down.")
    row, column = bad_rows[0], bad_columns[0]
    return non_finite_error(block[row, column], rows.start + row, columns.start + column, names)


def _call(work: Any, method: str, *arguments: Any) -> Any:
    return getattr(work, method)(*arguments)


def _total(work: Any, method: str, merge: Merge, blocks: Sequence[slice], *arguments: Any) -> Any:
    return reduce(merge, (_call(work, method, columns, *arguments) for columns in blocks))


def _serially(function: Callable[..., Any], *arguments: Any) -> Any:
    with one_blas_thread():
        return _quietly(function, *arguments)


def _quietly(function: Callable[..., Any], *arguments: Any) -> Any:
    # Non-finite values are found from the sums that they reach.
    with np.errstate(invalid="ignore", over="ignore"):
        return function(*arguments)


def _nothing(*_: Any) -> None:
    pass
