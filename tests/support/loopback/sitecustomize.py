"""With this folder on PYTHONPATH, every Python process refuses to name an outside host, and notes the attempt."""

import ipaddress
import os
import socket
import sys


def note(line):
    with open(os.environ["NETWORK_NOTES"], "a") as notes:
        print(line, file=notes)


def is_local(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in (None, "localhost")


def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = None if arguments[0] == socket.gethostname() else arguments[0]
    else:
        return
    if not is_local(host):
        note(f"refused {host}")
        raise PermissionError(f"{host} is not this machine")


sys.addaudithook(guard)
note("guarded")
