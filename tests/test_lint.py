"""The project's own clang-tidy check finds the initializers that GCC gets wrong, and no others."""

import re
import subprocess
import sys
from pathlib import Path

from scripts.nested_braces import clang_tidy_flags

SOURCE = """\
struct Text { Text(); Text(const Text&); ~Text(); };
struct Inner { Text a; int b = 1; };
struct Middle { Inner inner; int c = 1; };
struct Outer { Text x; Inner inner; Text y; };
struct Deep { Middle middle; Text y; };
Text read();
Outer omitted() { return {.y = read()}; }  // wrong
Outer written() { return {Text(), {Text(), 1}, read()}; }  // wrong
Deep deeper() { return {.y = read()}; }  // wrong
Outer named() { return {Text(), Inner{Text(), 1}, read()}; }
Outer inside() { return {Text(), {read(), 1}}; }
Outer earlier() { return {.x = read()}; }
"""


def test_nested_braces_before_a_call_are_found(tmp_path):
    (tmp_path / "sample.cpp").write_text(SOURCE)
    tidy = Path(sys.executable).with_name("clang-tidy")
    command = [tidy, *clang_tidy_flags(), tmp_path / "sample.cpp", "--", "-std=c++20"]
    said = subprocess.run(command, capture_output=True, text=True).stdout
    found = {int(line) for line in re.findall(r"sample.cpp:(\d+):.*custom-nested-braces", said)}
    assert found == {number for number, line in enumerate(SOURCE.splitlines(), 1) if "wrong" in line}
