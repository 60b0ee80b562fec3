"""How agents are told where their provider is."""

import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit


class _Provider(NamedTuple):
    variables: tuple[str, ...]
    own: str
    version: str = ""
    """What its base URLs end in, where the client does not add that."""


_PROVIDERS = (
    _Provider(("OPENAI_BASE_URL", "OPENAI_API_BASE"), "https://api.openai.com/v1", "/v1"),
    _Provider(("ANTHROPIC_BASE_URL", "ANTHROPIC_HOST"), "https://api.anthropic.com"),
    _Provider(("GOOGLE_GEMINI_BASE_URL",), "https://generativelanguage.googleapis.com"),
)


class Launch:
    """A command, with the base URL that each variable would have had without the proxy."""

    def __init__(self, command: list[str], environment: Mapping[str, str], upstream: str | None):
        self._command, self._environment = command, environment
        self._is_codex = Path(command[0]).stem.lower() == "codex"
        self._bases: dict[str, str] = {}
        for variables, own, version in _PROVIDERS:
            known = [environment.get(name, "").strip() for name in variables]
            for name, url in zip(variables, known, strict=True):
                self._bases[name] = (url or next(filter(None, known), own)).rstrip("/")
                if upstream:
                    self._bases[name] = _as_base(upstream.strip().rstrip("/"), version)
        if self._is_codex and not upstream:  # or the flag would send its gateway's key elsewhere
            self._bases["OPENAI_BASE_URL"] = self._codex_base() or self._bases["OPENAI_BASE_URL"]

    @property
    def upstreams(self) -> dict[str, str]:
        return {name.lower(): url.removesuffix("/v1") for name, url in self._bases.items()}

    def environment(self, proxy: str) -> dict[str, str]:
        bypassed = filter(None, map(self._environment.get, ("no_proxy", "NO_PROXY")))
        no_proxy = ",".join(dict.fromkeys([*bypassed, "127.0.0.1"]))
        no_proxy = "*" if no_proxy.startswith("*,") else no_proxy
        urls = {name: self._through(proxy, name) for name in self._bases}
        return {**self._environment, **urls, "no_proxy": no_proxy, "NO_PROXY": no_proxy}

    def command(self, proxy: str) -> list[str]:
        flag = ["-c", f'openai_base_url="{self._through(proxy, "OPENAI_BASE_URL")}"']
        return [self._command[0], *flag * self._is_codex, *self._command[1:]]

    def _through(self, proxy: str, name: str) -> str:
        """Some clients look at whether a base URL ends in /v1, so it still does."""
        return f"{proxy}/{name.lower()}" + "/v1" * self._bases[name].endswith("/v1")

    def _codex_base(self) -> str | None:
        home = Path(self._environment.get("CODEX_HOME") or Path.home() / ".codex")
        with suppress(OSError, ValueError):  # Codex reports on its own file
            url = tomllib.loads((home / "config.toml").read_text("utf-8-sig")).get(
                "openai_base_url"
            )
            return url.rstrip("/") if isinstance(url, str) else None
        return None


def _as_base(upstream: str, version: str) -> str:
    if not version:
        return upstream.removesuffix("/v1")
    return upstream if urlsplit(upstream).path else upstream + version
