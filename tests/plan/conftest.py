import json
import subprocess

import pytest


@pytest.fixture
def run_plan(millrace, tmp_path):
    def run(*arguments):
        command = [millrace, "plan", *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=False)

    return run


@pytest.fixture
def plan(run_plan):
    def run(*arguments):
        done = run_plan(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run
