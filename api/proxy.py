"""Keeping connections to this machine away from an HTTP proxy, which could not reach it."""

from __future__ import annotations

import ipaddress
import os
import urllib.parse
import urllib.request


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def bypass_proxy_for_loopback(url: str | None = None) -> None:
    """Add loopback to `no_proxy`, which httpx, websockets and botocore read, here and in subprocesses.

    `url` is a server's, whose host is added too if it is another name for this machine.
    """
    proxies = urllib.request.getproxies()
    exempt = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    if not proxies or exempt == ["*"]:
        return
    if not urllib.request.getproxies_environment():
        # They are Windows' or macOS's settings, which Python ignores once any such variable is set.
        os.environ.update({f"{scheme}_proxy": address for scheme, address in proxies.items()})
    host = urllib.parse.urlsplit(url or "").hostname or ""
    exempt += ["localhost", "127.0.0.1", "::1"]
    if _is_loopback(host):
        exempt.append(host)
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(dict.fromkeys(exempt))
