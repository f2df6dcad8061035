"""A local server with the Hub's routes for making, reading and changing repositories."""

import base64
import hashlib
import json
import shutil
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

TOKEN = "hf_dummy"


def lfs(path, data):
    if path.endswith((".safetensors", ".gguf")):
        return {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
    return None


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(data))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def files(self):
        name = "/".join(self.path.partition("?")[0].removeprefix("/api/models").split("/")[1:3])
        return name, self.server.repositories[name]

    def do_GET(self):
        hub, (name, files) = self.server, self.files()
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        if "/resolve/" in self.path:
            data = files[unquote(self.path.partition(f"/resolve/{commit}/")[2])]
            self.reply(data, ETag=hashlib.sha1(data).hexdigest(), **{"X-Repo-Commit": commit})
            return
        info = {"id": name, "private": name not in hub.public, "sha": commit}
        siblings = [{"rfilename": path, "lfs": lfs(path, data)} for path, data in files.items()]
        self.reply(info | {"siblings": siblings, "cardData": hub.metadata.get(name)})

    def do_HEAD(self):
        self.do_GET()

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
            _, files = self.files()
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "lfsFile":
                    files[line["value"]["path"]] = hub.large[line["value"]["oid"]]
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            hub.commits += 1
            self.reply({"commitUrl": f"{hub.url}/me/model/commit/abc", "commitOid": "abc"})
        else:
            self.reply({}, 200 if self.path == "/api/validate-yaml" else 404)


class Hub(ThreadingHTTPServer):
    """`env` points a process at it; `files` is what the repository me/model holds."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.home = f"http://127.0.0.1:{self.server_port}", home
        self.env = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HOME": str(home)}
        self.env |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        self.env |= {"NO_PROXY": "127.0.0.1"}
        self.reset()

    def reset(self):
        """Forget all that was uploaded, and empty the clients' cache."""
        shutil.rmtree(self.home, ignore_errors=True)
        self.repositories, self.large, self.created = defaultdict(dict), {}, None
        self.files = self.repositories["me/model"]
        self.public = set()  # These repositories exist, and are public.
        self.commits, self.metadata = 0, {}  # The latter has other models' cards, by their names.


@contextmanager
def stand_in_hub(home):
    hub = Hub(home)
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()
