"""Runs a function over a file's lines, or a command over many files, in the bubbles of all stages."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from ._ledger import Ledger
from ._map_versions import redo_changed_files
from ._run import ask

MOST_CHUNKS = 256
RETRIES = 1000  # Nothing is lost when a worker starts over.
EXAMPLES = """examples:
  millrace harvest map --function score.py:score -o scores.jsonl reviews.txt
  millrace harvest map --embed model.gguf -o vectors.jsonl passages.txt
  millrace harvest map -o packed logs/*.log -- xz -c {}"""


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="millrace harvest map",
        description=__doc__,
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="a JSON Lines file; for a command, a folder"
    )
    work = parser.add_mutually_exclusive_group()
    work.add_argument(
        "--function", metavar="FILE.py:NAME", help="takes a line, and returns what JSON can hold"
    )
    work.add_argument("--generate", metavar="MODEL", help="answer each line with this model")
    work.add_argument("--embed", metavar="MODEL", help="embed each line with this model")
    parser.add_argument("--max-tokens", type=int, default=256, help="in each answer of --generate")
    parser.add_argument(
        "--workers", type=int, help="how many side tasks share the work (default: one a stage)"
    )
    parser.add_argument(
        "--keep-results",
        action="store_true",
        help="go on from results that an earlier version of the code made",
    )
    parser.add_argument("--detach", action="store_true", help="return once they are queued")
    return parser


def read_lines(path: Path) -> list[str]:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not Unicode text; save the file as UTF-8") from None
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return lines if lines[-1] else lines[:-1]


def read_items(options: argparse.Namespace, command: list[str]) -> list[str]:
    if bool(command) == bool(options.function or options.generate or options.embed):
        raise ValueError("give one of --function, --generate, --embed and a command after --")
    if not command:
        return [line for path in options.files for line in read_lines(path)]
    if not any("{}" in word for word in command):
        raise ValueError("the command needs {}, which stands for each file")
    name, count = Counter(path.name for path in options.files).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} files are named {name}, so their results would share a name")
    for path in options.files:
        path.stat()
    return [str(path.absolute()) for path in options.files]


def prepare(folder: Path, job: dict[str, Any], items: list[str]) -> None:
    """An earlier folder for the same job is carried on from."""
    if folder.exists():
        earlier = json.loads((folder / "job.json").read_text())
        if earlier | {"max_tokens": job["max_tokens"]} != job:
            raise ValueError(f"{folder} holds another map's progress; remove it, or choose another output")
        if job["generate"]:  # Only whole answers were kept, and those do not depend on the limit.
            (folder / "job.draft").write_text(json.dumps(job))
            (folder / "job.draft").replace(folder / "job.json")
        (folder / "refusal").unlink(missing_ok=True)
        return
    output = Path(job["output"])
    if output.exists() and not (output.is_dir() and job["command"] and not any(output.glob("*.out"))):
        raise ValueError(f"{output} exists; remove it, or choose another output")
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    size = len(items) // MOST_CHUNKS + 1
    for start in range(0, len(items), size):
        (draft / f"{start}.items").write_text(
            "".join(json.dumps(item) + "\n" for item in items[start : start + size])
        )
    (draft / "job.json").write_text(json.dumps(job))
    if job["command"]:
        output.mkdir(exist_ok=True)
    draft.rename(folder)


def submit(program: str, folder: Path, options: argparse.Namespace) -> list[int]:
    stages = sum(stage["attached"] for stage in ask(program, "report")["stages"])
    mode = "iterative" if options.function else "imperative"
    command = [
        program,
        "submit",
        "--name",
        f"map {options.output.name}",
        "--mode",
        mode,
        "--retries",
        str(RETRIES),
    ]
    command += ["--", sys.executable, "-m", "millrace.harvest._map_worker", str(folder)]
    return [int(subprocess.check_output(command)) for _ in range(max(1, options.workers or stages))]


def follow(program: str, numbers: list[int], ledger: Ledger, total: int) -> int:
    while True:
        began_s = time.monotonic()
        tasks = [task for task in ask(program, "list")["tasks"] if task["id"] in numbers]
        if sys.stderr.isatty():
            print(f"\r{ledger.count_results()} of {total}", end=" ", file=sys.stderr)
        if all(task["result"] for task in tasks):
            break
        time.sleep(max(0.5, 20 * (time.monotonic() - began_s)))
    if ledger.is_whole():
        return 0
    if (ledger.folder / "refusal").exists():
        print("error:", (ledger.folder / "refusal").read_text(), file=sys.stderr)
        return 2
    for task in tasks:
        print(
            f"task {task['id']}: {task['reason']}; see `millrace harvest logs {task['id']}`", file=sys.stderr
        )
    print(
        f"error: {ledger.count_results()} of {total} are done; the same command does the rest",
        file=sys.stderr,
    )
    return 1


def main(program: str, arguments: list[str]) -> int:
    dashes = arguments.index("--") if "--" in arguments else len(arguments)
    parser, command = make_parser(), arguments[dashes + 1 :]
    options = parser.parse_args(arguments[:dashes])
    output = Path(os.path.abspath(options.output))
    folder = output.with_name(output.name + ".progress")
    try:
        items = read_items(options, command)
        job = {name: vars(options)[name] for name in ("function", "generate", "embed", "max_tokens")}
        digest = hashlib.sha256(json.dumps(items).encode()).hexdigest()
        prepare(
            folder, job | {"version": 1, "command": command, "output": str(output), "items": digest}, items
        )
        ledger = Ledger(folder)
        if options.keep_results:
            (folder / "code.json").unlink(missing_ok=True)
        if command:
            redo_changed_files(ledger, items, output)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    numbers = submit(program, folder, options)
    if options.detach:
        print(*numbers)
        return 0
    try:
        status = follow(program, numbers, ledger, len(items))
    except KeyboardInterrupt:
        print("\nIts tasks go on:", *numbers, file=sys.stderr)
        return 130
    if status == 0:
        if not command:
            ledger.publish(output)
        shutil.rmtree(folder)
    return status
