"""The gateway's certificate, which follows its files. Open connections keep the one they have."""

import asyncio
import contextlib
import logging
import ssl
from pathlib import Path

from ...routing.protocol.table import TlsFiles

_POLL_SECONDS = 1.0

log = logging.getLogger(__name__)


def load_certificate(files: TlsFiles) -> ssl.SSLContext:
    """Raises ValueError, with a message for the user."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        for name in (files.cert, files.key):
            Path(name).open("rb").close()  # OpenSSL would not say which of them it misses.
        context.load_cert_chain(files.cert, files.key, password=b"")
    except ssl.SSLError as error:
        if error.reason == "KEY_VALUES_MISMATCH":
            raise ValueError(f"{files.key} is not the key of {files.cert}") from None
        both = f"{files.cert} and {files.key}"
        raise ValueError(f"{both} must be in PEM format, and the key without a password") from None
    except OSError as error:
        raise ValueError(f"{error.filename} cannot be read: {error.strerror}") from None
    return context


class Certificate:
    def __init__(self) -> None:
        self.files: TlsFiles | None = None
        self.context: ssl.SSLContext | None = None
        self.problem = ""
        self._contents: list[bytes] | None = None
        self._is_wanted = asyncio.Event()

    @property
    def warnings(self) -> list[str]:
        return [self.problem] if self.problem else []

    @property
    def is_missing(self) -> bool:
        return bool(self.files and not self.context)

    def use(self, files: TlsFiles | None) -> None:
        if files != self.files:
            self.files, self._contents, self.problem = files, None, ""
            self._is_wanted.set() if files else self._is_wanted.clear()
            if files:
                self._load(files)

    async def follow_files(self) -> None:
        while await self._is_wanted.wait():
            await asyncio.sleep(_POLL_SECONDS)
            if files := self.files:
                contents = await asyncio.to_thread(_read, files)
                if contents != self._contents and files == self.files:
                    self._contents = contents
                    self._load(files)

    def _load(self, files: TlsFiles) -> None:
        """While one of the two files is replaced before the other, the last pair stays."""
        try:
            self.context, self.problem = load_certificate(files), ""
        except ValueError as error:
            problem = f"gateway.tls: {error}." + " The last certificate stays." * bool(self.context)
            if problem != self.problem:
                log.warning("%s", problem)
            self.problem = problem


def _read(files: TlsFiles) -> list[bytes]:
    with contextlib.suppress(OSError):
        return [Path(name).read_bytes() for name in (files.cert, files.key)]
    return []
