"""An object store in a local directory or on S3. Writes are atomic."""

import os
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote, urlsplit

lazy from pyarrow import ArrowException, fs
lazy from pyarrow.fs import FileSelector

from sidstream.disk import fsync_path
from sidstream.errors import InvalidInput, Unavailable

# Each attempt times out after this long without data, so a call to an unresponsive S3 fails within 10 s.
_S3_TIMEOUT_SECONDS = 4
_S3_ATTEMPTS = 2


class MissingFile(Unavailable):
    """The file is not in storage. A segment merge may have replaced it."""


class ObjectStore(Protocol):
    """Stores an index's files. `put` is atomic. I/O errors raise Unavailable, or its subclass MissingFile."""

    @property
    def location(self) -> str:
        """The directory or URL, without credentials."""

    def put(self, name: str, data: bytes | memoryview) -> None: ...

    def get(self, name: str) -> bytes: ...

    def get_range(self, name: str, offset: int, size: int) -> bytes:
        """Read `size` bytes at `offset`. Return fewer only at the end of the file."""

    def list_names(self, directory: str) -> list[str]:
        """Return the sorted names, with the `directory/` prefix, of the files directly in `directory`."""

    def delete(self, name: str) -> None:
        """Delete a file if it exists."""

    def delete_partial_writes(self, older_than: float) -> None:
        """Delete the temporary files of interrupted writes from before the Unix time `older_than`."""


def create_unmounted_error(location: str) -> Unavailable:
    return Unavailable(f"storage at {location} has lost its files; is it mounted?")


@contextmanager
def _translate_errors(location: str, name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise MissingFile(f"storage has no {location}/{name}") from None
    except OSError as error:
        raise Unavailable(f"cannot use storage at {location}: {error.strerror or error}") from None


class LocalObjectStore:
    """An object store in a directory. Each file is written under a temporary name, fsynced, and renamed."""

    def __init__(self, root: Path) -> None:
        self._root = root.expanduser().absolute()
        self.location = str(self._root)
        self._has_existed = False

    def put(self, name: str, data: bytes | memoryview) -> None:
        path = self._root / name
        temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
        with _translate_errors(self.location, name):
            self._create_directory(Path(name).parent)
            try:
                with temporary_path.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)
            # The log is trimmed after this returns, so the rename must be durable too.
            fsync_path(path.parent)

    def get(self, name: str) -> bytes:
        with _translate_errors(self.location, name):
            return (self._root / name).read_bytes()

    def get_range(self, name: str, offset: int, size: int) -> bytes:
        with _translate_errors(self.location, name), (self._root / name).open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def list_names(self, directory: str) -> list[str]:
        try:
            with _translate_errors(self.location, directory):
                entries = os.listdir(self._root / directory)
        except MissingFile:
            return []
        self._has_existed = True
        return sorted(f"{directory}/{name}" for name in entries if not name.startswith("."))

    def delete(self, name: str) -> None:
        with _translate_errors(self.location, name):
            (self._root / name).unlink(missing_ok=True)

    def delete_partial_writes(self, older_than: float) -> None:
        with _translate_errors(self.location, ""):
            for path in self._root.glob("*/.*.partial"):
                with suppress(FileNotFoundError):
                    if path.stat().st_mtime < older_than:
                        path.unlink()

    def _create_directory(self, directory: Path) -> None:
        if not self._has_existed:
            self._root.mkdir(parents=True, exist_ok=True)
            self._has_existed = True
        # Never recreate the root: files written to an empty mount point are hidden when the volume is mounted again.
        for ancestor in reversed([directory, *directory.parents][:-1]):
            try:
                (self._root / ancestor).mkdir()
            except FileExistsError:
                continue
            except FileNotFoundError:
                raise create_unmounted_error(self.location) from None
            fsync_path((self._root / ancestor).parent)


class S3ObjectStore:
    """An object store under a prefix of an S3 bucket."""

    def __init__(self, url: str, directory: str, url_label: str) -> None:
        self._arguments = url, directory, url_label
        try:
            url_components = urlsplit(url)
            bucket = url_components.netloc.rpartition("@")[2]
            if "@" in url_components.path or ":" in bucket:
                raise ValueError
        except ValueError:
            raise InvalidInput(f"{url_label}: expected s3://BUCKET/PATH; percent-encode any credentials") from None
        self._root = "/".join(filter(None, [bucket, unquote(url_components.path).strip("/"), directory]))
        self.location = f"s3://{self._root}"
        try:
            # A URL cannot set timeouts, and Arrow exposes the options that it parsed from one only through pickling.
            create_filesystem, (options,) = fs.FileSystem.from_uri(url)[0].__reduce__()
            options.update(
                connect_timeout=_S3_TIMEOUT_SECONDS,
                request_timeout=_S3_TIMEOUT_SECONDS,
                retry_strategy=fs.AwsStandardS3RetryStrategy(_S3_ATTEMPTS),
                # With a delayed open, a large upload that fails to start is stored as an empty file.
                allow_delayed_open=False,
            )
            self._filesystem = create_filesystem(options)
        except (OSError, ArrowException) as error:
            # Some of Arrow's messages quote the whole URL, including credentials.
            raise Unavailable(f"cannot open {self.location}: {str(error).replace(url, self.location)}") from None

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the URL, so that another process opens it with the credentials of its own environment."""
        return _reopen_s3_store, self._arguments

    def put(self, name: str, data: bytes | memoryview) -> None:
        def upload_file() -> None:
            with self._filesystem.open_output_stream(self._get_path(name), None) as file:
                file.write(data)

        # Arrow completes the upload of an abandoned stream, even an empty one. Upload on another thread, because Ctrl-C
        # interrupts only the main thread.
        with _translate_errors(self.location, name), ThreadPoolExecutor(1, "upload") as executor:
            executor.submit(upload_file).result()

    def get(self, name: str) -> bytes:
        with _translate_errors(self.location, name), self._filesystem.open_input_file(self._get_path(name)) as file:
            return file.read()

    def get_range(self, name: str, offset: int, size: int) -> bytes:
        with _translate_errors(self.location, name), self._filesystem.open_input_file(self._get_path(name)) as file:
            return file.read_at(size, offset)

    def list_names(self, directory: str) -> list[str]:
        with _translate_errors(self.location, directory):
            entries = self._filesystem.get_file_info(FileSelector(self._get_path(directory), allow_not_found=True))
        return sorted(f"{directory}/{info.base_name}" for info in entries if info.is_file)

    def delete(self, name: str) -> None:
        with suppress(MissingFile), _translate_errors(self.location, name):
            self._filesystem.delete_file(self._get_path(name))

    def delete_partial_writes(self, older_than: float) -> None:
        """Incomplete multipart uploads are not objects; a lifecycle rule on the bucket deletes them."""

    def _get_path(self, name: str) -> str:
        return f"{self._root}/{name}"


@lru_cache(maxsize=8)
def _reopen_s3_store(url: str, directory: str, url_label: str) -> S3ObjectStore:
    """Cached, because every task and result of a build pickles the store. They then share one connection pool."""
    return S3ObjectStore(url, directory, url_label)


def open_object_store(url: str, directory: str = "", url_label: str = "setting storage.url") -> ObjectStore:
    """Open `directory` under `url`, which is a local path, a `file://` URL or an `s3://` URL.

    Raises:
        InvalidInput: if `url` is malformed. The message refers to it as `url_label`.
    """
    scheme, separator, rest = url.partition("://")
    if not separator and not url.lower().startswith(("s3:", "file:/")):
        return LocalObjectStore(Path(url, directory))
    if scheme == "file":
        host, slash, path = rest.partition("/")
        if not slash or host.lower() not in ("", "localhost"):
            raise InvalidInput(f"{url_label}: a file URL must name a local directory, as in file:///PATH")
        return LocalObjectStore(Path("/", unquote(path), directory))
    if scheme == "s3":
        return S3ObjectStore(url, directory, url_label)
    # Do not quote a malformed URL: any part of it may be a password.
    raise InvalidInput(f"{url_label}: expected a directory, file:///PATH or s3://BUCKET/PATH")
