"""A local server with the Hub's routes for making a repository and committing to it."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_dummy"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def do_GET(self):
        name = self.path.removeprefix("/api/models/").partition("?")[0]
        self.reply({"id": name, "private": name not in self.server.public})

    def do_PUT(self):
        data = self.body()
        self.server.large[hashlib.sha256(data).hexdigest()] = data
        self.reply({})

    def do_POST(self):
        hub, body = self.server, self.body()
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.reply({"error": "Invalid credentials"}, 401)
        elif self.path == "/api/repos/create":
            hub.created = request = json.loads(body)
            self.reply({"url": f"{hub.url}/{request['organization'] or 'me'}/{request['name']}"})
        elif "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {p: "lfs" if p.endswith(".safetensors") else "regular" for p in paths}
            files = [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
            self.reply({"files": files})
        elif self.path.endswith("/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{hub.url}/large"}}}
            self.reply({"objects": [o | upload for o in json.loads(body)["objects"]]})
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "lfsFile":
                    hub.files[line["value"]["path"]] = hub.large[line["value"]["oid"]]
            self.reply({"commitUrl": f"{hub.url}/me/model/commit/abc", "commitOid": "abc"})
        else:
            self.reply({}, 200 if self.path == "/api/validate-yaml" else 404)


@contextmanager
def stand_in_hub(home):
    """`hub.env` points a process at it; `hub.files` is what was committed."""
    hub = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    hub.url, hub.files, hub.large = f"http://127.0.0.1:{hub.server_port}", {}, {}
    hub.public = set()  # These repositories exist, and are public.
    hub.env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HOME": str(home)}
    hub.env |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()
