"""Waits for the other hosts of a cluster, and keeps TensorFlow's server to this host's own address."""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from unittest import mock

import psutil

from ctrmill.formats.core.errors import CtrmillError, UsageError

JOIN_SECONDS = 1800


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _listen(address: str, shared: bool = False) -> socket.socket:
    host, port = _split(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN, reuse_port=shared)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {address}, from TF_CONFIG: {error}. Name an address of this machine, and a free port."
        ) from None


def _wait_for(address: str, own_ip: str | None, deadline: float) -> None:
    """Wait until `address` resolves, and for a peer of the host at `own_ip`, until it listens.

    TensorFlow would wait too, but for ever, and deaf to signals. In Kubernetes, even a pod's own name comes late.
    """
    while time.monotonic() < deadline:
        with suppress(OSError):
            place = socket.getaddrinfo(*_split(address))[0][4]
            if not own_ip:
                return
            if ip_address(own_ip).is_loopback and not ip_address(place[0]).is_loopback:
                raise UsageError(
                    f"This host's name in TF_CONFIG stands for {own_ip} here, which {address} cannot reach. "
                    "Name it by its address on the network."
                )
            with socket.create_connection(_split(address), timeout=2):
                return
        time.sleep(0.2)
    raise CtrmillError(f"{address} has not started in {JOIN_SECONDS // 60} minutes. Check TF_CONFIG.")


def _confine(address: str) -> None:
    """Replace the socket of TensorFlow's server, which listens on all addresses, by one on `address` alone."""
    for each in psutil.Process().net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN and each.laddr.port == _split(address)[1]:
            with socket.socket(fileno=os.dup(each.fd)) as old:
                old.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
                # The server is asleep on its old socket. It wakes when that shuts, and must then find a connection.
                with _listen(address, shared=True) as new, socket.create_connection(new.getsockname()[:2]):
                    new.setblocking(False)
                    new.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, False)
                    os.dup2(new.fileno(), each.fd, inheritable=False)
                    old.shutdown(socket.SHUT_RDWR)


@contextmanager
def joining(addresses: Sequence[str], own: int) -> Iterator[None]:
    """Wait until all hosts are up. The block starts TensorFlow's server, which then listens on `addresses[own]` alone.

    That server has no authentication, always binds 0.0.0.0, and has no setting for it. So its socket is replaced after
    the block. For that, gRPC must watch descriptors by their numbers, as `poll` does and `epoll` does not.
    """
    deadline = time.monotonic() + JOIN_SECONDS
    _wait_for(addresses[own], None, deadline)
    with _listen(addresses[own]) as listener:  # slower peers will find TensorFlow's server on the same port
        for peer in (*addresses[:own], *addresses[own + 1 :]):
            _wait_for(peer, listener.getsockname()[0], deadline)
    with mock.patch.dict(os.environ, GRPC_POLL_STRATEGY="poll"):
        yield
    _confine(addresses[own])
