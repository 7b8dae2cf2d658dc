"""Starts a server on loopback and talks to it. The client is bare, as it shares the cores."""

import asyncio
import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time

HOST = "127.0.0.1"


@contextlib.contextmanager
def started(*command):
    """Yield the process and its port, once it is healthy."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", HOST, "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            while get(port, "/health") is None:
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{arguments} ended:\n{log.read().decode(errors='replace')[-2000:]}")
                time.sleep(0.1)
            yield process, port
        finally:
            process.terminate()


def get(port, path):
    """The text at a path, or None unless it comes with a 200."""
    with (
        contextlib.closing(http.client.HTTPConnection(HOST, port)) as connection,
        contextlib.suppress(ConnectionError),
    ):
        connection.request("GET", path)
        response = connection.getresponse()
        return response.read().decode() if response.status == 200 else None


class Response:
    def __init__(self, reader, head):
        first, *lines = head.decode().lower().strip().split("\r\n")
        self.status = int(first.split()[1])
        self.headers = dict(line.split(": ", 1) for line in lines)
        self._reader = reader

    async def read(self):
        return await self._reader.readexactly(int(self.headers["content-length"]))

    async def json(self):
        return json.loads(await self.read())

    async def events(self):
        """Both servers send each event within one chunk, so the chunks' sizes can be skipped."""
        while (line := await self._reader.readuntil(b"\n")) != b"0\r\n":
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))


@contextlib.asynccontextmanager
async def posted(port, path, body, *, declared=None):
    """Yield a coroutine function that gets the response. Leaving the block disconnects."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    reader, writer = await asyncio.open_connection(HOST, port, limit=1 << 24)

    async def response():
        return Response(reader, await reader.readuntil(b"\r\n\r\n"))

    try:
        writer.write(
            f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {declared or len(data)}\r\n\r\n".encode()
            + data
        )
        yield response
    finally:
        writer.close()
