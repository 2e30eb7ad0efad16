"""Fetching a link: at the pace that its host allows, and noting whether it led into a private network."""

import asyncio
import ipaddress
import socket
from collections import defaultdict
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import msgspec
from yarl import URL

from ... import clock
from ...backends.faults import BadPrompt
from ...backends.http.address import Address
from ...backends.http.limit_headers import wait_hint
from ...errors import RowError
from .attachments import MOST_BYTES, TOO_LARGE

_SECONDS = 120  # for the largest file on a slow line
_AT_ONCE = 16  # each is in memory whole
_AT_ONCE_A_HOST = 8  # fewer, so that a host which has to be waited for holds up no other
_PAUSES = (0.5, 4.0)  # between tries
_PAUSES_WHEN_LIMITED = (0.5, 4.0, 15.0, 45.0)  # together they outlast a limit by the minute
_LONGEST_ASKED_WAIT = 300.0  # after a longer Retry-After, the rows are better left to a resume
_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_PASSING_STATUSES = (408, 425, 429)  # and all from 500
_INTERNAL_ENDINGS = (".internal", ".local", ".localhost", ".lan", ".corp", ".home.arpa")
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")


class LinkExpired(BadPrompt):
    """The host says that it has nothing at this link for us."""


class Download(NamedTuple):
    content: bytes
    is_private: bool


class _PassingFailure(Exception):
    def __init__(self, cause: str, *, wait: float = 0.0, is_limit: bool = False) -> None:
        super().__init__(cause)
        self.wait = wait
        self.pauses = _PAUSES_WHEN_LIMITED if is_limit or wait else _PAUSES


class _Host(msgspec.Struct):
    turns: asyncio.Semaphore = msgspec.field(default_factory=lambda: asyncio.Semaphore(_AT_ONCE_A_HOST))
    is_failing: bool = False  # a link has used up its tries, and none has been served since


class Downloads:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._hosts: defaultdict[str, _Host] = defaultdict(_Host)

    async def get(self, url: str, label: str, *, may_retry: bool) -> Download:
        """Raises BadPrompt if the link is of no use, and another RowError if a later try may succeed."""
        host, failures = self._hosts[url.split("/")[2]], 0
        async with host.turns:
            has_one_try = host.is_failing or not may_retry
            while True:
                try:
                    async with self._turns:
                        download = await _try_once(url, label)
                except _PassingFailure as failure:
                    if has_one_try or failures >= len(failure.pauses) or failure.wait > _LONGEST_ASKED_WAIT:
                        host.is_failing |= may_retry
                        raise RowError(f"{label} cannot be downloaded for now: {failure}") from None
                    await asyncio.sleep(failure.wait or failure.pauses[failures])
                    failures += 1
                else:
                    host.is_failing = False
                    return download


async def _try_once(url: str, label: str) -> Download:
    import aiohttp

    try:
        async with clock.timeout(_SECONDS):
            return await _follow(URL(url), label)
    # Only the kind of error is told, as its text has the whole address, with any signature.
    except (ValueError, aiohttp.NonHttpUrlClientError) as error:
        raise BadPrompt(f"{label} cannot be downloaded: {type(error).__name__}") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise _PassingFailure(type(error).__name__) from None


async def _follow(url: URL, label: str) -> Download:
    """Redirects are followed here, as each has its own proxy and its own address."""
    import aiohttp

    peers: list[str] = []

    def open_socket(address: tuple[Any, ...]) -> socket.socket:
        # The address that is connected to counts. A second lookup of the name might give another.
        family, kind, protocol, _, (peer, *_) = address
        peers.append(peer)
        return socket.socket(family, kind, protocol)

    is_private = False
    for _ in range(_MOST_REDIRECTS):
        proxy = Address(str(url)).proxy
        connector = aiohttp.TCPConnector(socket_factory=None if proxy else open_socket)
        async with (
            aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session,
            session.get(url, proxy=proxy, allow_redirects=False) as response,
        ):
            is_private |= any(map(is_private_address, peers))
            if proxy:
                is_private |= await is_private_host(url.host or "")
            status = response.status
            if status in _REDIRECTS and "Location" in response.headers:
                url = url.join(URL(response.headers["Location"]))
                continue
            if status >= 500 or status in _PASSING_STATUSES:
                wait = wait_hint(response.headers, "")
                raise _PassingFailure(f"HTTP {status}", wait=wait, is_limit=status == 429)
            if status >= 400:
                raise LinkExpired(f"{label} cannot be downloaded: HTTP {status}")
            content = bytearray()
            async for chunk in response.content.iter_any():
                content += chunk
                if len(content) > MOST_BYTES:
                    raise BadPrompt(f"{label} {TOO_LARGE}")
            return Download(bytes(content), is_private)
    raise BadPrompt(f"{label} cannot be downloaded: too many redirects")


def is_private_address(text: str) -> bool:
    """Whether an IP address is this machine's, or is one that the internet cannot reach."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if address.is_site_local:
            return True
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return not address.is_global or str(address) in _own_addresses()


async def is_private_host(host: str) -> bool:
    """Whether a host is on a private network. A name that only a proxy can look up goes by its form."""
    with suppress(OSError, UnicodeError):
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return any(is_private_address(str(address[0])) for *_, address in found)
    name = host.rstrip(".")
    return "." not in name or name.endswith(_INTERNAL_ENDINGS)


@cache
def _own_addresses() -> frozenset[str]:
    import psutil

    return frozenset(one.address for interface in psutil.net_if_addrs().values() for one in interface)
