"""A chat endpoint on loopback, with scripted replies."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def chat_endpoint(answer):
    """`answer(body)` gives a reply's text, a whole choice or an error. The server's `asked` has what it was sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/chat/completions"
            server.asked.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            answer = server.answer(body)
            choice = answer if isinstance(answer, dict) else {"message": {"content": answer}}
            reply = choice if "error" in choice else {"choices": [choice], "usage": {"total_tokens": 100}}
            with suppress(ConnectionError):  # its client was killed
                self.send_response(400 if "error" in reply else 200)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.answer, server.url = [], answer, f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
