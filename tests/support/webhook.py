"""A mock of a chat service and of a heartbeat monitor. It notes each request as a line of JSON in a file.

Run it with an address and that file to have it in another network namespace. It then ends with its standard input.
"""

import json
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SECRET = "s3cr3t-of-the-hook"


class Mock:
    def __init__(self, notes, origin=""):
        self.notes, self.origin = Path(notes), origin
        self.notes.touch()
        self.status = 200
        """For messages. A heartbeat is always taken."""

    def write_urls(self, folder):
        """Returns the inventory's `alerts`."""
        for name in ("chat", "ping"):
            (folder / f"{name}.url").write_text(f"{self.origin}/{name}/{SECRET}\n")
        return {"webhook_file": "./chat.url", "heartbeat_file": "./ping.url"}

    def requests(self, method, status=200):
        noted = map(json.loads, self.notes.read_text().split("\n")[:-1])
        return [each for each in noted if (each["method"], each["status"]) == (method, status)]

    def messages(self, word="", status=200):
        return [text for each in self.requests("POST", status) if word in (text := json.loads(each["body"])["text"])]


@contextmanager
def mock_webhook(notes, host="127.0.0.1"):
    mock = Mock(notes)

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            status = 404 if SECRET not in self.path else mock.status if self.command == "POST" else 200
            note = {"method": self.command, "status": status, "body": body, "headers": dict(self.headers)}
            with mock.notes.open("a") as file:
                file.write(json.dumps(note | {"path": self.path, "time": time.time()}) + "\n")
            self.send_response(status)
            self.send_header("Location", f"/moved/{SECRET}")
            self.end_headers()

        do_GET = do_HEAD = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((host, 0), Handler) as server:
        mock.origin = f"http://{host}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield mock
        finally:
            server.shutdown()


if __name__ == "__main__":
    with mock_webhook(sys.argv[2], sys.argv[1]) as running:
        print(running.origin, flush=True)
        sys.stdin.read()
