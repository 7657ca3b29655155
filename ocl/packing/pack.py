"""`ocl data pack`: writes a source as a TFDS ArrayRecord set, and continues where it was stopped."""

import contextlib
import dataclasses
import errno
import functools
import itertools
import re
import shlex
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ocl.data import packed
from ocl.data.tfds import example_type
from ocl.errors import InputError, OclError, StoppedError
from ocl.packing.draft import VERSION, Draft, Note
from ocl.packing.inputs import open_stream
from ocl.packing.publish import publish
from ocl.packing.stream import Pending, Stream, digest, worked_on
from ocl.packing.writer import Options, ShardWriter, to_record
from ocl.runs.console import counted, log, with_progress
from ocl.runs.stopping import SIGNALS


def pack(source: str, out: Path, options: Options) -> dict[str, Any]:
    draft = Draft(out.expanduser().resolve())
    draft.check_free()
    with _stoppable():
        stream = open_stream(source, options.image_key, options.label_key)
        stamps = [part.stamp() for part in stream.parts]
        identity: dict[str, Any] = {"options": dataclasses.asdict(options), "source_digest": digest(stamps)}
        if not draft.finished.exists():
            with draft.held():
                _check_same_work(draft, stamps, identity["options"])
                command = _command(source, draft.out, options)
                draft.write_plan({"format_version": packed.FORMAT_VERSION, "command": command, **identity})
                _write_shards(draft, stream, stamps, options)
                _check_usable(draft, source)
                publish(draft, stream, identity)
        else:
            _check_already_done(draft, identity)
    return _summary(draft)


@contextlib.contextmanager
def _stoppable() -> Iterator[None]:
    """The draft is sound at every moment, so a signal can end the work at once."""
    handlers = {}
    if threading.current_thread() is threading.main_thread():
        numbers = [
            number for number in SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
        ]
        handlers = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    except KeyboardInterrupt:
        raise StoppedError("The packing is unfinished. The same command continues it.") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OclError("The disk or quota is full. Free some space, and run the same command again.") from error
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _flag(name: str, value: object) -> list[str]:
    flag = f"--{name.replace('_', '-')}"
    return [] if value is None or value is False else [flag] if value is True else [flag, str(value)]


def _command(source: str, out: Path, options: Options) -> str:
    is_path = source != "digits" and not source.startswith("tfds:")
    given = (_flag(name, value) for name, value in vars(options).items() if value != getattr(Options, name))
    place = str(Path(source).expanduser().absolute()) if is_path else source
    return shlex.join(["ocl", "data", "pack", place, "--out", str(out), *itertools.chain(*given)])


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    def words(name: str, value: object) -> str:
        return " ".join(_flag(name, value)) or f"no {_flag(name, True)[0]}"

    changed = [name for name in now if before.get(name) != now[name]]
    return "; ".join(f"{words(name, before.get(name))} then, {words(name, now[name])} now" for name in changed)


def _check_same_work(draft: Draft, stamps: Sequence[str], options: Mapping[str, Any]) -> None:
    """Tar and Parquet files that have not been reached may change, so that a bad download can be replaced."""
    if not draft.notes:
        return
    plan, afresh = draft.plan(), f"To start again, delete {draft.folder} or choose another --out."
    if plan["format_version"] != packed.FORMAT_VERSION:
        raise InputError(f"{draft.out} was begun by another version of ocl. {afresh}")
    if changes := _changes(plan["options"], options):
        raise InputError(f"{draft.out} was begun with other options: {changes}. {afresh}")
    changed = any(note.part >= len(stamps) or note.stamp != stamps[note.part] for note in draft.notes)
    if changed or (draft.is_sealed and plan["source_digest"] != digest(stamps)):
        raise InputError(f"{draft.out} was begun from another source, or its files have changed since. {afresh}")
    log.info("Continuing after %s.", counted(sum(note.examples for note in draft.notes), "image"))


def _check_already_done(draft: Draft, identity: Mapping[str, Any]) -> None:
    manifest = packed.read_manifest(draft.finished)
    assert manifest is not None
    if changes := _changes(manifest["options"], identity["options"]):
        raise InputError(
            f"{draft.out} holds a set that was packed with other options: {changes}. Choose another --out."
        )
    if manifest["source_digest"] != identity["source_digest"]:
        raise InputError(f"{draft.out} holds a set that was packed from other files. Choose another --out.")
    packed.index_of(draft.finished, manifest)
    draft.remove()  # if it was stopped just after the last step
    log.info("%s is packed already.", draft.out)


def _write_shards(draft: Draft, stream: Stream, stamps: Sequence[str], options: Options) -> None:
    example_type()  # before the threads that need it
    last = draft.notes[-1] if draft.notes else None
    first, taken = (0, 0) if last is None else (last.part + 1, 0) if last.ends_part else (last.part, last.taken)
    left = {number: iter(part) for number, part in enumerate(stream.parts) if number >= first}
    skipped = sum(pending.progress for pending in itertools.islice(left.get(first, ()), taken))
    steps = (
        progress
        for number, pending in left.items()
        for progress in _write_part(draft, stream, number, stamps[number], pending, taken * (number == first), options)
    )
    total = sum(stream.parts[number].size for number in left) - skipped
    for _ in with_progress(steps, total, f"Packing ({stream.unit})", size=lambda progress: progress):
        pass


def _write_part(
    draft: Draft, stream: Stream, number: int, stamp: str, pending: Iterator[Pending], taken: int, options: Options
) -> Iterator[int]:
    """Yields its progress. No shard spans two parts."""
    split, shard = stream.parts[number].split, ShardWriter(draft.shard(len(draft.notes)), options)

    def close(ends_part: bool) -> None:
        shard.close()
        sizes = len(shard.contents.paths), draft.shard(len(draft.notes)).stat().st_size
        draft.add(Note(number, stamp, split, taken, ends_part, *sizes, shard.kinds, shard.downsized), shard.contents)

    try:
        for record, progress in worked_on(functools.partial(to_record, options=options), pending):
            if shard.is_full:
                close(ends_part=False)
                shard = ShardWriter(draft.shard(len(draft.notes)), options)
            shard.add(record)
            taken += 1
            yield progress
    except InputError:
        draft.take_back(number)  # its files must change before the packing can go on
        raise
    close(ends_part=True)


def _check_usable(draft: Draft, source: str) -> None:
    if not any(note.kinds for note in draft.notes):
        damaged = (file for number in range(len(draft.notes)) for file in draft.contents(number).damaged)
        first = next(damaged, None)
        draft.take_back(0)
        example = f" For one, {first['path']}: {first['reason']}." if first else ""
        raise InputError(f"No image of {source} can be read.{example}")


def _summary(draft: Draft) -> dict[str, Any]:
    manifest, out = packed.read_manifest(draft.finished), draft.out
    assert manifest is not None
    splits = {
        name: {
            "tfds_name": split["tfds_name"],
            "shards": len(split["shards"]),
            **{key: sum(shard[key] for shard in split["shards"]) for key in ("examples", "bytes")},
        }
        for name, split in manifest["splits"].items()
    }
    if re.fullmatch(r"[a-z][a-z0-9_]*", out.name):
        in_tfds = f"tfds.data_source({f'{out.name}:{VERSION}'!r}, data_dir={str(out.parent)!r})"
    else:
        in_tfds = f"tfds.builder_from_directory({str(draft.finished)!r}).as_data_source()"
    kept = {key: manifest[key] for key in ("format_version", "options", "downsized", "damaged")}
    return {"out": str(out), "splits": splits, "classes": len(manifest["classes"]), **kept, "in_tfds": in_tfds}
