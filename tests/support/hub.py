"""A Hub with one model, which notes each request: `python hub.py FOLDER ADDRESS PORT LOG`."""

import hashlib
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NAME, COMMIT = "someone/tiny", "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        file = self.server.folder / self.path.rpartition("/")[2]
        with self.server.log.open("a") as log:
            log.write(f"{self.client_address[0]} {self.command} {file.name}\n")
        time.sleep(0.1)  # so that ranks that ask at once all find their cache empty
        data = file.read_bytes() if file.is_file() else b""
        self.send_response(200 if data else 404)
        headers = {"ETag": hashlib.sha256(data).hexdigest()} if data else {"X-Error-Code": "EntryNotFound"}
        for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def server(folder, address, port, log):
    made = ThreadingHTTPServer((address, int(port)), Handler)
    made.folder, made.log = Path(folder), Path(log)
    return made


if __name__ == "__main__":
    server(*sys.argv[1:]).serve_forever()
