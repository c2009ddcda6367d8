"""S3 on 127.0.0.1: moto, behind a door that can throttle or refuse."""

import logging
import threading
import time
from contextlib import contextmanager

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

KEYS = {"AWS_ACCESS_KEY_ID": "the-key", "AWS_SECRET_ACCESS_KEY": "the/secret+of-the-bucket"}
SLOW_DOWN, DENIED = (503, "SlowDown"), (403, "AccessDenied")


class S3:
    def __init__(self):
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.refusal = lambda request: None
        """Gives a status and a code for a request that is not to reach moto."""
        self.refused = 0
        self.environment = {}

    def __call__(self, environ, respond):
        request = Request(environ)
        is_known = KEYS["AWS_ACCESS_KEY_ID"] in request.headers.get("Authorization", "")
        if refusal := self.refusal(request) if is_known else DENIED:
            self.refused += 1
            request.get_data()
            body = f"<Error><Code>{refusal[1]}</Code><Message>No.</Message></Error>"
            return Response(body, refusal[0])(environ, respond)
        return self._moto(environ, respond)

    def go_down(self, seconds, *starts):
        """Each of `starts` picks the request that begins an outage of everything, once."""
        waiting, until = list(starts), 0

        def refusal(request):
            nonlocal until
            if time.monotonic() >= until and waiting and waiting[0](request):
                del waiting[0]
                until = time.monotonic() + seconds
            return SLOW_DOWN if time.monotonic() < until else None

        self.refusal = refusal
        return waiting


@contextmanager
def s3_server(bucket):
    from moto.s3.models import s3_backends

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, s3 := S3(), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    s3.environment = KEYS | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    backend = s3_backends["123456789012"]["aws"]
    backend.create_bucket(bucket, "us-east-1")
    try:
        yield s3
    finally:
        server.shutdown()
        backend.reset()
