"""usage: uvloop_echo.py server|client HOST PORT"""

import asyncio
import os
import sys

import asyncio_echo
import uvloop


async def check(host, port, length):
    reader, writer = await asyncio.open_connection(host, port)
    for _ in range(20):
        sent = os.urandom(length)
        writer.write(sent)
        assert await reader.readexactly(length) == sent
    writer.write_eof()
    assert await reader.read() == b""
    writer.close()


async def client(host, port):
    await asyncio.gather(*(check(host, port, 1 + n * 5000) for n in range(20)))


role, host, port = sys.argv[1:]
uvloop.run(client(host, int(port)) if role == "client" else asyncio_echo.main(int(port)))
