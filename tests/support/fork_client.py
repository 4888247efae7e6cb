"""`fork_client.py SCRIPT ARGUMENTS` stands for a fork of `fork_server.py` that runs the script.

Without a server it runs the script itself. It starts hundreds of times, so it imports next to nothing.
"""

import _signal
import _socket
import marshal
import os
import sys

address = os.environ.get("TEST_FORK_SERVER")
if not address:
    os.execv(sys.executable, [sys.executable, "-I", *sys.argv[1:]])

connection = _socket.socket(_socket.AF_UNIX)
connection.connect(address)
lifeline, _held = os.pipe()
descriptors = b"".join(number.to_bytes(4, sys.byteorder) for number in (0, 1, 2, lifeline))
kind = b"s" if sys.argv[2] == "serve" else b"w"
connection.sendmsg([kind], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
connection.sendall(marshal.dumps((sys.argv[1:], os.getcwd(), dict(os.environ))))  # noqa: PTH109
connection.shutdown(_socket.SHUT_WR)
fork = int(connection.recv(32))

for request in (_signal.SIGTERM, _signal.SIGINT, _signal.SIGUSR1):
    _signal.signal(request, lambda number, _: os.kill(fork, number))
# Nothing more comes, so this returns when the fork has gone.
connection.recv(1)
os._exit(0)
