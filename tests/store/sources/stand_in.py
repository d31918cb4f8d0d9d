"""A loopback server with the routes of the Hub and of ModelScope that we use, and their faults."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

SIGNATURE = "s1gn4ture0fTheF1leServer"


class StandIn(ThreadingHTTPServer):
    def __init__(self, address="127.0.0.1"):
        super().__init__((address, 0), Handler)
        self.url = f"http://{address}:{self.server_port}"
        self.files = {}
        self.faults = {}
        """File name, or "listing", to a status, "drop" or "corrupt"."""
        self.with_sums = True
        self.sent = []
        self.headers_seen = []

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address = urlsplit(self.path)
        path, query = unquote(address.path), dict(parse_qsl(address.query))
        self.server.headers_seen.append(dict(self.headers))
        if path.startswith("/signed/"):
            self.send_file(path.removeprefix("/signed/"))
        elif found := re.search("/resolve/[0-9a-f]{40}/(.*)", path):
            self.redirect(found[1])
        elif "FilePath" in query:
            self.redirect(query["FilePath"])
        elif fault := self.server.faults.get("listing"):
            status, code = fault if isinstance(fault, tuple) else (fault, "")
            self.answer(status, b"{}", {"X-Error-Code": code})
        elif path.endswith("/repo/tree"):
            self.list_as_modelscope(int(query["PageNumber"]), int(query["PageSize"]))
        else:
            self.list_as_hub()

    do_HEAD = do_GET

    def list_as_hub(self):
        siblings = [{"rfilename": name} | self.facts(name) for name in self.server.files]
        self.answer(200, json.dumps({"id": "a/b", "sha": self.server.commit, "siblings": siblings}).encode())

    def facts(self, name):
        data = self.server.files[name]
        if not self.server.with_sums:
            return {}
        if name.endswith(".json"):
            return {"size": len(data), "blobId": self.etag(name)}
        return {"size": len(data), "lfs": {"size": len(data), "sha256": self.etag(name), "pointerSize": 1}}

    def etag(self, name):
        data = self.server.files[name]
        if name.endswith(".json"):
            return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
        return hashlib.sha256(data).hexdigest()

    def list_as_modelscope(self, page, size):
        entries = [{"Path": "data", "Type": "tree"}] + [
            {"Path": name, "Type": "blob", "Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()}
            for name, data in self.server.files.items()
        ]
        self.answer(200, json.dumps({"Data": {"Files": entries[(page - 1) * size : page * size]}}).encode())

    def redirect(self, name):
        headers = {
            "Location": f"{self.server.url}/signed/{name}?X-Amz-Signature={SIGNATURE}",
            "X-Repo-Commit": self.server.commit,
            "X-Linked-Etag": self.etag(name),
            "X-Linked-Size": len(self.server.files[name]),
        }
        self.answer(302, b"", headers)

    def send_file(self, name):
        data, fault = self.server.files[name], self.server.faults.get(name)
        headers = {"X-Repo-Commit": self.server.commit, "ETag": self.etag(name)}
        if self.command == "HEAD":
            self.answer(200, data, headers)
        elif isinstance(fault, int):
            self.answer(fault, f"denied for {self.server.url}{self.path}".encode())
        elif fault == "drop":
            self.answer(200, data[: len(data) // 2], {"Content-Length": len(data)})
        else:
            self.server.sent.append(name)
            self.answer(200, data[::-1] if fault == "corrupt" else data)

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def sharded_model(count):
    shards = {f"model-{n:05}-of-{count:05}.safetensors": b"weights %d" % n for n in range(1, count + 1)}
    index = json.dumps({"weight_map": {f"layer.{n}": name for n, name in enumerate(shards)}}).encode()
    return {"config.json": b"{}", "tokenizer.json": b"{ }", "model.safetensors.index.json": index, **shards}
