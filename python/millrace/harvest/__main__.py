"""`python -m millrace.harvest` is `millrace harvest`, for those who have only the wheel."""

import os
import sys
from pathlib import Path


def main() -> None:
    package = Path(__file__).absolute().parent.parent
    # In the wheel, or else beside a build's staged package.
    for folder in (package / "bin", package.parent.parent / "bin"):
        program = folder / "millrace-harvest"
        if program.exists():
            os.execv(program, [str(program), *sys.argv[1:]])
    sys.exit(f"error: {package / 'bin' / 'millrace-harvest'} is missing; the installation is incomplete")


if __name__ == "__main__":
    main()
