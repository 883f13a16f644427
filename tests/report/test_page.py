"""The plan's page, as a browser draws it."""

import html
import json
import re
import shutil
import subprocess

import pytest

NAME = "</script><img src=x onerror=alert(1)>"


def test_the_page_draws_every_picture_and_keeps_names_as_text(millrace, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("chromium is not installed")
    cluster, page = tmp_path / "cluster.toml", tmp_path / "plan.html"
    cluster.write_text(f'machines = [{{ name = {json.dumps(NAME)}, device = "L4" }}, {{ device = "T4" }}]')
    subprocess.run(
        [millrace, "plan", cluster, "--model", "llama2-13b", "--report", page],
        check=True,
        capture_output=True,
    )
    assert not re.search(r"https?://(?!www\.w3\.org/2000/svg)", page.read_text())

    command = [
        browser,
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={tmp_path}/browser",
    ]
    dom = subprocess.run(
        [*command, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=100, check=True
    ).stdout
    drawn = dom[dom.index("<main>") : dom.index("</main>")]
    for expected in ("Layers by machine", "Petals", "Swarm", 'class="box cut"', f">{html.escape(NAME)}<"):
        assert expected in drawn
    assert "<img" not in re.sub(r'title="[^"]*"', "", drawn)
