"""Options, connections, signal handling and output formatting shared by the commands."""

import json
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import click
lazy from pydantic import ValidationError
lazy from rich.console import Console
lazy from rich.progress import Progress

from sidstream.errors import InvalidInput
lazy from sidstream.observability.logging import configure_logs
lazy from sidstream.runtime.backends import Backends, open_backends
lazy from sidstream.settings import Settings, load_settings
lazy from sidstream.storage.connection import RedisConnection
lazy from sidstream.storage.redis_store import RedisStore


def _store_config_path(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is not None:
        context.meta["config"] = path


existing_path = click.Path(exists=True, path_type=Path)
# On the group and on each command, so that it works before or after the command's name.
config_option = click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    expose_value=False,
    callback=_store_config_path,
    help="TOML settings file.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
version_option = click.option(
    "--version",
    "version_id",
    type=click.IntRange(min=1),
    metavar="N",
    help="A live version.  [default: the active one]",
)


def override_settings(settings: Settings, section: str, **flags: Any) -> Settings:
    """Return `settings` with the `flags` that are not None, validated as keys of `section`."""
    section_settings = getattr(settings, section)
    explicit = {name: getattr(section_settings, name) for name in section_settings.model_fields_set}
    provided = {name: value for name, value in flags.items() if value is not None}
    try:
        return settings.model_copy(update={section: section_settings.model_validate(explicit | provided)})
    except ValidationError as error:
        first_error = error.errors()[0]
        name = str(first_error["loc"][0]) if first_error["loc"] else next(iter(provided))
        raise InvalidInput(f"--{name.replace('_', '-')} {provided.get(name)!r}: {first_error['msg']}") from None


def load_command_settings() -> Settings:
    """Return the settings from --config and the environment, overridden by the interactions options."""
    context = click.get_current_context()
    settings = load_settings(context.meta.get("config"))
    flags = context.meta.get("interactions", {})
    if flags and not (context.params.get("interactions") or settings.build.interactions):
        raise click.UsageError(f"--{next(iter(flags)).replace('_', '-')} needs --interactions")
    return override_settings(settings, "build", **flags) if flags else settings


@contextmanager
def open_command_store() -> Iterator[RedisStore]:
    """Connect to Redis only, for read-only commands."""
    settings = load_command_settings()
    with closing(RedisConnection.from_settings(settings.redis)) as connection:
        yield RedisStore(connection, settings.index.name)


@contextmanager
def open_command_backends(is_service: bool = False, interactions: Path | None = None) -> Iterator[Backends]:
    """Configure logging, and connect to Kafka, Redis and storage.

    Args:
        is_service: If false, the log level defaults to `error`.
        interactions: Overrides `build.interactions`.
    """
    settings = load_command_settings()
    if interactions is not None:
        build = settings.build.model_copy(update={"interactions": interactions})
        settings = settings.model_copy(update={"build": build})
    is_quiet = not is_service and "level" not in settings.log.model_fields_set
    configure_logs(
        settings.log.model_copy(update={"level": "error"}) if is_quiet else settings.log, settings.index.name
    )
    with open_backends(settings) as backends:
        yield backends


def create_shutdown_event() -> threading.Event:
    """Return an event that SIGTERM or SIGINT sets."""
    shutdown_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        # Set from another thread: the handler interrupts the main thread, which may hold the event's lock.
        signal.signal(signal_number, lambda *_: threading.Thread(target=shutdown_event.set).start())
    return shutdown_event


@contextmanager
def exit_on_signal(signal_numbers: Sequence[int], get_exit_code: Callable[[int], int]) -> Iterator[None]:
    """Raise `SystemExit(get_exit_code(signal_number))` in the block on any of `signal_numbers`.

    The signal is resent every 0.5 s until the block exits, since Numba and kafka-python may swallow the exception.
    """
    received: list[int] = []
    block_exited = threading.Event()
    main_thread_id = threading.get_ident()

    def handle_signal(signal_number: int, _: object) -> None:
        received.append(signal_number)
        if not isinstance(sys.exception(), SystemExit):
            sys.exit(get_exit_code(received[0]))

    def resend_signal() -> None:
        while not block_exited.wait(0.5):
            if received:
                signal.pthread_kill(main_thread_id, received[0])

    threading.Thread(target=resend_signal, daemon=True).start()
    for signal_number in signal_numbers:
        signal.signal(signal_number, handle_signal)
    try:
        yield
    finally:
        for signal_number in signal_numbers:
            signal.signal(signal_number, signal.SIG_IGN)
        block_exited.set()
        if received:
            sys.exit(get_exit_code(received[0]))


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, ensure_ascii=False))


def escape_unprintable(text: object) -> str:
    """Escape control characters, to prevent terminal escape injection by user-supplied text."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(text))


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [list(header), *([escape_unprintable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in lines)


@contextmanager
def show_progress() -> Iterator[Callable[[str, float], None]]:
    """Yield a callback `(stage, fraction)` that updates a progress bar on stderr, if stderr is a TTY."""
    if not sys.stderr.isatty():
        yield lambda stage, fraction: None
        return

    with Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task("starting", total=1.0)
        yield lambda stage, fraction: bar.update(task, description=stage, completed=fraction)
