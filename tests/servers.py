"""Servers on loopback: one for plain HTTP that can misbehave, and SeaweedFS for S3."""

import contextlib
import gzip
import http.server
import json
import os
import re
import socket
import struct
import subprocess
import threading
import time
import urllib.parse

import s3fs
from isal.isal_zlib import crc32

from gpuslab.sources.storage.remote import retries

KEY, SECRET = "dummy-key", "dummy-secret"


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        server, url = self.server, urllib.parse.urlsplit(self.path)
        name = urllib.parse.unquote(url.path)
        # Google's JSON API names an object so, and describes it unless it is asked for the media.
        path, is_google = (
            server.folder / re.sub("^(/download)?/storage/v1/b/bucket/o", "", name)[1:],
            "/storage/v1/" in name,
        )
        fault = server.fault(name)
        server.requests.append((self.command, name))
        server.headers_seen.append(self.headers)
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return os.close(self.connection.detach())
        if isinstance(fault, tuple):
            status, headers, body = fault
            return self._answer(status, body if self.command == "GET" else b"", headers=headers)
        if isinstance(fault, int) or not path.is_file():
            if is_google and name.endswith("/o"):
                return self._answer(200, b"{}")
            return self._answer(fault if isinstance(fault, int) else server.absent, b"")
        size, asked = path.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if is_google and "alt=media" not in url.query:
            about = {"kind": "storage#object", "name": name.partition("/o/")[2], "size": size, "generation": "7"}
            if fault == "stored as gzip":
                about.update(size=len(gzip.compress(path.read_bytes())), contentEncoding="gzip")
            return self._answer(200, json.dumps(about).encode())
        if fault == "stored as gzip" or (fault == "compresses" and "gzip" in self.headers.get("Accept-Encoding", "")):
            body, headers = gzip.compress(path.read_bytes()), {"Content-Encoding": "gzip", "x-goog-generation": "7"}
            return self._answer(200, body if self.command == "GET" else b"", len(body), headers)
        start, stop = (int(asked[1]), min(size, int(asked[2]) + 1)) if asked and fault != "no ranges" else (0, size)
        with open(path, "rb") as file:
            file.seek(start)
            body = file.read(stop - start) if self.command == "GET" else b""
        server.sent += len(body)
        if fault == "silence":
            self.rfile.read(1)  # until the client hangs up
        self.close_connection = fault in ("drop", "silence")
        status = 206 if asked and fault != "no ranges" else 200
        headers = {"Content-Range": f"bytes {start}-{stop - 1}/{size}"} if status == 206 else {}
        if "tag" in server.tells:
            headers["ETag"] = "W/" * ("weak" in server.tells) + f'"{crc32(path.read_bytes()):x}"'
        if "time" in server.tells:
            headers["Last-Modified"] = self.date_time_string(path.stat().st_mtime)
        self._answer(status, body[: len(body) // 2] if fault == "drop" else body, stop - start, headers)

    def date_time_string(self, timestamp=None):
        return super().date_time_string((time.time() if timestamp is None else timestamp) + self.server.lead)

    do_HEAD = do_GET

    def _answer(self, status, body, length=None, headers=()):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", len(body) if length is None else length)
            for name, value in dict(headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class WebServer(http.server.ThreadingHTTPServer):
    """`fault(path)` may give a status, a (status, headers, body), "drop", "reset", "silence", "no ranges",
    "compresses" or "stored as gzip".

    An S3 client that may not list takes its folders for buckets.
    """

    request_queue_size = 256

    def __init__(self, folder, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.absent, self.requests, self.headers_seen = 404, [], []
        self.tells = ""  # of an object: "tag", "weak tag", "time", or several
        self.lead = 0  # of its clock, in seconds
        self.folder, self.fault, self.sent = folder, lambda path: None, 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass


def hurry_retries(monkeypatch, patience):
    for name, seconds in {"PATIENCE": patience, "FIRST_PAUSE": 0.002, "LONGEST_PAUSE": 0.02}.items():
        monkeypatch.setattr(retries, name, seconds)
    monkeypatch.setattr(retries, "BRIEF_PATIENCE", 0.01)
    monkeypatch.setattr(retries, "NOTICE_AFTER", 0)


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def s3_options(port, secret=SECRET):
    """Everything is explicit, so that no client looks anything up."""
    endpoint = {"endpoint_url": f"http://127.0.0.1:{port}", "region_name": "us-east-1"}
    return {"key": KEY, "secret": secret, "client_kwargs": endpoint}


@contextlib.contextmanager
def s3_server(folder):
    """Gives its port. It has one bucket, named "bucket"."""
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = _free_ports(len(names))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-s3.config=s3.json"]
    command += ["-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0", "-volume.minFreeSpace=0"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=40", *map("{}={}".format, names, ports)]
    with open(folder / "log", "w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            while True:
                assert server.poll() is None, (folder / "log").read_text()
                with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", ports[0])):
                    break
                time.sleep(0.1)
            s3fs.S3FileSystem(**s3_options(ports[0])).mkdir("bucket")
            yield ports[0]
        finally:
            server.kill()
