import json
import lzma
import os
import random

import pytest
from millrace.harvest._ledger import Ledger

from benchmarks.harvest.host import BUILD
from tests.scripted_model import write_model

FUNCTION = """
import os
def shout(line):
    if line == "bad" and not os.path.exists("mended"):
        raise ValueError("no such word")
    with open("calls", "a") as calls:
        print(line, file=calls)
    return line.upper()
"""


@pytest.fixture
def stages(host, pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipeline(0), pipeline(1)


def test_a_function_over_lines_goes_on_after_a_failure(host, stages, tmp_path):
    lines = [f"é {number}" for number in range(600)] + ["", "bad", "a\u2028b"]
    (tmp_path / "work.py").write_text(FUNCTION)
    (tmp_path / "in.txt").write_bytes("\r\n".join(lines).encode("utf-16"))
    command = ["map", "--function", "work.py:shout", "-o", "out.jsonl", "in.txt"]
    failed = host.run(*command)
    assert failed.returncode == 1 and not (tmp_path / "out.jsonl").exists()
    assert "This item failed: 'bad'" in host.output("logs", 1) + host.output("logs", 2)
    (tmp_path / "mended").touch()
    host.output(*command)
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())) == list(
        map(str.upper, lines)
    )
    assert sorted((tmp_path / "calls").read_text().split("\n")[:-1]) == sorted(lines)
    assert "out.jsonl exists" in host.run(*command).stderr


@pytest.mark.parametrize("edited", ["work.py", "helper.py"])
def test_results_of_changed_code_are_kept_only_if_the_user_says_so(host, stages, tmp_path, edited):
    (tmp_path / "in.txt").write_text("1\n2\nthree\n")
    (tmp_path / "helper.py").write_text("read = int\n")
    (tmp_path / "work.py").write_text("from helper import read\n")
    command = ["map", "--function", "work.py:read", "--workers", 1, "-o", "out.jsonl", "in.txt"]
    assert host.run(*command).returncode == 1
    (tmp_path / edited).write_text("read = str.upper\n")
    refused = host.run(*command)
    assert refused.returncode == 2 and f"{edited} changed" in refused.stderr
    host.output(*command, "--keep-results")
    assert (tmp_path / "out.jsonl").read_text().split() == ["1", "2", '"THREE"']


@pytest.mark.parametrize("has_stamps", [True, False], ids=["now", "the released progress folder"])
def test_only_a_file_that_has_changed_is_done_again(host, stages, tmp_path, has_stamps):
    for name, text in [("a", "same"), ("b", "old"), ("c", "bad")]:
        (tmp_path / name).write_text(text)
    script = 'echo "$0" >>calls; ! grep -q bad "$0" && cat "$0"'
    command = ["map", "--workers", 1, "-o", "out", *"abc", "--", "sh", "-c", script, "{}"]
    assert host.run(*command).returncode == 1
    for name in () if has_stamps else ("files.json", "code.json"):
        (tmp_path / "out.progress" / name).unlink()
    (tmp_path / "b").write_text("new")
    (tmp_path / "c").write_text("good")
    host.output(*command)
    assert [(tmp_path / "out" / f"{name}.out").read_text() for name in "abc"] == ["same", "new", "good"]
    assert [line[-1] for line in (tmp_path / "calls").read_text().splitlines()] == list("abcbc")


def test_an_empty_answer_is_no_result(host, stages, tmp_path):
    host.environment["PATH"] = f"{BUILD / 'bin'}:{host.environment['PATH']}"
    write_model(tmp_path / "silent.gguf")
    (tmp_path / "in.txt").write_text("Hello\n")
    assert (
        host.run("map", "--generate", "silent.gguf", "--workers", 1, "-o", "out.jsonl", "in.txt").returncode
        == 1
    )
    assert "empty answer" in host.output("logs", 1) and not (tmp_path / "out.jsonl").exists()


def test_a_command_over_files(host, stages, tmp_path):
    names = ["two words", "-dash", "$(x)", "{}"]
    for name in names:
        (tmp_path / name).write_text(name * 1000)
    host.output("map", "-o", "packed", *(f"./{name}" for name in names), "--", "xz", "-c", "{}")
    assert {
        path.stem: lzma.decompress(path.read_bytes()).decode() for path in (tmp_path / "packed").iterdir()
    } == {name: name * 1000 for name in names}


@pytest.mark.parametrize(
    ("flag", "model"),
    [
        ("--generate", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("--embed", "sentence-transformers/all-MiniLM-L6-v2"),
    ],
)
def test_a_model_over_lines(host, stages, tmp_path, flag, model):
    host.environment["PATH"] = f"{BUILD / 'bin'}:{host.environment['PATH']}"
    (tmp_path / "in.txt").write_text("What is the capital of France?\nWhat is the capital of Italy?\n")
    command = ["map", flag, model, "--workers", 1, "-o", "out.jsonl", "in.txt"]
    if flag == "--generate":
        assert host.run(*command, "--max-tokens", 2).returncode == 1
        assert "cut short" in host.output("logs", 1)
    host.output(*command)
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    if flag == "--generate":
        assert "Paris" in first and "Rome" in second
    else:
        assert 0.4 < sum(a * b for a, b in zip(first, second, strict=True)) < 0.9


def run_schedule(seed, folder):
    """Workers step, sit parked or die in a random order, some in the middle of writing a result."""
    chance = random.Random(seed)
    items = [b"%d" % number for number in range(chance.randint(1, 12))]
    size = chance.randint(1, 5)
    for start in range(0, len(items), size):
        (folder / f"{start}.items").write_bytes(
            b"".join(item + b"\n" for item in items[start : start + size])
        )
    ledger, calls, torn, last = Ledger(folder), [], [], {}

    def start(name):
        def answer(item):
            calls.append(item)
            last[name] = item
            return b"result of " + item

        return ledger.work(answer)

    workers = {name: start(name) for name in range(chance.randint(1, 4))}
    for _ in range(1000):
        if not workers:
            break
        name = chance.choice(list(workers))
        if not next(workers[name], False):
            workers.pop(name).close()
        elif chance.random() < 0.3:
            if chance.random() < 0.5:
                torn.append(last[name])
                results = folder / f"{int(last[name]) // size * size}.results"
                os.truncate(results, results.stat().st_size - chance.randint(1, 11))
            workers[name].close()
            workers[name] = start(name)
    assert ledger.is_whole(), seed
    ledger.publish(folder / "out")
    assert (folder / "out").read_bytes().splitlines() == [b"result of " + item for item in items], seed
    assert sorted(calls) == sorted(items + torn), seed


def test_no_schedule_of_faults_loses_or_repeats_an_item(tmp_path):
    for seed in range(int(os.environ.get("MAP_SCHEDULES", "200"))):
        run_schedule(seed, tmp_path)
        for path in tmp_path.iterdir():
            path.unlink()
