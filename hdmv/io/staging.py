"""Keep a run's unfinished output where it can be resumed, and show it only once it is whole.

A local result is built beside its target and swapped in. An object store cannot rename, so there
the chunks go straight into the target under keys that the old result does not use, and storing
the root's metadata is the swap. In both, a journal says what the run is and how far it has come.
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import shutil
import sys
import uuid
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import zarr

from hdmv.io import documents as docs
from hdmv.io.documents import METADATA, Document, joined
from hdmv.io.files import ZARR_MARKERS
from hdmv.io.folders import Folder, LocalFolder, RemoteFolder
from hdmv.io.locks import LOCK, file_lock, lease
from hdmv.io.stores import Location, StorageOptions, reaching, redacted
from hdmv.io.target import JOURNAL, WORK, check_replaceable, stamp_of, work_folder

MODEL = "model"
_KEPT = "The work so far is kept: continue with --resume (resume=True)."


@dataclass(frozen=True)
class Identity:
    """What a run computes. ``source`` is a fingerprint of the data, or None if they have none."""

    source: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def stamp(self) -> str:
        text = json.dumps([self.source, self.settings], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Permit:
    """A file that exists for as long as a run may write. Each task looks before it does."""

    folder: Folder
    name: str

    def check(self) -> None:
        if not self.folder.exists(self.name):
            raise OSError(
                "This run can no longer write its target: its work was removed, another run has "
                "taken over, or a worker does not share the target's file system."
            )


@contextmanager
def staged(
    target: Location,
    identity: Identity,
    overwrite: bool = False,
    resume: bool = False,
    storage_options: StorageOptions = None,
) -> Iterator[Stage]:
    """Lock a target and begin or resume work on it. A failure keeps what is worth resuming."""
    with ExitStack() as lock:
        with reaching(target):
            folder = Folder.at(target, storage_options)
            kind = LocalStage if isinstance(folder, LocalFolder) else RemoteStage
            stage = kind(folder, redacted(target), identity, overwrite)
            lock.enter_context(stage.locked())
            stage.begin(resume)
        try:
            with reaching("an object store"):  # It may be the source's.
                yield stage
        except BaseException as error:
            with suppress(Exception):  # The disk may be full, or the store out of reach.
                stage.fail(error)
            raise


class Stage:
    """The work of one run on one target.

    Attributes
    ----------
    data : Folder
        Where the chunks go.
    is_published : bool
        Whether the earlier run got as far as showing its result, which is then ``data``.
    is_trusted : bool
        Whether the source is known to be the one that any finished blocks came from.
    """

    data: Folder

    def __init__(self, target: Any, name: str, identity: Identity, overwrite: bool) -> None:
        self.target, self.name, self.identity, self.overwrite = target, name, identity, overwrite
        self.work: Any = work_folder(target)
        self.journal: dict[str, Any] = {}
        self.is_published, self.is_trusted = False, identity.source is not None
        self.permit = Permit(self.work, JOURNAL)

    def begin(self, resume: bool) -> None:
        self.journal = self.work.read_json(JOURNAL)
        if resume and self.journal:
            self._check_same_job()
            self.overwrite |= self.journal["overwrite"]
        if "finishing" in self.journal:
            self._recover(resume)
        is_writing = self.journal and "finishing" not in self.journal
        if resume and not is_writing and stamp_of(self.target) == self.identity.stamp:
            self.is_published, self.data = True, self.target
            return
        check_replaceable(self.target, self.name, self.overwrite)
        if not (resume and is_writing):
            self._discard()
            self.note(
                run=uuid.uuid4().hex,
                source=self.identity.source,
                settings=self.identity.settings,
                overwrite=self.overwrite,
                arrays={},
            )
        self._open_data()

    def _check_same_job(self) -> None:
        before, now = self.journal["settings"], json.loads(json.dumps(self.identity.settings))
        # As text, NaN equals itself.
        changed = [n for n in before | now if json.dumps(before.get(n)) != json.dumps(now.get(n))]
        if changed:
            raise self.refusal(f"the settings have changed ({', '.join(changed)})")
        if self.journal["source"] != self.identity.source:
            if not self.journal.get("bad_data"):
                raise self.refusal("the source has changed")
            # A repair looks like any other change, so each finished block is computed again.
            self.is_trusted = False

    def refusal(self, cause: str) -> ValueError:
        """Make the error that says why the earlier run cannot be resumed."""
        return CannotResumeError(
            f"Cannot resume {self.name}: {cause} since the earlier run. Put that back, or start "
            "again without --resume (resume=True)."
        )

    def note(self, **entries: Any) -> None:
        """Record entries in the journal."""
        self.work.write_json(JOURNAL, self.journal | entries)
        self.journal |= entries

    def place(self, wanted: dict[str, Document]) -> dict[str, Document]:
        """Settle how the arrays are stored: as the earlier run began them, or else as wanted."""
        if self.is_published:
            arrays = {path: self.target.read_json(joined(path, METADATA)) for path in wanted}
        else:
            if not self.journal["arrays"]:
                self.note(arrays=self._make_room(wanted))
            arrays = self.journal["arrays"]
        if _outline(arrays) != _outline(wanted):
            raise self.refusal("the shape or type of the result has changed")
        return {path: arrays[path] | {"attributes": wanted[path]["attributes"]} for path in wanted}

    def commit(self, documents: dict[str, Document], keys: Collection[str]) -> None:
        """Show the result: these nodes by their paths, and these files of data."""
        if not self.is_published:
            self.permit.check()
            self._publish(docs.consolidated(documents), keys)
        if self.journal:
            self._tidy({*keys, *(joined(path, METADATA) for path in documents)})
        self._discard()

    def fail(self, error: BaseException) -> None:
        """Keep the work if a resumed run would gain by it."""
        if self.is_published or isinstance(error, CannotResumeError):
            return
        if not (self.journal.get("fitted") or self._chunks()):
            self._discard()
            return
        if _KEPT not in getattr(error, "__notes__", ()):
            error.add_note(_KEPT)
        if isinstance(error, Exception) and not isinstance(error, OSError):
            self.note(bad_data=True)

    def _chunks(self) -> list[str]:
        """List the chunks that the journal's run has stored."""
        stored = self.data.sizes()
        return [key for key in self._keys(self.journal["arrays"]) if key in stored]

    def _keys(self, arrays: dict[str, Document]) -> Iterator[str]:
        for path, document in arrays.items():
            array = docs.array_at(self.target.store(), path, document)
            yield from (joined(path, key) for key in docs.object_keys(array))

    def locked(self) -> AbstractContextManager[None]:
        raise NotImplementedError

    def draft(self) -> Any:
        """Give a store in which to write a whole Zarr hierarchy, for `commit_draft`."""
        raise NotImplementedError

    def commit_draft(self) -> None:
        raise NotImplementedError

    def _open_data(self) -> None:
        raise NotImplementedError

    def _make_room(self, arrays: dict[str, Document]) -> dict[str, Document]:
        return arrays

    def _publish(self, documents: dict[str, Document], keys: Collection[str]) -> None:
        raise NotImplementedError

    def _recover(self, resume: bool) -> None:
        """Leave the target whole after a run that died while it was showing its result."""
        raise NotImplementedError

    def _tidy(self, kept: set[str]) -> None:
        """Remove the old result."""
        raise NotImplementedError

    def _discard(self) -> None:
        """Remove the journal and all that it describes, short of a result that is shown."""
        raise NotImplementedError


class CannotResumeError(ValueError):
    """The unfinished work at a target is that of another job."""


def _outline(arrays: dict[str, Document]) -> dict[str, Any]:
    return {path: (array.get("shape"), array.get("data_type")) for path, array in arrays.items()}


class LocalStage(Stage):
    """Work in a folder beside the target."""

    def locked(self) -> AbstractContextManager[None]:
        return file_lock(self.work.path, self.name)

    @property
    def _new(self) -> Path:
        # Named by the run, so that workers which outlive one cannot write into the next.
        return self.work.path / f"new-{self.journal['run']}"

    @property
    def _old(self) -> Path:
        return self.work.path / "old"

    def _open_data(self) -> None:
        self._new.mkdir(exist_ok=True)
        self.data = LocalFolder(self._new)
        self.permit = Permit(self.data, "")

    def draft(self) -> Any:
        return self._new

    def commit_draft(self) -> None:
        self._finish()
        self._discard()

    def _publish(self, documents: dict[str, Document], keys: Collection[str]) -> None:
        self.data.remove(self.data.sizes().keys() - keys)
        for path, document in documents.items():
            self.data.write_json(joined(path, METADATA), document)
        self._finish()

    def _finish(self) -> None:
        self.note(finishing=self._new.stat().st_ino)
        self._swap()

    def _swap(self) -> None:
        check_replaceable(self.target, self.name, self.overwrite)
        path = self.target.path
        if not path.exists():
            self._new.rename(path)
        elif not _exchange(self._new, path):
            path.rename(self._old)
            try:
                self._new.rename(path)
            finally:
                self._put_back()

    def _put_back(self) -> None:
        if self._old.exists() and not self.target.exists():
            self._old.rename(self.target.path)

    def _recover(self, resume: bool) -> None:
        self._put_back()
        if resume and self._new.exists() and self._new.stat().st_ino == self.journal["finishing"]:
            self._swap()

    def _tidy(self, kept: set[str]) -> None:
        for folder in (self._new, self._old):
            shutil.rmtree(folder, ignore_errors=True)

    def _discard(self) -> None:
        self.work.remove([JOURNAL])
        self.journal = {}
        for entry in self.work.path.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.name != LOCK:
                entry.unlink()


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, if the system and its file system can."""
    current_folder, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    rename = sys.platform == "linux" and getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (current_folder, bytes(first), current_folder, bytes(second), exchange)
    return rename(*arguments) == 0 if rename else False


class RemoteStage(Stage):
    """Work inside a target on an object store."""

    target: RemoteFolder

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.data = self.target
        with lease(self.work, self.name) as claim:
            self.permit = Permit(self.work, claim)
            yield

    def _open_data(self) -> None:
        pass

    def draft(self) -> Any:
        return (self.work / MODEL).store()

    def commit_draft(self) -> None:
        root = zarr.open_group(self.draft(), mode="r")
        nodes = {"": root, **dict(root.members(max_depth=None))}
        documents = {path: docs.document_of(node) for path, node in nodes.items()}
        drafts = {path: each for path, each in documents.items() if each["node_type"] == "array"}
        arrays = self.place(drafts)
        keys, stored = [], (self.work / MODEL).sizes()
        for key, new_key in zip(self._keys(drafts), self._keys(arrays), strict=True):
            if key in stored:
                self.target.copy(f"{WORK}/{MODEL}/{key}", new_key)
                keys.append(new_key)
        self.commit(documents | arrays, keys)

    def _make_room(self, arrays: dict[str, Document]) -> dict[str, Document]:
        arrays = {
            path: docs.with_other_keys(document, self.target.read_json(joined(path, METADATA)))
            for path, document in arrays.items()
        }
        # Any stray object under one of these keys would pass for a finished chunk.
        self.target.remove(self.target.sizes().keys() & set(self._keys(arrays)))
        return arrays

    def _publish(self, documents: dict[str, Document], keys: Collection[str]) -> None:
        check_replaceable(self.target, self.name, self.overwrite)
        self.note(finishing=documents)
        self._recover(resume=True)

    def _recover(self, resume: bool) -> None:
        documents = self.journal["finishing"]
        root = self.target.read_json(METADATA)
        if len(documents) > 1 and not (root.get("consolidated_metadata") or "shape" in root):
            # The old group would show its members as they are replaced, one by one.
            self.target.remove(ZARR_MARKERS)
        for path in sorted(documents, key=len, reverse=True):
            self.target.write_json(joined(path, METADATA), documents[path])

    def _tidy(self, kept: set[str]) -> None:
        old = [key for key in self.target.sizes().keys() - kept if not key.startswith(f"{WORK}/")]
        self.target.remove(sorted(old, key=lambda key: key not in ZARR_MARKERS))

    def _discard(self) -> None:
        self.permit.check()
        if self.journal and "finishing" not in self.journal:
            self.target.remove(self._chunks())
        self.work.remove([JOURNAL])
        self.journal = {}
        self.work.remove([name for name in self.work.sizes() if not name.startswith(LOCK)])
