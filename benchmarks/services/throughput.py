"""Measure queries per second against a service with 100 ms latency, with 64 concurrent requests and the journal on.

    python benchmarks/services/throughput.py PHOTOS

The service runs in another process and always returns the same top label, so every image uses its full budget. The rate
is measured by the service, excluding the first and last tenth of the requests.
"""

import asyncio
import json
import multiprocessing
import re
import socket
import sys
import tempfile
import time
import zlib
from multiprocessing.queues import Queue

import blindprobe

LATENCY_SECONDS, CONCURRENCY, BUDGET = 0.1, 64, 100


def run_server(listener: socket.socket, arrival_times: Queue[float]) -> None:
    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while headers := await reader.read(1):
            headers += await reader.readuntil(b"\r\n\r\n")
            request_body = await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", headers)[0]))
            arrival_times.put(time.monotonic())
            await asyncio.sleep(LATENCY_SECONDS)
            response_body = json.dumps({"always": 0.9, "never": zlib.crc32(request_body[-1000:]) / 2**36}).encode()
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(response_body), response_body))

    async def serve_forever() -> None:
        await (await asyncio.start_server(handle_connection, sock=listener, backlog=256, limit=2**20)).serve_forever()

    asyncio.run(serve_forever())


def measure_query_rate(image_directory: str, size: int) -> float:
    arrival_times: Queue[float] = multiprocessing.Queue()
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as output_directory:
        server = multiprocessing.Process(target=run_server, args=(listener, arrival_times), daemon=True)
        server.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        options = {"attack": "square", "budget": BUDGET, "size": size, "limit": CONCURRENCY, "concurrency": CONCURRENCY}
        sent_count = blindprobe.audit(url, image_directory, output_directory, label_column="none", **options).sent
        request_times = [arrival_times.get() for _ in range(sent_count)]
        server.terminate()
    steady_state_times = request_times[len(request_times) // 10 : -len(request_times) // 10]
    return (len(steady_state_times) - 1) / (steady_state_times[-1] - steady_state_times[0])


if __name__ == "__main__":
    for image_size in (32, 224):
        rate = measure_query_rate(sys.argv[1], image_size)
        print(
            f"{image_size} px: {rate:.0f} queries per second, {rate * LATENCY_SECONDS / CONCURRENCY:.0%} of the maximum"
        )
