"""Azurite, the emulator of Azure Blob Storage, with one empty container."""

import base64
import hashlib
import hmac
import socket
import subprocess
import urllib.request
from contextlib import contextmanager
from email.utils import formatdate

from processes import ROOT, free_port, kill_tree, wait_until
from s3_server import BUCKET


@contextmanager
def _running(port, command):
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    try:
        wait_until(lambda: not socket.socket().connect_ex(("127.0.0.1", port)), "the emulator")
        yield
    finally:
        kill_tree(process.pid)


@contextmanager
def serving():
    """Give the environment that points at it."""
    port, key = free_port(), base64.b64encode(b"example-key").decode()
    command = [ROOT / ".venv/azurite/node_modules/.bin/azurite-blob", "--blobPort", port]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck", "--disableTelemetry"]
    with _running(port, ["env", f"AZURITE_ACCOUNTS=example:{key}", *command]):
        endpoint = f"http://127.0.0.1:{port}/example"
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
        lines = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in headers.items())]
        signed = "\n".join([*lines, f"/example/example/{BUCKET}", "restype:container"])
        signature = hmac.digest(b"example-key", signed.encode(), hashlib.sha256)
        headers["Authorization"] = f"SharedKey example:{base64.b64encode(signature).decode()}"
        url = f"{endpoint}/{BUCKET}?restype=container"
        urllib.request.urlopen(urllib.request.Request(url, headers=headers, method="PUT"))
        yield {
            "AZURE_STORAGE_ACCOUNT_NAME": "example",
            "AZURE_STORAGE_ACCOUNT_KEY": key,
            "AZURE_STORAGE_ENDPOINT": endpoint,
        }
