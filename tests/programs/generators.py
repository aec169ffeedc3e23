"""Has code generated in one way, in the middle of a talk with an echo server.

usage: generators.py HOST PORT WAY
"""

import ctypes
import mmap
import socket
import sys

SYS_MMAP = 9
ALL_RIGHTS = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC


def callback():
    assert ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 7)() == 7


def pattern():
    pcre = ctypes.CDLL("libpcre2-8.so.0")
    pcre.pcre2_compile_8.restype = ctypes.c_void_p
    room = ctypes.create_string_buffer(8)
    compiled = pcre.pcre2_compile_8(b"a+b", ctypes.c_size_t(3), 0, room, room, None)
    assert pcre.pcre2_jit_compile_8(ctypes.c_void_p(compiled), 1) == 0


def lua():
    library = ctypes.CDLL("libluajit-5.1.so.2")
    library.luaL_newstate.restype = ctypes.c_void_p
    state = ctypes.c_void_p(library.luaL_newstate())
    library.luaL_openlibs(state)
    source = b"local n = 0 for i = 1, 1e5 do n = n + i end assert(require'jit.util'.tracemc(1))"
    assert library.luaL_loadstring(state, source) == 0
    assert library.lua_pcall(state, 0, 0, 0) == 0


def module():
    mmap.mmap(-1, 4096, prot=ALL_RIGHTS)


def foreign_call():
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    ctypes.CDLL("libc.so.6").mmap(None, ctypes.c_size_t(4096), ALL_RIGHTS, flags, -1, None)


def system_call_after_a_callback():
    callback()
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    words = [SYS_MMAP, 0, 4096, ALL_RIGHTS, flags, -1, 0]
    ctypes.CDLL("libc.so.6").syscall(*map(ctypes.c_long, words))


host, port, way = sys.argv[1:]
connection = socket.create_connection((host, int(port)))
for number in range(300):
    if number == 1:
        globals()[way]()
    connection.sendall(b"%08d" % number)
    assert connection.recv(8, socket.MSG_WAITALL) == b"%08d" % number
print("ready", flush=True)
sys.stdin.readline()
