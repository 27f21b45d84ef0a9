"""A server of one picture, on loopback."""

import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _chunk(data):
    return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))


_PARTS = [
    b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 8, 2, 0, 0, 0),
    b"IDAT" + zlib.compress((b"\0" + b"\xff\0\0" * 8) * 8),
    b"IEND",
]
PNG = b"\x89PNG\r\n\x1a\n" + b"".join(map(_chunk, _PARTS))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers)
        to = self.path.partition("?to=")[2]
        self.send_response(302 if to else 200)
        self.send_header("Location", to)
        self.send_header("Set-Cookie", "session=1")
        self.send_header("Content-Length", len(PNG))
        self.end_headers()
        self.wfile.write(PNG)

    def log_message(self, *_):
        pass


class MediaServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.seen = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def url(self, host="127.0.0.1", to=""):
        return f"http://{host}:{self.server_port}/a.png{'?to=' * bool(to)}{to}"
