"""Just enough of the hub's HTTP interface to serve one dataset from a local folder."""

import hashlib
import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40


@contextmanager
def serving(name, root, refusing=None):
    """``refusing`` maps a kind of request, such as ``resolve``, to the status that it gets."""
    entries = [
        {
            "type": "file" if path.is_file() else "directory",
            "path": path.relative_to(root).as_posix(),
            "size": path.stat().st_size,
            "oid": COMMIT,
        }
        for path in sorted(root.rglob("*"))
    ]

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, body=b"", **headers):
            self.send_response(status)
            for key, value in {
                "Content_Length": len(body),
                "X_Repo_Commit": COMMIT,
                **headers,
            }.items():
                self.send_header(key.replace("_", "-"), str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def do_GET(self):
            address = urlsplit(self.path)
            kind, _, rest = unquote(address.path).partition(name)[2].strip("/").partition("/")
            path = rest.partition("/")[2]
            if refusing and kind in refusing:
                self.reply(refusing[kind])
            elif kind in ("", "revision"):
                files = [{"rfilename": e["path"]} for e in entries if e["type"] == "file"]
                self.reply(200, json.dumps({"id": name, "sha": COMMIT, "siblings": files}).encode())
            elif kind == "tree" and (root / path).is_dir():
                deep = "recursive=true" in address.query.lower()
                inside = [e for e in entries if e["path"].startswith(f"{path}/".lstrip("/"))]
                listed = [e for e in inside if deep or e["path"].rpartition("/")[0] == path]
                self.reply(200, json.dumps(listed).encode())
            elif kind == "resolve" and (root / path).is_file():
                self.send_file((root / path).read_bytes())
            else:
                self.reply(404, X_Error_Code="EntryNotFound")

        def send_file(self, content):
            tag = f'"{hashlib.sha256(content).hexdigest()}"'
            if wanted := self.headers["Range"]:
                start, end = map(int, wanted.removeprefix("bytes=").split("-"))
                self.reply(206, content[start : end + 1], ETag=tag)
            else:
                self.reply(200, content, ETag=tag)

        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            found = [entry for entry in entries if entry["path"] in form.get("paths", ())]
            self.reply(200, json.dumps(found).encode())

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
