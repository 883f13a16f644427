"""`python -m millrace.harvest` is `millrace harvest`, for those who have only the wheel."""

import os
import sys
from pathlib import Path

from . import _map_command, _run


def program() -> str:
    package = Path(__file__).absolute().parent.parent
    # In the wheel, or else beside a build's staged package.
    for folder in (package / "bin", package.parent.parent / "bin"):
        if (folder / "millrace-harvest").exists():
            return str(folder / "millrace-harvest")
    sys.exit(f"error: {package / 'bin' / 'millrace-harvest'} is missing; the installation is incomplete")


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        sys.exit(_run.main(program(), sys.argv[2:]))
    if sys.argv[1:2] == ["map"]:
        sys.exit(_map_command.main(program(), sys.argv[2:]))
    os.execv(program(), [program(), *sys.argv[1:]])


if __name__ == "__main__":
    main()
