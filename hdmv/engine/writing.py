"""Write the nodes of a Zarr store in one graph, leaving out the blocks that are finished."""

from __future__ import annotations

import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hdmv.engine.plan import Job
from hdmv.engine.progress import announce
from hdmv.engine.run import run
from hdmv.io.documents import Document, array_at, group_document, joined, object_keys
from hdmv.io.source import Node
from hdmv.io.staging import Stage
from hdmv.io.target import STAMP
from hdmv.io.writer import BlockWriter, Layout, Shape

# A block that is being written is held beside its input, its padding and its encoded form.
_COPIES_IN_A_WRITE = 4
# The finished blocks of each array that are computed again, to show that the job is the same.
_SPOT_CHECKS = 2


@dataclass(frozen=True, eq=False)
class Output:
    """A Dask array in the blocks of its writer."""

    path: str
    values: Any
    writer: BlockWriter

    def blocks(self, sizes: Mapping[str, int], stored: bool) -> list[Block]:
        """List the blocks that are stored, or those that are not."""
        every = np.ndindex(self.values.numblocks) if self.values.size else ()
        return [(self, i) for i in every if self.writer.is_stored(i, self.path, sizes) == stored]


Block = tuple[Output, Shape]


class Writing:
    """The writing of nodes to a stage. ``in_memory`` keeps it off any cluster."""

    def __init__(
        self, stage: Stage, nodes: Mapping[str, Node], layout: Layout, job: Job, in_memory: bool
    ) -> None:
        self.stage, self.job, self.in_memory = stage, job, in_memory
        self.outputs: list[Output] = []
        self.small: dict[str, Any] = {}
        wanted = _documents(nodes, layout)
        root = wanted[""]["attributes"]
        if isinstance(root.get("hdmv"), dict):
            root["hdmv"] = root["hdmv"] | {STAMP: stage.identity.stamp}
        arrays = stage.place({path: each for path, each in wanted.items() if "shape" in each})
        self.documents = wanted | arrays
        self.arrays = {
            path: array_at(stage.data.store(), path, document) for path, document in arrays.items()
        }
        earlier = stage.journal.get("blocks", {})
        for path, array in self.arrays.items():
            values = nodes[path].values
            if _is_lazy(values):
                # A block larger than the earlier run's would write finished chunks again.
                block = tuple(map(min, values.chunksize, earlier.get(path, values.chunksize)))
                writer = BlockWriter(array, block, stage.permit)
                self.outputs.append(Output(path, values.rechunk(writer.block), writer))
            else:
                self.small[path] = values

    def write(self) -> None:
        """Store all that is missing, once the blocks of any earlier run are found to belong."""
        sizes = self.stage.data.sizes()
        finished = [output.blocks(sizes, stored=True) for output in self.outputs]
        missing = self._missing(sizes)
        if n_finished := sum(map(len, finished)):
            self._check(finished)
            announce(f"Resuming: {n_finished:,} of {n_finished + len(missing):,} blocks are done.")
        if self.stage.is_published:
            if missing:
                raise self.stage.refusal("the target has lost blocks")
            return
        # What is finished is now known to come from the present source.
        blocks = {output.path: output.writer.block for output in self.outputs}
        self.stage.note(blocks=blocks, source=self.stage.identity.source, bad_data=False)
        self._run(missing, "write", "Writing")
        for path, values in self.small.items():
            self.arrays[path][...] = values
        if self._missing(self.stage.data.sizes()):
            raise OSError(f"Blocks that were written to {self.stage.name} have gone missing.")

    def commit(self) -> None:
        """Show the result."""
        keys = {joined(path, key) for path, a in self.arrays.items() for key in object_keys(a)}
        self.stage.commit(self.documents, keys)

    def _missing(self, sizes: Mapping[str, int]) -> list[Block]:
        return [block for output in self.outputs for block in output.blocks(sizes, stored=False)]

    def _check(self, finished: list[list[Block]]) -> None:
        if self.stage.is_trusted:
            finished = [blocks[:: max(1, len(blocks) - 1)][:_SPOT_CHECKS] for blocks in finished]
        if not self._run([block for blocks in finished for block in blocks], "matches", "Checking"):
            raise self.stage.refusal("the source, the model or the settings have changed")

    def _run(self, blocks: Sequence[Block], action: str, label: str) -> bool:
        if not blocks:
            return True
        largest = max(math.prod(o.writer.block) * o.values.dtype.itemsize for o in self.outputs)
        wanted = self.job.threads + max(output.writer.waiting_threads for output in self.outputs)
        threads = min(wanted, max(1, self.job.memory // (_COPIES_IN_A_WRITE * largest)))
        return run(*block_graph(blocks, action), label, threads, self.in_memory)


def block_graph(blocks: Sequence[Block], action: str) -> tuple[dict[Any, Any], str]:
    """Give the graph that calls a method of the writers on these blocks, and its last key."""
    import dask.array as da
    from dask.highlevelgraph import HighLevelGraph
    from dask.optimization import cull
    from dask.task_spec import List, Task, TaskRef

    inputs = [(output.values.name, *index) for output, index in blocks]
    merged = HighLevelGraph.merge(*(output.values.dask for output in {o for o, _ in blocks}))
    graph, dependencies = cull(dict(da.Array.__dask_optimize__(merged, inputs)), inputs)
    shared = {key for keys in dependencies.values() for key in keys}
    can_fuse = len(set(inputs)) == len(inputs)
    name = f"hdmv-{action}-{uuid.uuid4().hex}"
    keys: list[tuple[str, int]] = []
    for (output, index), key in zip(blocks, inputs, strict=True):
        # Made and stored in one task, a block never waits in memory or moves between workers.
        is_own = can_fuse and isinstance(graph[key], Task) and key not in shared
        values = graph.pop(key) if is_own else TaskRef(key)
        keys.append((name, len(keys)))
        graph[keys[-1]] = Task(keys[-1], getattr(output.writer, action), index, values)
    last = f"all-{name}"
    graph[last] = Task(last, all, List(*map(TaskRef, keys)))
    return graph, last


def _is_lazy(values: Any) -> bool:
    return hasattr(values, "dask")


def _documents(nodes: Mapping[str, Node], layout: Layout) -> dict[str, Document]:
    groups = {path[:i] for path in nodes for i, letter in enumerate(path) if letter == "/"}
    documents = {path: group_document() for path in {"", *groups}}
    for path, node in nodes.items():
        values = node.values
        if values is None:
            documents[path] = group_document(dict(node.attributes))
            continue
        # In a group, chunks and shards are for the results that have as many axes.
        axes = len(layout.chunks or layout.shards or ())
        fits = not path or (_is_lazy(values) and values.ndim == axes)
        documents[path] = (layout if fits else replace(layout, chunks=None, shards=None)).describe(
            values.shape,
            values.dtype,
            values.chunksize if _is_lazy(values) else values.shape,
            dimension_names=node.dimension_names,
            attributes=dict(node.attributes),
        )
    return documents
