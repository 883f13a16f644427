"""The wheel of the Python API and millrace-harvest: one file for every CPython from 3.10 on."""

import os
import platform
import shutil
import sys
from pathlib import Path

from scripts.packages import tree

# nanobind's stable ABI begins with 3.12, so these each get a module of their own beside the build's.
OLDER_PYTHONS = ("3.10", "3.11")


def add_module(staged: Path, python: str, scratch: Path) -> None:
    prefix = tree.BUILD / "deps" / f"python-{python}"
    spec = scratch / "python.yml"
    spec.write_text(f"dependencies:\n  - python={python}\n")
    tree.output(tree.ROOT / "scripts" / "environment.sh", prefix, spec)

    nanobind = Path(tree.output(sys.executable, "-m", "nanobind", "--include_dir").strip()).parent
    includes = [prefix / "include" / f"python{python}", tree.ROOT / "include", nanobind / "include"]
    includes.append(nanobind / "ext" / "robin_map" / "include")
    flags = ["-std=c++20", "-Os", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-DNDEBUG"]
    compiler = os.environ.get("CXX", "c++")
    objects = []
    for source in (tree.ROOT / "python" / "core.cpp", nanobind / "src" / "nb_combined.cpp"):
        objects.append(scratch / f"{source.stem}.o")
        tree.output(
            "ccache", compiler, *flags, *(f"-I{path}" for path in includes), "-c", source, "-o", objects[-1]
        )

    suffix = f"cpython-{python.replace('.', '')}-{platform.machine()}-linux-gnu.so"
    module = staged / "millrace" / "harvest" / f"_core.{suffix}"
    client = tree.BUILD / "cmake" / "src" / "harvest" / "libmillrace_harvest.a"
    private_runtime = ["-static-libstdc++", "-static-libgcc", "-Wl,--exclude-libs,ALL,--gc-sections"]
    tree.output(compiler, "-shared", "-s", *objects, client, *private_runtime, "-o", module)
    tree.search_in(module)


def build(scratch: Path, folder: Path, installation: Path | None = None) -> Path:
    """With `installation`, the wheel also carries that tree's programs and libraries."""
    name = f"millrace-{tree.version()}"
    staged = tree.stage(scratch / "wheel", "python")
    for python in OLDER_PYTHONS:
        add_module(staged, python, scratch)

    info = staged / f"{name}.dist-info"
    (info / "licenses").mkdir(parents=True)
    shutil.copy(tree.ROOT / "LICENSE", info / "licenses")
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.4\nName: millrace\nVersion: {tree.version()}\nSummary: {tree.SUMMARY}\n"
        f"License-Expression: Apache-2.0\nLicense-File: LICENSE\nRequires-Python: >={OLDER_PYTHONS[0]}\n"
    )
    tag = f"py3-none-linux_{platform.machine()}"
    (info / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: millrace\nRoot-Is-Purelib: false\nTag: {tag}\n"
    )
    if installation is None:
        script = "millrace-harvest = millrace.harvest.__main__:main"
        (info / "entry_points.txt").write_text(f"[console_scripts]\n{script}\n")
    else:
        data = staged / f"{name}.data"
        data.mkdir()
        shutil.move(installation / "bin", data / "scripts")
        shutil.move(installation, data / "data")

    packed = scratch / "packed"
    packed.mkdir()
    tree.output(sys.executable, "-m", "wheel", "pack", staged, "--dest-dir", packed)
    folder.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(next(packed.iterdir()), folder))
