"""Atomic, durable file replacement: write to a temporary file, fsync, rename."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sidstream.disk import fsync_path
from sidstream.errors import InvalidInput


def _create_temporary_file(path: Path) -> Path:
    if path.exists() and not path.is_file():
        raise InvalidInput(f"cannot write {path}: it is not a regular file")
    # The tempfile module would create the file with mode 0600.
    temporary_path = path.resolve().with_name(f".sidstream-{secrets.token_hex(6)}.tmp")
    try:
        temporary_path.touch(exist_ok=False)
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
    return temporary_path


def check_writable(path: Path) -> None:
    _create_temporary_file(path).unlink()


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block raises no exception."""
    temporary_path = _create_temporary_file(path)
    try:
        yield temporary_path
        fsync_path(temporary_path)
        temporary_path.replace(path.resolve())
        fsync_path(temporary_path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)
