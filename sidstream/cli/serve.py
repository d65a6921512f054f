"""`serve`."""

import signal
import time
from pathlib import Path

import click

from sidstream.cli.common import config_option, existing_path, exit_on_signal, load_command_settings, override_settings
from sidstream.cli.file_options import interactions_options
from sidstream.extras import require_extra
lazy from sidstream.observability.health import serve_metrics
lazy from sidstream.observability.logging import configure_logs, forward_standard_logs, log
lazy from sidstream.runtime.process import collect_garbage, configure_process
lazy from sidstream.server.metrics import ServerMetrics
lazy from sidstream.server.service import start_server

_METRICS_PORT = 9466


@click.command()
@click.option(
    "--version",
    "version_ids",
    type=click.IntRange(min=1),
    multiple=True,
    required=True,
    metavar="N",
    help="The version that your model was trained on. Repeat it to serve several.",
)
@click.option(
    "--trained-on",
    "export_paths",
    type=existing_path,
    multiple=True,
    metavar="EXPORT",
    help="The export that the model was trained on, which `rank` needs. One for all versions, or one for each.",
)
@interactions_options("`rank` expands a prefix to its most popular items first.")
@click.option("--host", help="Any address but loopback needs SIDSTREAM_SERVER__TOKEN.  [default: 127.0.0.1]")
@click.option("--port", type=int, help="[default: 8470]")
@config_option
def serve(
    version_ids: tuple[int, ...],
    export_paths: tuple[Path, ...],
    interactions: Path | None,
    host: str | None,
    port: int | None,
) -> None:
    """Serve lookups, constrained decoding and ranking over HTTP."""
    if len(set(version_ids)) < len(version_ids):
        raise click.UsageError("each --version must be distinct")
    if len(export_paths) not in (0, 1, len(version_ids)):
        raise click.UsageError(f"give --trained-on once, or once for each of the {len(version_ids)} versions")
    if interactions and not export_paths:
        raise click.UsageError("--interactions needs --trained-on")
    trained_on: dict[int, Path | None] = dict.fromkeys(version_ids, export_paths[0] if export_paths else None)
    trained_on.update(zip(version_ids, export_paths, strict=False))
    settings = override_settings(load_command_settings(), "server", host=host, port=port)
    metrics = ServerMetrics(settings.index.name, settings.server.max_staleness_seconds)
    with require_extra("serve"):
        server_context = start_server(settings, trained_on, metrics, interactions)
    configure_logs(settings.log, settings.index.name)
    forward_standard_logs()
    configure_process()
    metrics_port = _METRICS_PORT if settings.metrics.port is None else settings.metrics.port
    with (
        exit_on_signal((signal.SIGTERM, signal.SIGINT), lambda _: 0),
        serve_metrics(settings.metrics.host, metrics_port, metrics.health, metrics.create_registry()) as metrics_url,
        server_context as server,
    ):
        collect_garbage()
        log.info("server started", url=server.url, versions=list(version_ids), metrics=metrics_url)
        while True:
            server.raise_if_failed()
            time.sleep(0.5)
