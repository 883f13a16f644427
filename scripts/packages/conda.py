"""The conda package: everything, with its libraries left to conda-forge."""

import json
import re
import subprocess
import sys
from pathlib import Path

from scripts.packages import tree


def requirements(staged: Path) -> list[str]:
    """The packages whose libraries are linked, pinned as environment.yml pins them."""
    pinned = dict(
        re.findall(r"^  - ([\w.-]+)=(\S+)", (tree.ROOT / "environment.yml").read_text(), re.MULTILINE)
    )
    specs = {"__glibc >=2.34", f"python {pinned['python']}.*"}
    for package in (tree.owners()[name] for name in tree.borrowed_libraries(staged)):
        version, _, build = pinned.get(package.name, "").partition("=")
        limits = f">={package.version}" + (f",{version}.*" if version else "")
        specs.add(f"{package.name} {limits} {build}".strip())
    return sorted(specs)


def build(scratch: Path, channel: Path) -> Path:
    staged = tree.stage(scratch / "conda", "serve", "worker", "harvest", "development")
    tree.add_llama(staged, portable=True)
    site = tree.stage(staged / f"lib/python3.{sys.version_info.minor}/site-packages", "python")
    tree.add_licences(staged)
    manager = site / "millrace" / "bin" / "millrace-harvest"
    manager.unlink()
    manager.symlink_to("../../../../../bin/millrace-harvest")
    for binary in tree.binaries(staged):
        tree.search_in(binary, staged / tree.OWN_LIBRARIES, staged / "lib")

    recipe = {
        "package": {"name": "millrace", "version": tree.version()},
        "build": {
            "script": f'cp -a "{staged}/." "$PREFIX"',
            "dynamic_linking": {"binary_relocation": False},
            "prefix_detection": {"ignore": True},
        },
        "requirements": {"run": requirements(staged)},
        "about": {"license": "Apache-2.0", "summary": tree.SUMMARY},
    }
    path = scratch / "recipe" / "recipe.yaml"
    path.parent.mkdir()
    path.write_text(json.dumps(recipe, indent=1))
    command = [
        "rattler-build",
        "build",
        "--recipe",
        str(path),
        "--output-dir",
        str(channel),
        "--test",
        "skip",
    ]
    done = subprocess.run([*command, "--no-include-recipe"], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stdout + done.stderr)
    return next(channel.glob("*/millrace-*.conda"))
