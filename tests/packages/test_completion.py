import shutil
import subprocess

import pytest

# Each prints the candidates for the last of the words in $LINE. zsh's own completion functions work only in a
# terminal, so `compadd` and `_files` are stood in for.
DRIVERS = {
    "bash": """source "$SCRIPT"; read -ra COMP_WORDS <<<"$LINE"; [[ $LINE == *' ' ]] && COMP_WORDS+=('')
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _millrace; printf '%s\\n' "${COMPREPLY[@]}" """,
    "zsh": """compdef() { :; }; _files() { :; }; compadd() { shift; print -l -- ${(M)@:#${words[CURRENT]}*}; }
        source "$SCRIPT"; words=("${(@s: :)LINE}"); CURRENT=$#words; _millrace""",
    "fish": 'source "$SCRIPT"; complete --do-complete "$LINE" | cut -f1',
}


@pytest.mark.parametrize("shell", DRIVERS)
def test_subcommands_and_flags_complete(shell, millrace, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    script = tmp_path / "script"
    script.write_bytes(subprocess.check_output([millrace, "completion", shell]))
    (tmp_path / "empty").mkdir()

    def candidates(line):
        environment = {
            "SCRIPT": script,
            "LINE": line,
            "HOME": tmp_path,
            "PATH": f"{millrace.parent}:/usr/bin:/bin",
        }
        command = [shutil.which(shell), "-c", DRIVERS[shell]]
        return sorted(
            subprocess.check_output(command, env=environment, cwd=tmp_path / "empty", text=True).split()
        )

    assert candidates("millrace imp") == ["import"]
    assert candidates("millrace cache ") == ["conversations", "list", "prune"]
    assert candidates("millrace cache --json prune --dry") == ["--dry-run"]
    assert candidates("millrace import cache --quant") == ["--quantize"]
    assert candidates("millrace import --quantize ") == []
