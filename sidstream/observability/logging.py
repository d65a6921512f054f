"""Structured logs on standard error."""

import logging
import socket
import sys
from typing import Any

import structlog

from sidstream.settings import LogSettings

log = structlog.get_logger()


def configure_logs(settings: LogSettings, index_name: str | None = None) -> None:
    """Every message carries `index_name` and the host name."""
    context = {"index": index_name, "host": socket.gethostname()}
    # Tracebacks are formatted plainly: a renderer that shows local variables would show passwords.
    renderer: Any = structlog.processors.JSONRenderer()
    if settings.format == "text":
        renderer = structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
    structlog.configure(
        processors=[
            lambda _logger, _level, event: {**event, **context},
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[settings.level.upper()]),
        logger_factory=lambda *_: structlog.PrintLogger(sys.stderr),
    )


def forward_standard_logs() -> None:
    """Send the warnings and errors of the replica and uvicorn, which use `logging`, to the structured log."""
    for logger_name in ("sidstream", "uvicorn"):
        logging.getLogger(logger_name).addHandler(_ForwardingHandler(logging.WARNING))


class _ForwardingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log.log(record.levelno, record.getMessage(), exc_info=record.exc_info)
