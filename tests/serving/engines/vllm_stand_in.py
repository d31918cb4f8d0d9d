"""Stands in for `vllm.entrypoints.cli.main`, which needs a GPU.

It logs what it is given, and answers in vLLM's format with the text in `reply.txt`, a token a character.
"""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

FOLDER = Path(__file__).parent


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        (FOLDER / "request.json").write_text(json.dumps({"path": self.path} | request))
        self.do_GET()
        reply = (FOLDER / "reply.txt").read_text()
        for position, character in enumerate(reply, 1):
            if character == "!":
                return self.send({"error": {"message": "out of memory", "code": 500}})
            if character == "~":
                return None
            if character == "…":
                self.rfile.read()
                return (FOLDER / "hung_up").touch()
            finish = "stop" if position == len(reply) else None
            for index in range(request["n"]):
                choice = {"index": index, "text": character, "finish_reason": finish, "token_ids": [7]}
                self.send({"choices": [choice]})
        return self.wfile.write(b"data: [DONE]\n\n")

    def send(self, event):
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


def main():
    launch = {"arguments": sys.argv[1:], "no_usage_stats": os.environ.get("VLLM_NO_USAGE_STATS")}
    (FOLDER / "launch.json").write_text(json.dumps(launch))
    ThreadingUnixStreamServer(sys.argv[sys.argv.index("--uds") + 1], Handler).serve_forever()
