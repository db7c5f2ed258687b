"""Atomic file output: a file is either completely written or unchanged."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def open_atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces ``path`` if the block ends without an exception.

    A device, a pipe or an inherited descriptor such as ``/dev/stdout`` is written directly.
    """
    target = Path(path)
    descriptor = _find_open_descriptor(target)
    if descriptor is not None or (target.exists() and not target.is_file()):
        # A duplicate descriptor keeps the offset and append mode of a shell redirection.
        with open(target if descriptor is None else os.dup(descriptor), "wb") as stream:
            yield stream
        return
    target = target.resolve()  # preserves a symbolic link
    temporary_path = target.with_name(f".bayesgauss-{secrets.token_hex(8)}.tmp")
    try:
        file = temporary_path.open("xb")
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _find_open_descriptor(path: Path) -> int | None:
    """Return the descriptor of stdout, stderr or ``/dev/fd/N`` if ``path`` is the same file."""
    is_numbered = path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve()
    for descriptor in [int(path.name)] if is_numbered else [1, 2]:
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None
