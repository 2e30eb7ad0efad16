"""A server's address, with the key and the proxy that belong to it."""

import ipaddress
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from yarl import URL

from ..errors import UsageError

OPENAI_URL = "https://api.openai.com/v1"
_AZURE_HOSTS = (".openai.azure.com", ".services.ai.azure.com")
# Servers echo a wrong key in part, with stars for its middle.
_KEY_SHAPES = r"sk-[\w*.-]{6,}|[\w-]+\*{4,}[\w-]*"


@dataclass
class Address:
    base_url: str
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    key_advice: str = ""

    @cached_property
    def proxy(self) -> str | None:
        # Imported here, as a run with every answer stored does without it.
        from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

        # Not aiohttp's trust_env, which also reads .netrc and then refuses our own Authorization header.
        url, proxies = URL(self.base_url), getproxies_environment()
        if _is_loopback(url) or proxy_bypass_environment(f"{url.host}:{url.port}", proxies):
            return None
        proxy = proxies.get(url.scheme) or proxies.get("all")
        return proxy if not proxy or "://" in proxy else f"http://{proxy}"

    @cached_property
    def secrets(self) -> re.Pattern[str]:
        """Matches what must never reach a terminal, a log or a table."""
        known = [value.removeprefix("Bearer ") for value in self.headers.values()]
        known.append(URL(self.proxy or "").password or "")
        return re.compile("|".join([*(re.escape(value) for value in known if len(value) >= 4), _KEY_SHAPES]))


def clean_url(text: str) -> str:
    try:
        url = URL(text.strip())
    except ValueError as error:
        raise UsageError(f"The base URL cannot be read: {error}") from None
    if url.user or url.password or url.query_string:
        raise UsageError("A base URL takes no credentials and no query. Name a key with --api-key-env.")
    if url.scheme not in ("http", "https") or not url.host:
        raise UsageError(f"A base URL looks like http://127.0.0.1:8000/v1, and {text!r} does not.")
    return str(url).rstrip("/").removesuffix("/chat/completions")


def is_azure(base_url: str) -> bool:
    url, endpoint = URL(base_url), os.environ.get("AZURE_OPENAI_ENDPOINT")
    if endpoint and url.origin() == URL(clean_url(endpoint)).origin():
        return True
    return url.scheme == "https" and (url.host or "").endswith(_AZURE_HOSTS)


def bearer(key: str) -> dict[str, str]:
    if not (key.isascii() and key.isprintable()):
        raise UsageError("The API key holds a line break or another character that no key has.")
    return {"Authorization": f"Bearer {key}"} if key else {}


def address_for(backend: str, base_url: str, key_variable: str | None) -> Address:
    """Each key goes only to the server that it is for, unless the user names its variable."""
    if key_variable:
        if not os.environ.get(key_variable):
            raise UsageError(
                "--api-key-env takes the name of an environment variable, and that one is not set."
            )
        return Address(base_url, bearer(_variable(key_variable)))
    if backend == "vllm":
        return Address(base_url, bearer(_variable("VLLM_API_KEY")))
    if is_azure(base_url) and (azure_key := _variable("AZURE_OPENAI_API_KEY")):
        return Address(base_url, bearer(azure_key))
    url, named = URL(base_url), _variable("OPENAI_BASE_URL")
    if url.origin() != URL(clean_url(named or OPENAI_URL)).origin() and (named or not _is_loopback(url)):
        advice = " No key was sent: name the variable that holds this server's key with --api-key-env."
        return Address(base_url, key_advice=advice)
    headers = {
        **bearer(_variable("OPENAI_API_KEY")),
        "OpenAI-Organization": _variable("OPENAI_ORG_ID"),
        "OpenAI-Project": _variable("OPENAI_PROJECT_ID"),
    }
    for line in _variable("OPENAI_CUSTOM_HEADERS").splitlines():
        name, _, value = line.partition(":")
        headers[name.strip()] = value.strip()
    advice = "" if "Authorization" in headers else " OPENAI_API_KEY is not set."
    return Address(base_url, {name: value for name, value in headers.items() if value}, advice)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _is_loopback(url: URL) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(url.host or "").is_loopback
    return url.host == "localhost"
