"""Run by `make install`, `make package` and `make pip-wheel`."""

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
    staged = tree.stage(scratch / name, "portable-worker")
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


def main() -> None:
    actions = {"install": install, "package": package, "pip-wheel": pip_wheel}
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
