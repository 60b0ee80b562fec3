"""The settings file on disk. A save is checked, whole, and never overwrites another's."""

import errno
import os
import secrets
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from bytebudget._config.file import SettingsFile, parse_file
from bytebudget.console.editing import Changes, edited
from bytebudget.errors import ByteBudgetError, SettingsError

MAX_BYTES = 2**18

_BOM = "\ufeff"
_saving = threading.Lock()


class Conflict(ByteBudgetError):
    """The file is no longer the one that a form was filled in from."""


@dataclass(frozen=True)
class Snapshot:
    bom: str
    text: str
    """Without the byte order mark."""
    file: SettingsFile

    @property
    def version(self) -> str:
        return sha256(self.text.encode()).hexdigest()


def read(path: Path) -> Snapshot:
    """A file that is not there reads as empty."""
    try:
        with path.open("rb") as source:
            data = source.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise SettingsError("larger than 256 KiB, which is the most that the console edits")
        text = data.decode()
    except FileNotFoundError:
        text = ""
    except OSError as error:
        raise SettingsError(str(error.strerror)) from None
    except UnicodeError:
        raise SettingsError("not UTF-8; save it as that") from None
    body = text.removeprefix(_BOM)
    return Snapshot(text.removesuffix(body), body, parse_file(body))


def save(path: Path, base: Snapshot, changes: Changes) -> None:
    """Raises SettingsError for a result that a guard would not take, Conflict, and OSError."""
    text = edited(base.text, changes)
    parse_file(text)
    if text == base.text:
        return
    data = (base.bom + text).encode()
    if len(data) > MAX_BYTES:
        raise SettingsError("the file would pass 256 KiB, which is the most that the console edits")
    target = Path(os.path.realpath(path))  # a link stays a link
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            _take_permissions(draft, target)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with _alone_in(target.parent):
            if read(target).text != base.text:
                raise Conflict
            os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _take_permissions(draft: Path, target: Path) -> None:
    if not target.exists():
        return
    if not os.access(target, os.W_OK):  # replacing a file asks only its folder
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    if sys.platform != "win32":
        status = target.stat()
        for owner in (-1, status.st_uid):  # a user may give a file a group, but not away
            with suppress(PermissionError):
                os.chown(draft, owner, status.st_gid)
    shutil.copystat(target, draft)


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Keeps out other consoles, and makes what was renamed last through a power cut."""
    with _saving:
        if sys.platform == "win32":
            yield
            return
        import fcntl

        handle = os.open(folder, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(handle, fcntl.LOCK_EX)
            yield
            with suppress(OSError):
                os.fsync(handle)
        finally:
            os.close(handle)
