"""The manual names only things that exist: files, make targets, commands and flags."""

import re
import shlex
import subprocess
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def code_of(page):
    """Each line of a shell block, and each span of inline code."""
    text = page.read_text().replace("\\\n", " ")
    blocks = re.findall(r"```(?:sh|console)\n(.*?)```", text, re.S)
    prose = re.sub(r"```.*?```", "", text, flags=re.S)
    return [line for block in blocks for line in block.splitlines()] + re.findall(r"`([^`\n]+)`", prose)


@cache
def make_targets():
    """Asks make for its rules, since some targets' names are computed."""
    command = ["make", "--print-data-base", "--question", "clean"]
    rules = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    return set(re.findall(r"^([a-z-]+):", rules, re.M))


@cache
def help_of(*command):
    return subprocess.run([*command, "--help"], capture_output=True, text=True, check=True).stdout


@every_page
def test_links_and_source_paths_exist(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    links = [link for link in re.findall(r"\]\(([^)#]+)", prose) if "://" not in link]
    assert [link for link in links if not (page.parent / link).exists()] == []
    sources = [code for code in code_of(page) if re.fullmatch(r"[a-z_]+/[a-z_/]+\.(cpp|h|py|sh)", code)]
    assert [
        path for path in sources if not any((ROOT / top / path).exists() for top in ("", "src", "include"))
    ] == []


@every_page
def test_make_targets_exist(page):
    named = {
        target
        for code in code_of(page)
        for target in re.findall(r"(?:^|&& )make ([a-z][a-z-]*)(?: |$)", code)
    }
    assert named - make_targets() == set()


@every_page
def test_commands_take_the_flags_shown(page, millrace):
    for code in code_of(page):
        if not (found := re.match(r"(?:\$ )?(?:\w+=\S+ )*(?:build/bin/)?millrace ([a-z].*)", code)):
            continue
        words = shlex.split(re.split(r" -- | \| ", found[1])[0], comments=True)
        depth = 2 if words[0] in ("harvest", "cache", "models") and words[1:] and words[1].isalpha() else 1
        usage = help_of(millrace, *words[:depth])
        assert words[depth - 1] in usage, code
        flags = [word.split("=")[0] for word in words if re.match(r"--[a-z]", word)]
        assert [flag for flag in flags if flag not in usage] == [], code
