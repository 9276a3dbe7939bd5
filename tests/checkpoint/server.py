"""moto's S3 on the loopback address, with a log, a hook for faults, and the dialect of Cloud Storage's XML API."""

import logging
import os
import threading
import zlib
from typing import NamedTuple
from urllib.parse import unquote

from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

BUCKET = "runs"
SECRETS = {
    "AWS_ACCESS_KEY_ID": "dummy-key-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_SESSION_TOKEN": "dummy-session",
    "GOOGLE_BEARER_TOKEN": "dummy-bearer",
}


class Request(NamedTuple):
    method: str
    key: str
    query: str
    environ: dict

    @property
    def is_deletion(self):
        return self.method == "DELETE" or self.query == "delete"

    @property
    def is_change(self):
        return self.method not in ("GET", "HEAD")


def refusal(status, code, more=""):
    return Response(f"<Error><Code>{code}</Code>{more}</Error>", status)


class Server:
    """`before` and `after` are called with each request. What one returns is sent in place of the answer."""

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app, self._turn = create_backend_app("s3"), threading.RLock()
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._http = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.address = f"http://127.0.0.1:{self._http.port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        # These stay for good, so that no thread that outlives a test can find a real service.
        for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
            del os.environ[name]
        os.environ.update(SECRETS, AWS_ALLOW_HTTP="true", GOOGLE_ALLOW_HTTP="true")
        for name in ("AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT", "GOOGLE_BASE_URL"):
            os.environ[name] = self.address
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
            os.environ[name] = self.address.removeprefix("http://")

    def stop(self):
        self._http.shutdown()

    def reset(self, objects=()):
        with self._turn:
            self.log, self.before, self.after = [], None, None
            self._backend.reset()
            self._bucket = self._backend.create_bucket(BUCKET, "us-east-1")
            self.put(dict(objects))

    def put(self, objects):
        with self._turn:
            for key, data in objects.items():
                self._backend.put_object(BUCKET, key, data)

    def objects(self):
        with self._turn:
            return {key: self._bucket.keys[key].value for key in sorted(self._bucket.keys)}

    def unfinished_uploads(self):
        return len(self._bucket.multiparts)

    def states(self, action):
        """The objects as a kill would leave them before each change that `action` makes, and at its end."""
        states = []

        def remember(_):
            if self.objects() not in states[-1:]:
                states.append(self.objects())

        self.before = remember
        action()
        self.before = remember(None)
        return states

    def _generation(self, key):
        return str(zlib.crc32(self._bucket.keys[key].etag.encode()) + 1 if key in self._bucket.keys else 0)

    def _as_google(self, request):
        environ, generation = request.environ, self._generation(request.key)
        if environ.get("HTTP_X_GOOG_IF_GENERATION_MATCH", generation) != generation:
            return refusal(412, "PreconditionFailed")
        if request.method == "DELETE" and not request.query and generation == "0":
            return refusal(404, "NoSuchKey")
        environ["RAW_URI"] = environ["RAW_URI"].replace("%2F", "/")
        if source := environ.get("HTTP_X_GOOG_COPY_SOURCE"):
            environ["HTTP_X_AMZ_COPY_SOURCE"] = source.replace("%2F", "/")
        response = Response.from_app(self._app, environ, buffered=True)
        response.headers["x-goog-generation"] = self._generation(request.key)
        return response

    def _serve(self, environ, start):
        path, _, query = environ["RAW_URI"].partition("?")
        request = Request(
            environ["REQUEST_METHOD"], unquote(path).removeprefix(f"/{BUCKET}/"), query, environ
        )
        self.log.append(request)
        response = self.before and self.before(request)
        if path.startswith("/latest/"):
            response = Response("this machine has no role", 404)
        if response is None:
            with self._turn:  # moto's conditional writes are not atomic.
                if environ.get("HTTP_AUTHORIZATION", "").startswith("Bearer"):
                    response = self._as_google(request)
                else:
                    response = Response.from_app(self._app, environ, buffered=True)
            response = (self.after and self.after(request)) or response
        return response(environ, start)
