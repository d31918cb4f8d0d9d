import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from modelyard.checkpoints.conversion import convert
from modelyard.serving.client import OwnServer
from tests.serving.running import running


@pytest.fixture(scope="package")
def endpoint(tiny_llama, tmp_path_factory):
    """The real server, with a random model."""
    checkpoint = tmp_path_factory.mktemp("checkpoint")
    convert(tiny_llama, checkpoint, "none")
    with running(tmp_path_factory.mktemp("endpoint"), checkpoint) as endpoint:
        yield endpoint


class Scripted(ThreadingHTTPServer):
    """Speaks OpenAI's API. `answer(body)` gives a reply's text, an error's status, or the raw bytes."""

    request_queue_size = 64

    def __init__(self, answer, model):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model = OwnServer(model, self.url)
        self.bodies = []
        self.keys = set()

    def handle_error(self, request, client_address):
        """Clients that time out hang up."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        self.server.keys.add(key := self.headers["authorization"])
        answer = self.server.answer(body)
        if isinstance(answer, int):
            self.send(answer, {"error": {"message": f"Not with {key}" if key else "No."}})
        else:
            self.send(
                200, {"choices": [{"message": {"content": answer}}]} if isinstance(answer, str) else answer
            )

    def send(self, status, body):
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


def speaker(text):
    """Says `text`, in one piece or as a stream of its letters."""

    def answer(body):
        if not body.get("stream"):
            return text
        chunks = [{"choices": [{"index": 0, "delta": {"content": letter}}]} for letter in text]
        lines = [*(json.dumps(chunk, ensure_ascii=False) for chunk in chunks), "[DONE]"]
        return "".join(f"data: {line}\r\n\r\n" for line in lines).encode()

    return answer


@pytest.fixture
def scripted():
    servers = []

    def start(answer, model="scripted-v1"):
        servers.append(Scripted(answer, model))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def write_rows(tmp_path):
    def write(*rows):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / "rows.jsonl"

    return write
