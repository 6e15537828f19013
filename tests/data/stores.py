"""Fake credentials for local stores, and a server that refuses as S3 and Azure Storage do."""

import base64
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

S3 = "s3://datasets"
ABFSS = "abfss://datasets@labaccount.dfs.core.windows.net"
SECRET = "not-a-real-secret-key"
_KEY = base64.b64encode(SECRET.encode()).decode()


def credentials(s3_endpoint, blob_endpoint):
    return {
        "AWS_ACCESS_KEY_ID": "not-a-real-key-id",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": s3_endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AZURITE_ACCOUNTS": f"labaccount:{_KEY}",
        "AZURE_STORAGE_CONNECTION_STRING": f"AccountName=labaccount;AccountKey={_KEY};"
        f"DefaultEndpointsProtocol=http;BlobEndpoint={blob_endpoint}/labaccount",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@contextmanager
def serving(handler):
    """The URL of a server on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def refusing(status, code, headers=None):
    """The environment in which every S3 or Azure request gets this error."""
    body = f"<?xml version='1.0'?><Error><Code>{code}</Code><Message>Refused: {code}</Message></Error>".encode()

    class Handler(BaseHTTPRequestHandler):
        def refuse(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            common = {"x-ms-error-code": code, "Content-Type": "application/xml", "Content-Length": len(body)}
            for name, value in {**common, **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = do_DELETE = refuse

        def log_message(self, *_):
            pass

    with serving(Handler) as url:
        yield credentials(url, url)


def wrong_region():
    return refusing(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-1"})
