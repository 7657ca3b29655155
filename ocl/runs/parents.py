"""A run's own copy of the checkpoint that it starts from, because a live parent may prune that at any time."""

import hashlib
import shutil
from pathlib import Path

from ocl.errors import OclError
from ocl.runs import ledger
from ocl.runs.checkpoints import Checkpoints
from ocl.runs.folder import RunFolder, RunMetadata, split_checkpoint_name


def keep(run: RunFolder, name: str | None) -> None:
    """Copies the checkpoint `DIR@STEP` into the run's folder, if it might be pruned. Other names need no copy."""
    found = _named(name)
    if not found or kept(run, name):
        return
    parent, metadata, step = found
    steps = parent.checkpoints.steps()
    if step not in steps or steps[-1] == metadata.schedule.steps or parent.checkpoints.manifest(step).get("milestone"):
        return
    discard(run)
    source, draft = parent.checkpoints.state(step).parent, _copies(run, parent).folder / "draft"
    try:
        for folder in (run.parent_copy, draft.parent, draft):
            folder.mkdir()
        for path in sorted(source.rglob("*")):  # `copytree` would also copy a read-only mode, which blocks `discard`.
            target = draft / path.relative_to(source)
            target.mkdir() if path.is_dir() else shutil.copyfile(path, target)
    except OSError as error:
        discard(run)
        raise OclError(f"Cannot copy the checkpoint {name} into {run}: {error}.") from error
    draft.rename(draft.with_name(str(step)))


def kept(run: RunFolder, name: str | None) -> tuple[RunFolder, RunMetadata, int] | None:
    """What `find_checkpoint(name)` gives, but with the run's copy of the checkpoint. None if it has no whole copy."""
    found = _named(name) if run.parent_copy.exists() else None
    if not found:
        return None
    parent, _, step = found
    parent.checkpoints = _copies(run, parent)
    return None if parent.checkpoints.damage(step) else found


def discard(run: RunFolder) -> None:
    """Removes the copy, which a run needs only until it has a checkpoint of its own."""
    shutil.rmtree(run.parent_copy, ignore_errors=True)


def _named(name: str | None) -> tuple[RunFolder, RunMetadata, int] | None:
    path, step = split_checkpoint_name(name or "")
    if step is None or not Path(path).expanduser().is_dir() or not (parent := RunFolder(path)).is_run():
        return None
    metadata = parent.metadata()
    return (parent, metadata, step) if metadata else None


def _copies(run: RunFolder, parent: RunFolder) -> Checkpoints:
    """The folder is named for the parent's first attempt, so another run at the same path is not mistaken for it."""
    identity = repr([str(parent), *(attempt.id for attempt in ledger.read(parent)[:1])])
    return Checkpoints(run.parent_copy / hashlib.sha256(identity.encode()).hexdigest()[:12])
