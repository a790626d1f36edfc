"""Servers on loopback for tests: the real command, and scripted stand-ins for older servers."""

import json
import os
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests

from tests.helpers import CRAFTLINE, TOY


@contextmanager
def serving(home, *overrides, source=TOY, port=0, wait=True, **environment):
    """Yields the address and the process."""
    command = [
        CRAFTLINE,
        "serve",
        source,
        f"--port={port}",
        "--home",
        home,
        "--json",
        *(f"--set={o}" for o in overrides),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            url = json.loads("".join(process.stdout.readline() for _ in range(3)))["url"]
            while wait and not requests.get(f"{url}/health").ok:
                time.sleep(0.1)
            yield url, process
        finally:
            process.terminate()


@contextmanager
def older_server(answer, model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    """Has only the two old routes. `answer(obs)` gives the status and the reply."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(*((200, {"status": "ready", "model": model}) if self.path == "/health" else (404, {})))

        def do_POST(self):
            self.reply(*answer(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["obs"]))

        def reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
