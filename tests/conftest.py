from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def millrace():
    """The path of the built program."""
    return ROOT / "build" / "bin" / "millrace"


@pytest.fixture(scope="session")
def shared():
    """The reference data beside the checkout."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("../shared is absent")
    return folder
