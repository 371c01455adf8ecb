"""Stands in for a model server, on loopback. It answers a chat with its last message in capitals, at a token a word."""

import argparse
import json
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Completions(BaseHTTPRequestHandler):
    def do_POST(self):
        if self.path != "/v1/chat/completions":
            self.send_error(404)
            return
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = request["messages"][-1]["content"]
        if not isinstance(prompt, str):
            self.answer(400, {"error": {"message": "content must be a string"}})
            return
        words = len(prompt.split())
        time.sleep(self.server.seconds)
        reply = {
            "object": "chat.completion",
            "model": request["model"],
            "choices": [{"index": 0, "message": {"role": "assistant", "content": prompt.upper()}}],
            "usage": {"prompt_tokens": words, "completion_tokens": words, "total_tokens": 2 * words},
        }
        self.answer(200, reply)

    def answer(self, status, reply):
        body = json.dumps(reply).encode()
        with suppress(ConnectionError):  # the caller was killed
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *message):
        pass


class StandIn(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port, seconds):
        super().__init__(("127.0.0.1", port), Completions)
        self.seconds = seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    parser.add_argument("--seconds", type=float, default=0.2, help="how long an answer takes")
    options = parser.parse_args()
    with StandIn(options.port, options.seconds) as server, suppress(KeyboardInterrupt):
        print(f"http://127.0.0.1:{server.server_port}/v1", flush=True)
        server.serve_forever()
