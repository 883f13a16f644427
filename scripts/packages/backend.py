"""Lets `pip install git+URL` build and install all of Millrace, tuned to this machine, by running make.

Arguments for make go in a config setting: pip install -C make=GPU=cuda ...
"""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path


def build_wheel(
    wheel_directory: str, config_settings: dict[str, str] | None = None, metadata_directory: str | None = None
) -> str:
    # pip's isolation is meant for its own Python, and would hide the packages of the one in build/env.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    arguments = shlex.split((config_settings or {}).get("make", ""))
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["make", "pip-wheel", f"WHEEL_DIR={folder}", *arguments], env=environment, check=True)
        return Path(shutil.copy(next(Path(folder).iterdir()), wheel_directory)).name
