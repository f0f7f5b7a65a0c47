"""A real S3 server, moto's, on loopback."""

import logging
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


class S3:
    """`env` points a client at it. `requests` holds each request's method and path.

    `on_request` is called with each request's WSGI environment, before it is answered.
    """

    def __init__(self) -> None:
        self.requests: list[tuple[str, str]] = []
        self.on_request = lambda environ: None
        self._paused = ""
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.server.server_port}"
        self.env = {
            "AWS_ACCESS_KEY_ID": "dummy-access-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def _answer(self, environ, start_response):
        self.requests.append((environ["REQUEST_METHOD"], environ["PATH_INFO"]))
        self.on_request(environ)
        if not (status := self._paused):
            return self._moto(environ, start_response)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response(status, [("Content-Type", "application/xml")])
        if not status.startswith("503"):
            return []
        return [b"<Error><Code>ServiceUnavailable</Code><Message>Paused</Message></Error>"]

    def pause(self, status: str = "503 Service Unavailable") -> None:
        """Give this answer to everything, until `resume`."""
        self._paused = status

    def resume(self) -> None:
        self._paused = ""

    def client(self):
        import boto3

        return boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
            region_name=self.env["AWS_DEFAULT_REGION"],
        )

    def upload(self, folder, *patterns: str, to: str) -> None:
        """Copy the matching files of a local folder into the bucket `to`."""
        client = self.client()
        for file in (file for pattern in patterns for file in folder.glob(pattern)):
            client.put_object(Bucket=to, Key=str(file.relative_to(folder)), Body=file.read_bytes())

    def reset(self) -> None:
        """Delete every bucket. Moto's state belongs to the process, not to a server."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"{self.endpoint}/moto-api/reset", data=b"").close()


def _forget_clients() -> None:
    """fsspec keeps a client, and with it the endpoint that it was made for."""
    from s3fs import S3FileSystem

    from tokassets.store.files import _filesystem

    S3FileSystem.clear_instance_cache()
    _filesystem.cache_clear()


@contextmanager
def serve_s3(*buckets: str) -> Iterator[S3]:
    """A server with these empty buckets, by default one named `bucket`."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = S3()
    thread = threading.Thread(target=s3.server.serve_forever, args=(0.02,), daemon=True)
    thread.start()
    try:
        _forget_clients()
        s3.reset()
        for bucket in buckets or ("bucket",):
            s3.client().create_bucket(Bucket=bucket)
        s3.requests.clear()
        yield s3
    finally:
        s3.server.shutdown()
        thread.join()
        _forget_clients()
