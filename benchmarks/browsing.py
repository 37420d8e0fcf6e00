"""The review page in a real browser, for its tests and its benchmark."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium")
LAPTOP = {"width": 1366, "height": 700}


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield browser
        browser.close()


@contextmanager
def served(folder, *words, cwd=None):
    """The process of `lungdet review`, and the address that it printed."""
    command = [sys.executable, "-m", "lungdet", "review", str(folder), "--open", "False", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=cwd) as process:
        try:
            yield process, next(found[0] for line in process.stdout if (found := re.search(r"http://\S+", line)))
        finally:
            process.kill()


def wait_for_picture(page, canvases=("large", "second", "third")):
    page.wait_for_selector("#veil", state="hidden")
    for name in canvases:
        page.wait_for_selector(f"#{name}[data-slice]:not([data-slice=''])")
