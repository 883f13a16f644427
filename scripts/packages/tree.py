"""Folders of installed files whose programs find their libraries wherever the folder is moved."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
ENV = Path(sys.prefix).resolve()
OWN_LIBRARIES = Path("lib/millrace")
LICENCES = Path("share/millrace/licenses")
SUMMARY = "Serve one language model across unequal machines, and put pipeline bubbles to work"


@dataclass(frozen=True)
class CondaPackage:
    name: str
    version: str
    licences: Path


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def version() -> str:
    return output(BUILD / "bin" / "millrace", "--version").split()[-1]


@cache
def owners() -> dict[str, CondaPackage]:
    """The package that each library of the environment came in."""
    found: dict[str, CondaPackage] = {}
    for path in (ENV / "conda-meta").glob("*.json"):
        record = json.loads(path.read_text())
        licences = Path(record.get("extracted_package_dir", ""), "info", "licenses")
        package = CondaPackage(record["name"], record["version"], licences)
        found |= {file.removeprefix("lib/"): package for file in record["files"] if ".so" in file}
    return found


def binaries(tree: Path) -> list[Path]:
    def is_elf(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"

    return [
        path for path in sorted(tree.rglob("*")) if path.is_file() and not path.is_symlink() and is_elf(path)
    ]


def borrowed_libraries(tree: Path, folder: Path = ENV / "lib") -> set[str]:
    """The libraries in `folder` that the tree's binaries name, and the tree does not hold."""
    files = binaries(tree)
    needed = {name for path in files for name in output("patchelf", "--print-needed", path).split()}
    return {name for name in needed if (folder / name).exists()} - {path.name for path in files}


def toolkit_folders(binary: Path) -> list[str]:
    """Where a GPU's back end was built to find its toolkit, whose libraries are too large to copy."""
    if binary.parent.name != "gpu":
        return []
    named = output("patchelf", "--print-rpath", binary).strip().split(":")
    own = (BUILD.resolve(), ENV)
    return [
        path
        for path in named
        if path.startswith("/") and not any(map(Path(path).resolve().is_relative_to, own))
    ]


def search_in(binary: Path, *folders: Path) -> None:
    """RPATH, not RUNPATH, so that no LD_LIBRARY_PATH can put another ggml in front of ours."""
    paths = [f"$ORIGIN/{os.path.relpath(folder, binary.parent)}" for folder in folders] + toolkit_folders(
        binary
    )
    output("patchelf", "--remove-rpath", binary)
    if paths:
        output("patchelf", "--force-rpath", "--set-rpath", ":".join(paths), binary)


def cut_loose(binary: Path) -> None:
    output(next(ENV.glob("bin/*-strip"), "strip"), "--strip-unneeded", binary)
    search_in(binary)


def stage(tree: Path, *components: str) -> Path:
    """Adds CMake's install components to `tree`, stripped, and cut loose from the build's folders."""
    before = binaries(tree)
    for component in components:
        output("cmake", "--install", BUILD / "cmake", "--prefix", tree, "--component", component)
    for binary in set(binaries(tree)) - set(before):
        cut_loose(binary)
    return tree


def add(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    cut_loose(Path(shutil.copy(source, target)))


def add_llama(tree: Path, portable: bool) -> None:
    """llama.cpp's libraries that the tree's programs name, and its back ends, which they load."""
    built = BUILD / "llama" / "bin"
    while missing := borrowed_libraries(tree, built):
        for name in missing:
            add(built / name, tree / OWN_LIBRARIES / name)
    for back_end in (BUILD / "llama-portable" / "variants" if portable else built).glob("libggml-cpu*.so"):
        add(back_end, tree / OWN_LIBRARIES / back_end.name)
    for back_end in built.glob("gpu/*.so"):
        add(back_end, tree / OWN_LIBRARIES / "gpu" / back_end.name)


def add_licences(tree: Path) -> None:
    """Ours, and those of the libraries that are built from source and linked in."""
    (tree / LICENCES).mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / "LICENSE", tree / LICENCES / "millrace")
    for licence in (BUILD / "deps").glob("*/LICENSE"):
        shutil.copy(licence, tree / LICENCES / re.sub(r"-[\d.]+$", "", licence.parent.name))


def bundle(tree: Path) -> None:
    """Copies in every library that the tree needs, apart from the C library and device drivers."""
    add_licences(tree)
    (tree / OWN_LIBRARIES).mkdir(parents=True, exist_ok=True)
    while missing := borrowed_libraries(tree):
        for name in missing:
            shutil.copyfile(ENV / "lib" / name, tree / OWN_LIBRARIES / name)
            if (package := owners().get(name)) and package.licences.is_dir():
                shutil.copytree(package.licences, tree / LICENCES / package.name, dirs_exist_ok=True)
    for binary in binaries(tree):
        search_in(binary, tree / OWN_LIBRARIES)
