"""Small pictures, and a web server on loopback that has some."""

import io
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from modelyard.chat.pictures import data_url, picture_part, picture_reference


def drawn(shade, format="PNG", size=(8, 6), **options):
    Image.new("RGB", size, (shade, 0, 0)).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def stored(picture):
    return picture_part(picture_reference(picture))


def sent(picture):
    return picture_part(data_url(picture))


def text(words):
    return {"type": "text", "text": words}


class _Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        found = self.server.files.get(self.path.partition("?")[0], 404)
        self.send_response(found if isinstance(found, int) else 302 if isinstance(found, str) else 200)
        if isinstance(found, str):
            self.send_header("Location", found)
        self.end_headers()
        self.wfile.write(found if isinstance(found, bytes) else b"")

    def log_message(self, *_):
        pass


@contextmanager
def web_server(files):
    """Each path gives its bytes, a status, or a redirect to a URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Files) as server:
        server.files, server.asked, server.host = files, [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
