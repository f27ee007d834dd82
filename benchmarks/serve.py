"""Requests a second and latency of `rnnhub serve`, which it starts on loopback.

Each client keeps one connection, and sends its next request when the last is answered. They share the server's cores.

Run from the repository's root: python -m benchmarks.serve
"""

import asyncio
import json
import re
import subprocess
import sys
import time
from typing import Any

import numpy as np

from benchmarks.timing import describe_machine

TEXTS = {
    "sentiment-en": "A warm, funny and moving film that takes {} minutes to find its ending.",
    "ner-en": "Angela Merkel visited Paris on Monday to open {} offices of the United Nations.",
    "translate-de-en": "{} Männer fahren mit dem Fahrrad über eine Brücke.",
}
CLIENTS = (1, 32)
SECONDS = 3


class Connection:
    """A minimal HTTP client, since a full one would use more CPU time than the server."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def send_request(self, route: str, body: Any = None) -> bytes:
        content = b"" if body is None else json.dumps(body).encode()
        self.writer.write(
            f"{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content
        )
        head = await self.reader.readuntil(b"\r\n\r\n")
        response = await self.reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(response.decode())
        return response


async def measure_load(port: int, name: str, clients: int) -> str:
    async def send_until_deadline(connection: Connection, client_index: int, deadline: float) -> list[float]:
        # Each client has a text of its own, as translation deduplicates the sentences of a batch.
        body, latencies = {"inputs": TEXTS[name].format(client_index + 2)}, []
        while (start := time.perf_counter()) < deadline:
            await connection.send_request(f"POST /models/{name}", body)
            latencies.append(time.perf_counter() - start)
        return latencies

    async def generate_load(seconds: float) -> list[float]:
        deadline = time.perf_counter() + seconds
        client_latencies = await asyncio.gather(
            *(send_until_deadline(each, n, deadline) for n, each in enumerate(connections))
        )
        return [latency for latencies in client_latencies for latency in latencies]

    connections = [Connection(*await asyncio.open_connection("127.0.0.1", port)) for _ in range(clients)]
    await generate_load(0.2)  # loads the model
    before, start = json.loads(await connections[0].send_request("GET /health")), time.perf_counter()
    latencies = await generate_load(SECONDS)
    rate, after = (
        len(latencies) / (time.perf_counter() - start),
        json.loads(await connections[0].send_request("GET /health")),
    )
    for connection in connections:
        connection.writer.close()
    median, p99 = 1000 * np.percentile(latencies, [50, 99])
    batch = (after["jobs"] - before["jobs"]) / (after["batches"] - before["batches"])
    return f"| `{name}` | {clients} | {rate:,.0f} | {median:.1f} | {p99:.1f} | {batch:.1f} |"


def main() -> None:
    command = [sys.executable, "-m", "rnnhub", "serve", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            if not (started := re.search(r"127\.0\.0\.1:(\d+)", line := server.stderr.readline())):
                sys.exit(line)
            print(describe_machine())
            print("| model | clients | requests a second | median, ms | p99, ms | mean batch |")
            print("| --- " * 6 + "|")
            for name in TEXTS:
                for clients in CLIENTS:
                    print(asyncio.run(measure_load(int(started[1]), name, clients)), flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
