"""Runs clang-format, clang-tidy, ruff and mypy. clang-tidy's passes are cached by what each file includes."""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from scripts.nested_braces import clang_tidy_flags

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "cmake"
TOOLS = Path(sys.executable).parent
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "millrace-lint"


def run(tool: str, *arguments: str | Path) -> bool:
    return subprocess.run([TOOLS / tool, *arguments], cwd=ROOT, check=False).returncode == 0


def sources(paths: list[str], *suffixes: str) -> list[Path]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *paths]
    names = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return [ROOT / name for name in names if name.endswith(suffixes) and (ROOT / name).exists()]


@cache
def own_includes(path: Path) -> list[Path]:
    names = re.findall(r'#include [<"]([^>"]+)[>"]', path.read_text())
    names = [name.replace("_generated.h", ".fbs") for name in names]
    places = [folder / name for name in names for folder in (path.parent, ROOT / "src", ROOT / "include")]
    return [place.resolve() for place in places if place.is_file()]


def fingerprint(source: Path) -> str:
    """Covers the file, the project's headers that it reaches, the checks and the libraries' versions."""
    reached = [source]
    for path in reached:
        reached.extend(header for header in own_includes(path) if header not in reached)
    settings = [ROOT / ".clang-tidy", ROOT / "environment.yml", ROOT / "tests" / "environment.yml"]
    settings.append(ROOT / "scripts" / "nested_braces.py")
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in settings + reached)).hexdigest()


def tidy(source: Path, command: str) -> bool:
    stamp = PASSED / fingerprint(source)
    if stamp.exists():
        return True
    words = shlex.split(command)
    flags = words[1 : words.index("-o")]
    prefix = Path(words[0]).resolve().parent.parent
    sysroots = [f"--sysroot={folder}" for folder in prefix.glob("*-conda-linux-gnu/sysroot")]
    toolchain = [f"--gcc-install-dir={folder}" for folder in prefix.glob("lib/gcc/*/*") if folder.is_dir()]
    arguments = [*flags, *sysroots, *toolchain, "-isystem", str(prefix / "include"), "-w"]
    result = subprocess.run(
        [TOOLS / "clang-tidy", "--quiet", *clang_tidy_flags(), source, "--", *arguments],
        cwd=BUILD,
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    PASSED.mkdir(parents=True, exist_ok=True)
    stamp.touch()
    return True


def tidy_all(files: list[Path]) -> bool:
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    # A file that the build compiles together with its target's others is checked with them too.
    units = {source: unit for unit in commands for source in [unit, *own_includes(unit)]}
    for source in files:
        if source not in units:
            print(f"clang-tidy: {source.relative_to(ROOT)} is not part of this build", flush=True)
    built = sorted({units[source] for source in files if source in units})
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return all(list(pool.map(lambda source: tidy(source, commands[source]), built)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", help="files or folders to check (default: all)")
    parser.add_argument("--format", action="store_true", help="rewrite the files' layout; check nothing else")
    options = parser.parse_args()
    cpp = sources(options.paths, ".cpp", ".h", ".cu")
    python = sources(options.paths, ".py", ".pyi")
    results: dict[str, bool] = {}
    if cpp:
        mode = ["-i"] if options.format else ["--dry-run", "--Werror"]
        results["clang-format"] = run("clang-format", *mode, *cpp)
    if python:
        results["ruff format"] = run("ruff", "format", *([] if options.format else ["--check"]), *python)
        results["ruff check"] = run("ruff", "check", *(["--fix"] if options.format else []), *python)
    if not options.format:
        if python:
            results["mypy"] = run("mypy")
        results["clang-tidy"] = tidy_all([source for source in cpp if source.suffix == ".cpp"])
    for tool, passed in results.items():
        print(f"{tool}: {'ok' if passed else 'FAILED'}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
