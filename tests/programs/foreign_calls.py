"""Talks to an echo server by the `send` and `recv` of a library that it loads after connecting.

usage: foreign_calls.py HOST PORT LIBRARY PREFIX
"""

import ctypes
import socket
import sys

host, port, path, prefix = sys.argv[1:]
connection = socket.create_connection((host, int(port)))
library = ctypes.CDLL(path)
send, receive = library[prefix + "send"], library[prefix + "recv"]
room = ctypes.create_string_buffer(8)
for number in range(300):
    order = b"%08d" % number
    assert send(connection.fileno(), order, 8, socket.MSG_NOSIGNAL) == 8
    assert receive(connection.fileno(), room, 8, socket.MSG_WAITALL) == 8
    assert room.raw == order
print("ready", flush=True)
sys.stdin.readline()
