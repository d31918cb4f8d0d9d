"""Servers and logins that are almost right. A stand-in on loopback answers as they do."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from modelyard.control import doctor
from modelyard.core.errors import InputError, ModelyardError, is_transient
from modelyard.store.bucket import Bucket
from modelyard.store.config import StoreSettings
from modelyard.store.sources.datasets import pin_dataset
from tests.commands import run
from tests.records import configure


class Handler(BaseHTTPRequestHandler):
    """Keeps objects, and ignores conditions. The server's `refuse` gives a request's status and code."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        objects, address = self.server.objects, urlsplit(self.path)
        name, status, content = address.path.removeprefix("/bucket/"), 200, b""
        if refusal := self.server.refuse(self):
            status, content = refusal[0], f"<Error><Code>{refusal[1]}</Code></Error>".encode()
        elif self.command == "PUT":
            objects[name] = body
        elif address.query:
            prefix = parse_qs(address.query).get("prefix", ["-"])[0]
            entries = [
                f"<Contents><Key>{key}</Key><Size>{len(value)}</Size><ETag>e</ETag></Contents>"
                for key, value in objects.items()
                if key.startswith(prefix)
            ]
            content = f"<Result>{''.join(entries)}</Result>".encode()
        elif name in objects:
            content = objects[name]
        else:
            status, content = 404, b"<Error><Code>NoSuchKey</Code></Error>"
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_PUT = do_HEAD = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects, server.refuse = {}, lambda _: None
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_REQUEST_CHECKSUM_CALCULATION"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {
            "HOME": tmp_path,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "key",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_CONFIG_FILE": tmp_path / "config",
            "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials",
            "AWS_EC2_METADATA_DISABLED": "true",
        }.items():
            monkeypatch.setenv(name, str(value))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def bucket():
    return Bucket(StoreSettings(url="s3://bucket/yard"), "artifacts")


def assert_both_name_the_credentials(cause):
    for kind, read in ((ModelyardError, bucket().get), (InputError, pin_dataset)):
        with pytest.raises(kind, match=f"credentials .* expired .*{cause}.*aws sso login") as refusal:
            read("s3://bucket/chats.jsonl")
        assert not is_transient(refusal.value)


def test_an_expired_token_is_not_taken_for_a_wrong_address(server, tmp_path):
    server.refuse = lambda _: (400, "ExpiredToken")
    assert_both_name_the_credentials("ExpiredToken")
    with pytest.raises(ModelyardError, match="credentials may have expired"):
        bucket().download({"a": tmp_path / "a"}, lambda _: None)


def test_a_lapsed_login_is_not_taken_for_an_outage(server, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        "[default]\nsso_start_url = http://127.0.0.1/start\nsso_region = us-east-1\n"
        "sso_account_id = 1\nsso_role_name = engineer\n"
    )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    assert_both_name_the_credentials("SSO")


def test_the_advice_for_a_server_without_checksums_works(server, tmp_path, monkeypatch):
    def like_google(request):
        return (403, "SignatureDoesNotMatch") if "checksum" in str(request.headers).lower() else None

    server.refuse = like_google
    (tmp_path / "a").write_text("weights")
    with pytest.raises(ModelyardError, match="AWS_REQUEST_CHECKSUM_CALCULATION=when_required"):
        bucket().upload({"a": tmp_path / "a"}, lambda _: None)
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    bucket().upload({"a": tmp_path / "a"}, lambda _: None)
    assert server.objects == {"yard/artifacts/a": b"weights"}


def test_doctor_fails_a_server_that_takes_a_second_conditional_write(server, yard):
    def if_taken(request):
        is_there = request.path.removeprefix("/bucket/") in server.objects
        return (412, "PreconditionFailed") if is_there and "If-None-Match" in request.headers else None

    configure(yard, {"store": {"url": "s3://bucket/yard"}})
    with pytest.raises(ModelyardError, match="ignores If-None-Match"):
        doctor._store(yard)
    server.refuse = if_taken
    assert "written, read and deleted" in doctor._store(yard)


def test_submit_stores_nothing_on_a_server_that_takes_a_second_conditional_write(
    server, yard, tiny_llama, tmp_path
):
    configure(yard, {"store": {"url": "s3://bucket/yard"}})
    (spec := tmp_path / "model.yaml").write_text(f"name: tiny\nbase_model: {tiny_llama}\n")
    assert "as Google Cloud Storage does" in run("submit", spec, "--no-wait", expect=2)
    assert not yard.submissions.find()
    assert not [name for name in server.objects if name.endswith("manifest.json")]
