"""Prints what becomes of each kind of socket. It is given a host, and the port of a Redis there."""

import errno
import os
import socket
import sys

host, redis_port = sys.argv[1], int(sys.argv[2])


def outcome(action):
    try:
        action()
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"


def fetch(family, address, timeout):
    with socket.socket(family) as tcp:
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        tcp.settimeout(timeout)
        tcp.connect((address, 80))
        assert os.get_blocking(tcp.fileno()) == (timeout is None) and not tcp.get_inheritable()
        assert tcp.getpeername()[:2] == (socket.getaddrinfo(address, 80, family)[0][4][0], 80)
        print("options kept", tcp.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
        tcp.sendall(f"GET /cart/1 HTTP/1.0\r\nHost: {host}\r\n\r\n".encode())
        print("tcp", tcp.makefile().readline().split()[1])


fetch(socket.AF_INET, host, None)
fetch(socket.AF_INET6, "::ffff:" + socket.gethostbyname(host), 60)
udp = socket.socket(type=socket.SOCK_DGRAM)
print("quic", outcome(lambda: udp.sendto(b"x", (host, 443))))
print("quic", outcome(lambda: udp.sendmsg([b"x"], [], 0, (host, 443))))
print("quic", outcome(lambda: udp.connect((host, 443))))
print("dns", outcome(lambda: udp.sendto(b"x", (host, 53))))
print("fast open", outcome(lambda: socket.socket().sendto(b"x", socket.MSG_FASTOPEN, (host, 80))))
with socket.create_connection((host, redis_port)) as redis:
    redis.sendall(b"PING\r\n")
    print("redis", redis.recv(5).decode())
with socket.create_server(("127.0.0.2", 8080)) as helper:
    print("helper", socket.create_connection(helper.getsockname()).getpeername()[1])
