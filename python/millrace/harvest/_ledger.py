"""The results of a map, kept so that workers on any host may die at any moment.

Items are in chunks. A worker locks a chunk's file and appends one line for each item, so a whole line
is a result and anything after the last newline is not.
"""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


class Ledger:
    """`folder` holds N.items for each chunk, with one item a line."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.chunks = sorted(folder.glob("*.items"), key=lambda path: int(path.stem))

    def count_results(self) -> int:
        return sum(path.read_bytes().count(b"\n") for path in self.folder.glob("*.results"))

    def is_whole(self) -> bool:
        return all(chunk.with_suffix(".done").exists() for chunk in self.chunks)

    def work(self, answer: Callable[[bytes], bytes]) -> Iterator[bool]:
        """Yields True after each item, and False when others hold the rest. No answer has a newline."""
        while not self.is_whole():
            for chunk in self.chunks:
                if not chunk.with_suffix(".done").exists():
                    yield from self._work_on(chunk, answer)
            yield False

    def _work_on(self, chunk: Path, answer: Callable[[bytes], bytes]) -> Iterator[bool]:
        with chunk.with_suffix(".results").open("ab+") as results:
            try:
                fcntl.flock(results, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            results.seek(0)
            written = results.read()
            results.truncate(written.rfind(b"\n") + 1)
            for item in chunk.read_bytes().split(b"\n")[written.count(b"\n") : -1]:
                results.write(answer(item) + b"\n")
                results.flush()
                yield True
            os.fsync(results.fileno())
            chunk.with_suffix(".done").touch()

    @contextmanager
    def reopened(self, chunk: Path) -> Iterator[None]:
        """Forgets a chunk's results, and keeps workers off it meanwhile."""
        with chunk.with_suffix(".results").open("ab") as results:
            try:
                fcntl.flock(results, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(
                    f"an earlier run's task is at work in {self.folder}; cancel it first"
                ) from None
            chunk.with_suffix(".done").unlink(missing_ok=True)
            results.truncate(0)
            yield

    def publish(self, output: Path) -> None:
        """Several workers may do this at once, since all write the same bytes."""
        published = self.folder / "published"
        if published.exists() and output.exists():
            return
        draft = self.folder / f"{os.uname().nodename}-{os.getpid()}.draft"
        with draft.open("wb") as whole:
            for chunk in self.chunks:
                with chunk.with_suffix(".results").open("rb") as results:
                    shutil.copyfileobj(results, whole)
            whole.flush()
            os.fsync(whole.fileno())
        draft.replace(output)
        published.touch()
