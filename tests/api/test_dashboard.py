"""The dashboard in headless Chromium. MILLRACE_SCREENSHOTS names a folder in which to keep pictures of it."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests import checkpoints
from tests.api.sample_cluster import HOSTILE_NAME, sample_cluster
from tests.api.scripted import Scripted
from tests.scripted_model import write_model
from tests.serving.cluster import Cluster, import_model, wait_until
from tests.serving.encoders import EMBEDDER

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"])


@contextmanager
def opened(browser, url, **options):
    """Checks that the page throws nothing, runs no injected script and loads nothing from elsewhere."""
    with browser.new_context(**options) as context:
        page = context.new_page()
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        yield page
        assert errors == [] and all(request.startswith((url, "data:")) for request in requests)
        assert page.locator("img").count() == 0 and page.evaluate("window.injected") is None


def keep_picture(page, name):
    if folder := os.environ.get("MILLRACE_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_live_cluster_chats_and_reports_a_killed_worker(browser, tmp_path):
    name = "<img src=x onerror=injected=1>"
    with Cluster(tmp_path) as cluster:
        plan = cluster.plan({"upper": (0, 3), name: (3, 6)})
        cluster.serve(import_model("distilbert/distilgpt2", "q8_0"), "--plan", plan, "--context", 64)
        with opened(browser, cluster.url) as page:
            expect(page.locator("#machines")).to_contain_text("No worker has joined")
            expect(page.locator("#join")).to_contain_text(cluster.address)
            keep_picture(page, "waiting")
            upper = cluster.worker("upper")
            cluster.worker(name)
            expect(page.locator("#state")).to_have_class("serving")
            for picture in ("#layers", "#flow", "#time", "#kv", "#machines", "#events"):
                expect(page.locator(picture)).to_contain_text(name)

            say(page, "Hello")
            expect(page.locator(".route")).to_contain_text(f"upper → {name}")
            expect(page.locator("#tiers")).to_contain_text("own disk")
            expect(page.locator("#stores")).to_contain_text(name)
            upper.kill()
            expect(page.locator("#events")).to_contain_text("upper lost")
            expect(page.locator("#machines")).not_to_contain_text("upper")
            keep_picture(page, "lost")
            cluster.coordinator.kill()
            expect(page.locator("#state")).to_contain_text("does not answer")


def test_it_shows_models_groups_batches_and_keys(browser, tmp_path):
    chat = str(checkpoints.gguf("qwen3"))
    requests = tmp_path / "in.jsonl"
    requests.write_text(json.dumps({"custom_id": "1", "url": "/v1/embeddings", "body": {"input": "mill"}}))
    with Cluster(tmp_path) as cluster:
        cluster.serve(chat, EMBEDDER, "--workers", 2, "--threads", 1, "--tensor-parallel", 2, "--context", 64)
        assert cluster.start("client", "batch", requests, "--url", cluster.url).wait() == 0
        with opened(browser, cluster.url) as page:
            expect(page.locator("#models tr", has_text=EMBEDDER)).to_contain_text("serving")
            expect(page.locator("#layers")).to_contain_text("group")
            expect(page.locator("#batches tr", has_text=EMBEDDER)).to_contain_text("completed")
            expect(page.locator("#keys")).to_contain_text("(no name)")
            keep_picture(page, "pool")
            page.get_by_label("The other cards").select_option(EMBEDDER)
            expect(page.locator("#model")).to_have_text(EMBEDDER)
            expect(page.locator("#chat-card")).to_be_hidden()


def test_it_shows_a_transfer(browser, server):
    cluster = sample_cluster(4)
    cluster["nodes"][0]["transfer"] = {
        "done_bytes": 1e9,
        "total_bytes": 4e9,
        "bytes_per_s": 1e8,
        "left_s": 30,
        "source": "the hub",
    }
    server.script(cluster=cluster)
    with opened(browser, server.url) as page:
        for words in ("the hub", "25% of 4 GB", "30 s"):
            expect(page.locator("#transfers")).to_contain_text(words)


@pytest.mark.parametrize(("width", "scheme"), [(360, "dark"), (1280, "light")])
def test_42_machines_fit_the_screen(browser, server, width, scheme):
    server.script(cluster=sample_cluster(42))
    with opened(browser, server.url, viewport={"width": width, "height": 800}, color_scheme=scheme) as page:
        expect(page.locator("#flow .box")).to_have_count(42)
        expect(page.locator("#flow .box.cut")).to_have_count(3)
        expect(page.locator("#tasks")).to_contain_text("resize")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        keep_picture(page, f"42-{scheme}")


def test_behind_a_key_it_chats_and_shows_replies_and_errors_as_text(browser):
    with Scripted(api_key="secret") as server:
        server.script(cluster=sample_cluster(4), reply=HOSTILE_NAME)
        with opened(browser, server.url, http_credentials={"username": "me", "password": "secret"}) as page:
            expect(page.locator("#machines")).to_contain_text(HOSTILE_NAME)
            say(page, "Hello")
            expect(page.locator(".reply")).to_have_text(HOSTILE_NAME)
            expect(page.locator("#send")).to_have_text("Send")

            server.script(cluster=sample_cluster(4), paused=True, step_us=1000)
            say(page, "Stop this one")
            server.wait_for_running(1)
            page.keyboard.press("Tab")
            page.keyboard.press("Enter")
            server.wait_for_running(0)
            expect(page.locator("#send")).to_have_text("Send")

            server.script(cluster=sample_cluster(4), fail_after=2)
            say(page, "Again")
            expect(page.locator("#conversation .alert")).to_contain_text("no longer fits")


def test_a_long_prompt_is_watched_and_cancelled_and_a_lost_machine_is_named(browser, tmp_path):
    write_model(tmp_path / "model.gguf")
    for curve in ("prompt", "decode"):
        (tmp_path / f"{curve}_bs2time.csv").write_text("0,0\n1,1\n2048,500\n")
    with Cluster(tmp_path) as cluster, ThreadPoolExecutor() as threads:
        cluster.serve(tmp_path / "model.gguf")
        cluster.worker("attic", "--timed", tmp_path)
        cluster.wait_healthy()
        reply = threads.submit(cluster.open, "/v1/completions", {"prompt": [5] * 100_000})
        with opened(browser, cluster.url) as page:
            row = page.locator("#requests tbody tr")
            expect(row).to_contain_text(re.compile(r"prefilling[1-9]\d* of 100000[\d.]+ s"))
            bar = row.get_by_role("progressbar")
            earlier = bar.evaluate("bar => bar.value")
            wait_until(lambda: bar.evaluate("bar => bar.value") > earlier, "more progress")
            keep_picture(page, "progress")
            row.get_by_role("button", name="Cancel").click()
            assert reply.result().status == 410
            expect(page.locator("#requests")).to_have_text("No request is open.")

            cluster.workers["attic"].kill()
            expect(page.locator("#absent")).to_contain_text("attic")
            expect(page.locator("#state")).to_contain_text("attic is missing")
