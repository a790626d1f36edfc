"""A chat endpoint on loopback, with scripted replies."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def chat_endpoint(answer, path="/v1"):
    """`answer(body)` gives a reply's text, a whole choice, a whole response, or an error with any status and headers.

    The server's `asked` has the bodies that were sent to its route, and `headers` those of every request.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.headers.append(self.headers)
            if self.path != f"{path}/chat/completions":
                self.send_error(404)
                return
            server.asked.append(body)
            answer = server.answer(body)
            choice = answer if isinstance(answer, dict) else {"message": {"content": answer}}
            reply = (
                choice if {"error", "choices"} & set(choice) else {"choices": [choice], "usage": {"total_tokens": 100}}
            )
            with suppress(ConnectionError):  # its client was killed
                self.send_response(reply.get("status", 400) if "error" in reply else 200)
                for name, value in reply.get("headers", {}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.answer, server.url = [], answer, f"http://127.0.0.1:{server.server_port}{path}"
        server.headers = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
