"""Stands in for a hosted model: `python hosted.py [PORT]`. It sorts tickets by their words, and guesses at vague ones.

Once this folder has a file named `updated`, it acts as a provider's new version might, and finds every ticket urgent.
"""

import json
import sys
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

WORDS = {
    "billing": ("charge", "invoice", "refund"),
    "shipping": ("parcel", "delivery", "courier"),
    "login": ("password", "sign in", "account"),
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        text = json.loads(body)["messages"][-1]["content"].lower()
        guess = list(WORDS)[zlib.crc32(text.encode()) % len(WORDS)]
        category = next((name for name, words in WORDS.items() if any(word in text for word in words)), guess)
        ticket = json.dumps({"category": category, "urgent": "urgent" in text or Path("updated").exists()})
        choice = {"index": 0, "message": {"role": "assistant", "content": ticket}, "finish_reason": "stop"}
        usage = {"prompt_tokens": len(body) // 4, "completion_tokens": len(ticket) // 4}
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"model": "big-model", "choices": [choice], "usage": usage}).encode())

    def log_message(self, *_: object) -> None:
        """Stays quiet."""


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8900), Handler).serve_forever()
