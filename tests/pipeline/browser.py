"""Chromium, and `craftline ui` on free ports."""

import json
import shutil
import subprocess
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.helpers import CRAFTLINE, free_ports, lacking


@contextmanager
def open_page():
    """A page that can reach only files and loopback."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        lacking("Chromium is not installed. Its package is chromium.")
    loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[loopback_only, "--disable-quic"])
        page = browser.new_page(viewport={"width": 1500, "height": 1000})
        page.set_default_timeout(60_000)
        yield page
        browser.close()


def at(link, path):
    """Another page of the UI, with the link's secret."""
    return link.replace("/?", f"{path}?")


@contextmanager
def running_ui(experiment, home, *arguments, cwd):
    """Yields each UI's link."""
    port, mlflow_port = free_ports(2)
    command = [CRAFTLINE, "ui", experiment, "--home", home, f"--port={port}", f"--mlflow-port={mlflow_port}", "--json"]
    with subprocess.Popen([*command, *arguments], cwd=cwd, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield json.loads("".join(process.stdout.readline() for _ in range(4)))
        finally:
            process.terminate()
