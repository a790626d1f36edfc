"""A server on loopback that notes each request. As `http_proxy`, it shows what a cluster's proxy would be sent."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def noting_server(status=200, redirects=None, headers=None):
    """Its `seen` has each request's path and Authorization header. `redirects` gives the new address of a path."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.seen.append((self.path, self.headers["Authorization"]))
            if redirects and self.path in redirects:
                self.send_response(307)
                self.send_header("Location", redirects[self.path])
            else:
                self.send_response(status)
            for name, value in (headers or {}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"{}")

        do_GET = do_POST = do_CONNECT = reply

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def behind_a_proxy(monkeypatch, variables=("http_proxy", "https_proxy")):
    """Yields the proxy, which refuses every request and passes none on."""
    with noting_server(status=403) as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "")  # so that it is put back afterwards
            monkeypatch.delenv(name)
        for name in variables:
            monkeypatch.setenv(name, proxy.url)
        yield proxy
