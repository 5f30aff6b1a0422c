"""Sizes past one machine: the real log, row sets and committer, with synthetic receipts."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from processes import free_port
from rowmark._committer import Committer, Receipt
from rowmark._damage import Findings, examine_rows
from rowmark._ledger import Part
from rowmark._rowsets import DIGEST, Ranges, row_set, union
from s3_server import BUCKET, S3Server

from rowmark._checkpoint import STAGED, Checkpoint, unique_name
from rowmark._driver import PUBLISHERS
from rowmark._storage import open_store

PART_ROWS, GROUP = 10_000, 4


def begin(output, options=None):
    checkpoint = Checkpoint.claim(output, None, options)
    checkpoint.append("start", job={}, output=checkpoint.output.url)
    return checkpoint


def part_rows(index, strings, random):
    if strings:
        return row_set(np.frombuffer(random.bytes(16 * PART_ROWS), DIGEST))
    first = (index // 100 << 40) + index % 100 * PART_ROWS
    return Ranges([first], [first + PART_ROWS - 1])


def write_log(output, parts, strings):
    checkpoint, random = begin(output), np.random.default_rng(0)
    for group in random.permutation(parts).reshape(-1, GROUP).tolist():
        saved = checkpoint.save_rows([part_rows(index, strings, random) for index in group])
        entry = [
            Part(unique_name("part", 0), 1, "0" * 32, "0" * 32, PART_ROWS, 0, r) for r in saved
        ]
        checkpoint.append("commit", id_kind="string" if strings else "position", parts=entry)


def load(output):
    start = time.perf_counter()
    rows = union(examine_rows(Checkpoint.of(output, None), Findings()))
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return {"seconds": time.perf_counter() - start, "peak_mib": peak >> 10, "rows": len(rows)}


def loading_trials():
    def run(name, parts, strings, index):
        if not os.path.exists(name):
            with mock.patch("os.fsync"):  # Only the loading counts.
                write_log(name, parts, strings)
        result = json.loads(subprocess.check_output([sys.executable, __file__, name]))
        assert result["rows"] == parts * PART_ROWS
        return result

    sizes = {
        "100M positions, 10,000 parts": (10_000, False),
        "1B positions, 100,000 parts": (100_000, False),
        "5M string IDs, 500 parts": (500, True),
        "50M string IDs, 5,000 parts": (5000, True),
    }
    return {name: partial(run, name, *size) for name, size in sizes.items()}


def delaying_proxy(target, delay):
    """Hold each request back before it reaches the server. Returns the proxy's port."""

    async def connect(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", target)
        answered = True

        async def pump(reader, writer, is_request):
            nonlocal answered
            with suppress(ConnectionError):
                while data := await reader.read(1 << 16):
                    if is_request and answered:
                        await asyncio.sleep(delay)
                    answered = not is_request
                    writer.write(data)
            writer.close()

        await asyncio.gather(
            pump(from_client, to_server, True), pump(from_server, to_client, False)
        )

    loop, port = asyncio.new_event_loop(), free_port()
    loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", port))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return port


@contextmanager
def committing_trials():
    server = S3Server(os.path.abspath("s3"))
    os.environ.update(server.environment)
    slow = {"endpoint": f"http://127.0.0.1:{delaying_proxy(server.port, 0.05)}"}

    def run(count, group, index):
        output, receipts = f"s3://{BUCKET}/{group}-{index}", []
        for number in range(count):
            receipts.append(Receipt(unique_name("part", 0), part_rows(number, False, None), 1, 1))
        direct = open_store(output)
        list(direct.each(lambda receipt: direct.write(STAGED.format(receipt.name), b"."), receipts))
        with ThreadPoolExecutor(PUBLISHERS) as publisher:
            committer = Committer(begin(output, slow), publisher)
            start = time.perf_counter()
            for first in range(0, count, group):
                committer.commit(receipts[first : first + group])
            committer.check_publishing(wait=True)
            seconds = time.perf_counter() - start
        assert len(direct.files(hidden=False)) == count
        return {"seconds": seconds, "receipts_per_s": count / seconds}

    try:
        yield {
            "1 receipt at a time": partial(run, 40, 1),
            "50 receipts waiting": partial(run, 1000, 50),
        }
    finally:
        server.stop()


if __name__ == "__main__":
    print(json.dumps(load(sys.argv[1])))
