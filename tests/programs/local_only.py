"""Uses sockets that never leave the host, then waits for its input to end."""

import select
import socket
import sys

listener = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(listener.getsockname())
server, _ = listener.accept()
datagrams = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
datagrams.bind(("::1", 0))
datagrams.connect(datagrams.getsockname())
unused = socket.socket()

epoll = select.epoll()
for sender, receiver in [(client, server), (datagrams, datagrams), socket.socketpair()]:
    epoll.register(receiver, select.EPOLLIN)
    sender.send(b"x")
    assert epoll.poll() and select.select([receiver], [], [])[0]
    assert receiver.recv(1) == b"x"

print("ready", flush=True)
sys.stdin.read()
