"""Keeps one map's results from mixing versions of its code, its model or its input files."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from ._ledger import Ledger

SCRIPT_SUFFIXES = {".py", ".sh", ".pl", ".rb", ".js", ".awk", ".R", ".jl"}


def hashes_of(files: Iterable[Path]) -> dict[str, str]:
    return {str(file.absolute()): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def own_modules() -> list[Path]:
    """The source files that this process has imported, other than Python's own and installed packages."""
    installed = [Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[1]]
    names = [
        vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")
    ]
    files = [Path(name) for name in names if isinstance(name, str) and os.path.isfile(name)]
    return [
        file
        for file in files
        if "site-packages" not in file.parts and not any(map(file.is_relative_to, installed))
    ]


def scripts_in(words: list[str]) -> list[Path]:
    def is_script(file: Path) -> bool:
        with file.open("rb") as stream:
            return file.suffix in SCRIPT_SUFFIXES or stream.read(2) == b"#!"

    return [Path(word) for word in words if os.path.isfile(word) and is_script(Path(word))]


def pin_code(ledger: Ledger, hashes: dict[str, str]) -> None:
    """Records what a worker is about to run. Exits if the results so far came from something else."""
    with (ledger.folder / "code.json").open("a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        pinned = json.loads(record.read() or "{}")
        changed = [name for name, digest in hashes.items() if pinned.get(name, digest) != digest]
        if changed and ledger.count_results() > 0:
            message = (
                f"{', '.join(changed)} changed after some results were made. Give --keep-results if those "
                f"are still right, or remove {ledger.folder} to start again"
            )
            (ledger.folder / "refusal").write_text(message)
            sys.exit(message)
        if pinned | hashes != pinned:
            record.truncate(0)
            record.write(json.dumps(pinned | hashes))


def result_of(file: str, output: Path) -> Path:
    return output / (Path(file).name + ".out")


def redo_changed_files(ledger: Ledger, files: list[str], output: Path) -> None:
    """Drops a command's result for each file that has changed since the map was last started."""
    record = ledger.folder / "files.json"
    before = json.loads(record.read_text()) if record.exists() else {}
    started_ns = (ledger.folder / "job.json").stat().st_mtime_ns
    stamps, changed = {}, set()
    for file in files:
        status = os.stat(file)
        stamps[file] = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        if before[file] != stamps[file] if file in before else status.st_ctime_ns >= started_ns:
            changed.add(file)
    for chunk in ledger.chunks if changed else []:
        if stale := changed.intersection(map(json.loads, chunk.read_bytes().splitlines())):
            with ledger.reopened(chunk):
                for file in stale:
                    result_of(file, output).unlink(missing_ok=True)
    record.with_suffix(".draft").write_text(json.dumps(stamps))
    record.with_suffix(".draft").replace(record)
