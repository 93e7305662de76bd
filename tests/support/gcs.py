"""A server on loopback that speaks the JSON API of Google Cloud Storage, for Arrow's real client.

By hand: `python -m tests.support.gcs [--port N] [--bucket NAME] [--load FOLDER]`. Export the variable that it prints.
It needs a process of its own, as Arrow makes some requests while it holds Python's lock.
"""

import argparse
import base64
import gzip
import hashlib
import itertools
import json
import re
import sys
import threading
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.managers import BaseManager
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

QUANTUM = 256 << 10  # every piece of an upload but the last is a multiple of this


class Refused(Exception):
    """Ends a request with this HTTP status."""

    def __init__(self, status, message=None):
        self.status, self.message = status, message or HTTPStatus(status).phrase


@dataclass
class Object:
    content: bytes
    generation: int
    fields: dict  # what its writer set, such as contentEncoding
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="milliseconds")[:-6] + "Z")

    def __post_init__(self):
        digests = google_crc32c.Checksum(self.content).digest(), hashlib.md5(self.content).digest()
        self.crc32c, self.md5 = (base64.b64encode(each).decode() for each in digests)


@dataclass
class Fault:
    kind: str
    name: str
    status: int
    spared: int
    times: int


class Bucket:
    """One bucket, served from now on. As in the real store, there are objects and no folders."""

    def __init__(self, name="bucket", port=0):
        self.name, self.lock, self._generations = name, threading.RLock(), itertools.count(1_700_000_000_000_000)
        self.reset()
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.bucket = self
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def reset(self, page=1000):
        self.objects, self.uploads, self.faults, self.log, self.page = {}, {}, [], [], page

    def endpoint(self):
        return f"http://127.0.0.1:{self._server.server_port}"

    def fail(self, kind, name="", times=10**6, status=409, after=0):
        """Fail requests of a kind (stat, list, read, create, write, copy or delete) whose object's name has `name`.

        Arrow's client passes a 409 on at once, where it would sleep and try a 503 again.
        """
        self.faults.append(Fault(kind, name, status, after, times))

    def mend(self):
        """End all faults, and return how many failures were still to come."""
        left, self.faults = sum(fault.times for fault in self.faults), []
        return left

    def take(self, *kinds):
        """The names in the log's entries of these kinds, in order, and empty the log.

        Besides requests, it has "put" for an object that appeared, and "range" for a read's name, start and length.
        """
        log, self.log = self.log, []
        return [name for kind, name in log if kind in kinds]

    def put(self, name, content, **fields):
        with self.lock:
            self.objects[name] = Object(bytes(content), next(self._generations), fields)
            self.log.append(("put", name))
            return self.describe(name)

    def load(self, folder, under=""):
        """Upload a folder's files, with no markers for its folders."""
        for path in sorted(path for path in Path(folder).rglob("*") if path.is_file()):
            self.put(under + path.relative_to(folder).as_posix(), path.read_bytes())

    def contents(self):
        with self.lock:
            return {name: self.objects[name].content for name in sorted(self.objects)}

    def names(self):
        return list(self.contents())

    def call(self, kind, name):
        with self.lock:
            self.log.append((kind, name))
            for fault in (each for each in self.faults if each.kind == kind and each.name in name and each.times):
                fault.spared -= 1
                if fault.spared < 0:
                    fault.times -= 1
                    raise Refused(fault.status)

    def describe(self, name):
        found = self.objects[name]
        return found.fields | {
            "kind": "storage#object",
            "id": f"{self.name}/{name}/{found.generation}",
            "bucket": self.name,
            "name": name,
            "size": str(len(found.content)),
            "generation": str(found.generation),
            "metageneration": "1",
            "timeCreated": found.created,
            "updated": found.created,
            "crc32c": found.crc32c,
            "md5Hash": found.md5,
        }

    def require(self, name, query):
        """Apply a request's preconditions. The generation 0 stands for no object."""
        generation = str(self.objects[name].generation if name in self.objects else 0)
        if query.get("ifGenerationMatch", generation) != generation or query.get("ifMetagenerationMatch", "1") != "1":
            raise Refused(412)
        if query.get("ifGenerationNotMatch") == generation:
            raise Refused(412)

    def find(self, name, query):
        found = self.objects.get(name)
        if not found or query.get("generation", str(found.generation)) != str(found.generation):
            raise Refused(404, f"No such object: {self.name}/{name}")
        self.require(name, query)
        return found

    def listing(self, query):
        """A page. With a delimiter, what lies deeper is given only as `prefixes`, which count towards the page."""
        prefix, delimiter, entries = query.get("prefix", ""), query.get("delimiter"), set()
        for name in (name for name in self.objects if name.startswith(prefix)):
            head, cut, tail = name[len(prefix) :].partition(delimiter) if delimiter else ("", "", "")
            if cut:
                entries.add((prefix + head + cut, "prefixes"))
            if not cut or (not tail and query.get("includeTrailingDelimiter") == "true"):
                entries.add((name, "items"))
        after = tuple(json.loads(bytes.fromhex(query["pageToken"]))) if query.get("pageToken") else ()
        left = sorted(entry for entry in entries if entry > after)
        page, answer = left[: min(self.page, int(query.get("maxResults", self.page)))], {"kind": "storage#objects"}
        for name, key in page:
            answer.setdefault(key, []).append(self.describe(name) if key == "items" else name)
        return answer | ({"nextPageToken": json.dumps(page[-1]).encode().hex()} if len(left) > len(page) else {})


class Process(BaseManager):
    """Its `Bucket()` is served by another process, and has the same methods."""


Process.register("Bucket", Bucket)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        """A client may hang up on a download that it has read enough of."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self):
        self.bucket, url = self.server.bucket, urlsplit(self.path)
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        try:
            status, body, headers = self.route(url.path)
        except Refused as error:
            status, body, headers = error.status, {"error": {"code": error.status, "message": error.message}}, {}
        if isinstance(body, dict):
            body, headers = json.dumps(body).encode(), headers | {"Content-Type": "application/json"}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = answer

    def route(self, path):
        bucket = self.bucket
        match = re.fullmatch(r"(/upload)?/storage/v1/b/([^/]+)(/o)?(?:/([^/]+))?(?:/rewriteTo/b/\2/o/([^/]+))?", path)
        if not match:
            bucket.call("other", path)
            raise Refused(404)
        if match[2] != bucket.name:
            raise Refused(404, "The specified bucket does not exist.")
        name, target = (unquote(each or "") for each in match.group(4, 5))
        if match[1]:
            return self.go_on_uploading() if "upload_id" in self.query else self.start_upload()
        if not name and self.command != "GET":
            raise Refused(403)
        if not match[3]:
            return 200, {"kind": "storage#bucket", "id": bucket.name, "name": bucket.name}, {}
        reads, deletes = self.query.get("alt") == "media", self.command == "DELETE"
        kind = "list" if not name else "copy" if target else "delete" if deletes else "read" if reads else "stat"
        bucket.call(kind, target or name or self.query.get("prefix", ""))
        with bucket.lock:
            if kind == "list":
                return 200, bucket.listing(self.query), {}
            if kind == "copy":
                return self.rewrite(name, target)
            found = bucket.find(name, self.query)
            if deletes:
                del bucket.objects[name]
                return 204, b"", {}
            return self.download(name, found) if reads else (200, bucket.describe(name), {})

    def rewrite(self, name, target):
        found = self.bucket.find(name, {})
        self.bucket.require(target, self.query)
        size, made = str(len(found.content)), self.bucket.put(target, found.content, **found.fields)
        return 200, {"totalBytesRewritten": size, "objectSize": size, "done": True, "resource": made}, {}

    def download(self, name, found):
        content, encoding = found.content, found.fields.get("contentEncoding", "identity")
        headers = {
            "x-goog-generation": found.generation,
            "x-goog-hash": f"crc32c={found.crc32c},md5={found.md5}",
            "x-goog-stored-content-length": len(content),
            "x-goog-stored-content-encoding": encoding,
        }
        if encoding == "gzip":
            as_stored = "no-transform" in found.fields.get("cacheControl", "")
            if not (as_stored or "gzip" in self.headers.get("Accept-Encoding", "")):  # unpacked whole, whatever Range
                return (
                    200,
                    gzip.decompress(content),
                    headers | {"x-guploader-response-body-transformations": "gunzipped"},
                )
            headers["Content-Encoding"] = "gzip"
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        first, end = (int(wanted[1]), int(wanted[2] or len(content)) + 1) if wanted else (0, len(content))
        if wanted and first >= len(content):
            raise Refused(416)
        piece = content[first:end]
        if wanted:
            self.bucket.log.append(("range", (name, first, len(piece))))
            headers["Content-Range"] = f"bytes {first}-{first + len(piece) - 1}/{len(content)}"
        return 206 if wanted else 200, piece, headers

    def start_upload(self):
        bucket, kind, content = self.bucket, self.query.get("uploadType"), self.body
        fields = json.loads(self.body or "{}") if kind == "resumable" else {}
        if kind == "multipart":
            boundary = b"--" + self.headers.get_param("boundary").encode()
            text, content = (part.partition(b"\r\n\r\n")[2][:-2] for part in self.body.split(boundary)[1:3])
            fields = json.loads(text)
        name = fields.pop("name", None) or self.query["name"]
        bucket.call("create", name)
        with bucket.lock:
            bucket.require(name, self.query)
            if kind != "resumable":
                return 200, bucket.put(name, content, **fields), {}
            bucket.uploads[session := uuid.uuid4().hex] = name, fields, self.query, bytearray(), {}
        place = f"{bucket.endpoint()}/upload/storage/v1/b/{bucket.name}/o?uploadType=resumable&upload_id={session}"
        return 200, b"", {"Location": place}

    def go_on_uploading(self):
        """The object appears only with the piece that states its total size."""
        bucket = self.bucket
        name, fields, conditions, held, result = bucket.uploads[self.query["upload_id"]]
        first, total = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", self.headers["Content-Range"]).groups()
        bucket.call("write", name)
        with bucket.lock:
            if result:
                return 200, result, {}
            if int(first or 0) > len(held) or (total == "*" and len(self.body) % QUANTUM):
                raise Refused(400)
            held += self.body[len(held) - int(first or 0) :]
            if total != str(len(held)):
                return 308, b"", {"Range": f"bytes=0-{len(held) - 1}"} if held else {}
            bucket.require(name, conditions)
            result |= bucket.put(name, held, **fields)
            held.clear()
            return 200, result, {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve one bucket from memory, until interrupted.")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--bucket", default="bucket")
    parser.add_argument("--load", metavar="FOLDER", help="start with this folder's files as the bucket's objects")
    arguments = parser.parse_args()
    served = Bucket(arguments.bucket, arguments.port)
    if arguments.load:
        served.load(arguments.load)
    print(f"export STORAGE_EMULATOR_HOST={served.endpoint()}  # gs://{served.name}", flush=True)
    threading.Event().wait()
