"""Run by `make install`, `make package`, `make pip-wheel` and `make gpu-bundle`."""

import argparse
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

from scripts.packages import conda, tree, wheels


def installation(scratch: Path) -> Path:
    staged = tree.stage(scratch / "installation", "serve", "worker", "harvest", "development")
    tree.add_llama(staged, portable=False)
    tree.bundle(staged)
    return staged


def install(scratch: Path, prefix: Path) -> None:
    staged = installation(scratch)
    for path in staged.rglob("*"):
        if path.is_file():
            target = prefix / path.relative_to(staged)
            target.parent.mkdir(parents=True, exist_ok=True)
            # By renaming, which leaves a running program its old file.
            os.replace(shutil.copy(path, f"{target}.new"), target)
    print(f"Installed {prefix / 'bin' / 'millrace'}")


def worker_archive(scratch: Path, folder: Path) -> Path:
    name = f"millrace-worker-{tree.version()}-linux-{platform.machine()}"
    staged = tree.stage(scratch / name, "worker")
    tree.add_llama(staged, portable=True)
    tree.bundle(staged)
    return Path(shutil.make_archive(str(folder / name), "gztar", scratch, name, owner="root", group="root"))


def package(scratch: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path in (
        worker_archive(scratch, folder),
        wheels.build(scratch, folder),
        conda.build(scratch, folder / "conda"),
    ):
        print(f"{path.stat().st_size / 1e6:6.1f} MB  {path}")


def pip_wheel(scratch: Path, folder: Path) -> None:
    wheels.build(scratch, folder, installation(scratch))


def gpu_programs(_scratch: Path, folder: Path) -> None:
    """What `make gpu-check` runs, for a machine that can build nothing but its GPU's back end."""
    shutil.rmtree(folder, ignore_errors=True)
    tree.stage(folder, "serve", "worker")
    for program in (
        "cmake/benchmarks/serving/random_model",
        "cmake/tests/architectures/write_models",
        "cmake/tests/architectures/compare_cuts",
        "llama/bin/llama-server",
    ):
        tree.add(tree.BUILD / program, folder / "bin" / Path(program).name)
    tree.add_llama(folder, portable=True)
    shutil.rmtree(folder / tree.OWN_LIBRARIES / "gpu", ignore_errors=True)
    pretend = "libggml-pretend.so"
    tree.add(
        tree.BUILD / "cmake/tests/pretend_gpu" / pretend, folder / tree.OWN_LIBRARIES / "pretend" / pretend
    )
    tree.bundle(folder)


def main() -> None:
    actions = {"install": install, "package": package, "pip-wheel": pip_wheel, "gpu-programs": gpu_programs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=actions)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if sys.platform != "linux":
        sys.exit("error: installing and packaging need Linux; elsewhere, run the programs from build/bin")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            actions[arguments.action](Path(scratch), arguments.folder.expanduser().absolute())
        except OSError as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
