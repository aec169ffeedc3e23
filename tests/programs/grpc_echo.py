"""usage: grpc_echo.py server|client ADDRESS"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

role, address = sys.argv[1:]
if role == "server":
    methods = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    server = grpc.server(ThreadPoolExecutor(2))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
    server.add_insecure_port(address)
    server.start()
    print("ready", flush=True)
    server.wait_for_termination()
else:
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        echo = channel.unary_unary("/Test/Echo")
        for length in range(1, 300_000, 1000):
            sent = os.urandom(length)
            assert echo(sent, timeout=20) == sent
