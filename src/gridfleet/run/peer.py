"""Which user of this machine is at the other end of a TCP connection.

Linux says so through sock_diag(7). /proc/net/tcp has the same facts, but it lists every socket of
the machine, and may skip one while others come and go.
"""

import os
import secrets
import socket
import struct
import sys
from ipaddress import ip_address
from pathlib import Path

Address = tuple[str, int]

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_LOOPBACK_INTERFACE = 1
_ALL_BITS = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence number, port
_ANSWER = struct.Struct("=6x2s56xII")  # of inet_diag_msg: the remote port, the uid and the inode
_UNMAPPED_UID = 65534


def is_own_user(client: Address, server: Address) -> bool:
    """Whether a process of our user holds the client's end of this loopback connection."""
    try:
        return _owner(client, server) == os.geteuid()
    except OSError:
        return False


def token_unless_users_are_known(host: str) -> str | None:
    """A new secret for a server on this address, if the system cannot tell it who calls."""
    return None if _knows_users(host) else secrets.token_hex(16)


def _knows_users(host: str) -> bool:
    """Tried on a connection of our own, since some kernels and sandboxes lack sock_diag."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with (
            socket.create_server((host, 0), family=family) as server,
            socket.create_connection(server.getsockname()[:2], timeout=5) as client,
        ):
            recognised = is_own_user(client.getsockname()[:2], client.getpeername()[:2])
        return recognised and not _others_look_like_us()
    except OSError:
        return False


def _others_look_like_us() -> bool:
    """In a user namespace, all the users that it does not map have one uid."""
    if os.geteuid() != _UNMAPPED_UID:
        return False
    return Path("/proc/self/uid_map").read_text().split() != ["0", "0", str(_ALL_BITS)]


def _owner(client: Address, server: Address) -> int | None:
    if sys.platform != "linux":
        return None
    hosts = [ip_address(host).packed for host, _ in (client, server)]
    family = socket.AF_INET if len(hosts[0]) == 4 else socket.AF_INET6
    request = (  # inet_diag_req_v2, for a socket in any state and with any cookie
        struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ALL_BITS)
        + struct.pack("!HH16s16s", client[1], server[1], *hosts)
        + struct.pack("=III", _LOOPBACK_INTERFACE, _ALL_BITS, _ALL_BITS)
    )
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        reply = kernel.recv(8192, socket.MSG_DONTWAIT)  # the kernel answers within `send`
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    remote_port, uid, inode = _ANSWER.unpack_from(reply, _HEADER.size)
    # If the connection is gone, the kernel describes a listener on the client's port instead.
    # A socket that its process has closed has no inode, and its uid may read as root's.
    return int(uid) if int.from_bytes(remote_port) == server[1] and inode else None
