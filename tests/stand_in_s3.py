"""A moto server on loopback that pages its listings, and can fail as a real S3 does."""

import logging
import os
import random
import threading
from unittest.mock import patch

import boto3
from moto.server import create_backend_app
from werkzeug.serving import make_server

_FAULTS = (("500 Internal Server Error", "InternalError"), ("503 Slow Down", "SlowDown"))


class Server:
    """While it runs, the environment leads every client, and their child processes, to it."""

    def __enter__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.port}"
        self._environment = patch.dict(
            os.environ,
            AWS_ENDPOINT_URL=self.url,
            AWS_ACCESS_KEY_ID="dummy",
            AWS_SECRET_ACCESS_KEY="dummy",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            AWS_MAX_ATTEMPTS="1",  # so that the failures reach our code
        )
        self._environment.start()
        self.client = boto3.client("s3", endpoint_url=self.url)
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._environment.stop()

    def reset(self):
        self.failing, self.failures, self.is_down, self.is_read_only = 0, 0, False, False
        self._rng, self.requests = random.Random(0), []
        self.client.create_bucket(Bucket="texts")
        for key in self.keys():
            self.client.delete_object(Bucket="texts", Key=key)
        self.requests = []

    def put(self, key, body):
        self.client.put_object(Bucket="texts", Key=key, Body=body)

    def get(self, key):
        return self.client.get_object(Bucket="texts", Key=key)["Body"].read()

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket="texts", Prefix=prefix)
        return [found["Key"] for page in pages for found in page.get("Contents", ())]

    def _answer(self, request, respond):
        method, query = request["REQUEST_METHOD"], request["QUERY_STRING"]
        self.requests.append((method, request["PATH_INFO"], query, request.get("HTTP_RANGE")))
        if "list-type" in query and "max-keys" not in query:
            request["QUERY_STRING"] += "&max-keys=3"
        if self.is_read_only and method not in ("GET", "HEAD"):
            return _refuse(request, respond, "403 Forbidden", "AccessDenied")
        if not self.is_down and self._rng.random() >= self.failing:
            return self._moto(request, respond)
        self.failures += 1
        if method == "GET" and not self.is_down and self._rng.random() < 0.3:
            body = b"".join(self._moto(request, respond))
            return [body[: len(body) // 2]]  # the connection breaks off
        return _refuse(request, respond, *self._rng.choice(_FAULTS))


def _refuse(request, respond, status, code):
    request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
    respond(status, [("Content-Type", "application/xml")])
    return [f"<Error><Code>{code}</Code><Message>It is {code}.</Message></Error>".encode()]
