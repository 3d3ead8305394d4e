"""Small HTTP servers on loopback, in threads of the test's process."""

import contextlib
import hashlib
import http.server
import itertools
import re
import threading
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape


class Request(NamedTuple):
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return {name: values[0] for name, values in parse_qs(urlsplit(self.target).query).items()}


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        pass


@contextlib.contextmanager
def serving(answer):
    """Yields a server with `url` and `requests`. `answer(request)` gives a status, headers and a body.

    A Content-Length among the headers that exceeds the body breaks the answer off.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            server.requests.append(request := Request(self.command, self.path, self.headers, body))
            status, headers, body = answer(request)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                if value is not None:
                    self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

        def log_message(self, *_):
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def file_answer(request, data, ranges=True, **headers):
    """What a web server answers for a file with these bytes, or for None a missing one."""
    if data is None:
        return 404, {}, b""
    headers = {"ETag": f'"{hashlib.md5(data).hexdigest()}"'} | headers
    wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers["Range"] or "")
    if not wanted or not ranges:
        return 200, headers, data
    first = int(wanted[1]) if wanted[1] else max(0, len(data) - int(wanted[2]))
    end = min(int(wanted[2]) + 1, len(data)) if wanted[1] and wanted[2] else len(data)
    if first >= len(data):
        return 416, {}, b""
    return 206, headers | {"Content-Range": f"bytes {first}-{end - 1}/{len(data)}"}, data[first:end]


def folder_answer(folder, **options):
    def answer(request):
        file = folder / request.path.lstrip("/")
        return file_answer(request, file.read_bytes() if file.is_file() else None, **options)

    return answer


class Gcs:
    """The XML API of Google Cloud Storage for one bucket, but for uploads in pieces. Serve it with `serving`."""

    def __init__(self):
        self.objects, self._generations, self._lock = {}, itertools.count(1_700_000_000_000_000), threading.Lock()

    def put(self, key, data):
        self.objects[key] = data, next(self._generations)
        return 200, self._describe(key), b""

    def _describe(self, key):
        data, generation = self.objects[key]
        tag = f'"{hashlib.md5(data).hexdigest()}"'
        return {"ETag": tag, "x-goog-generation": generation, "Last-Modified": "Fri, 01 Jan 2027 00:00:00 GMT"}

    def __call__(self, request):
        key = request.path[1:].partition("/")[2]
        with self._lock:
            if not key:
                return self._list(request.query.get("prefix", ""), request.query.get("continuation-token", ""))
            if request.method == "PUT":
                expected = request.headers["x-goog-if-generation-match"]
                if expected is not None and int(expected) != self.objects.get(key, (b"", 0))[1]:
                    return 412, {}, b""
                if source := request.headers["x-goog-copy-source"]:
                    return self.put(key, self.objects[unquote(source).partition("/")[2]][0])
                return self.put(key, request.body)
            if key not in self.objects:
                return 404, {}, b""
            if request.method == "DELETE":
                del self.objects[key]
                return 204, {}, b""
            return file_answer(request, self.objects[key][0], **self._describe(key))

    def _list(self, prefix, after):
        keys = sorted(key for key in self.objects if key.startswith(prefix) and key > after)
        entries = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{len(self.objects[key][0])}</Size>"
            "<LastModified>2027-01-01T00:00:00.000Z</LastModified></Contents>"
            for key in keys[:1000]
        )
        if len(keys) > 1000:
            entries += f"<NextContinuationToken>{escape(keys[999])}</NextContinuationToken>"
        return 200, {}, f"<ListBucketResult>{entries}</ListBucketResult>".encode()
