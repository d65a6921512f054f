"""`run` and `compact`."""

import signal
import time
from contextlib import nullcontext
from pathlib import Path

import click
lazy import msgspec

from sidstream.cli.common import (
    config_option,
    create_shutdown_event,
    exit_on_signal,
    json_option,
    open_command_backends,
    print_json,
)
from sidstream.cli.file_options import build_interactions_options, print_stderr
from sidstream.quality.formatting import format_percent
lazy from sidstream.compactor.rebuild import CompactionResult
lazy from sidstream.compactor.worker import Compactor
lazy from sidstream.observability.health import serve_metrics
lazy from sidstream.observability.logging import log
lazy from sidstream.observability.metrics import CompactorMetrics
lazy from sidstream.writer.daemon import Daemon

_COMPACTOR_PORT = 9465


@click.command()
@config_option
def run() -> None:
    """Assign SIDs to the items on the input topic. Extra instances run as standbys."""
    shutdown_event = create_shutdown_event()
    with open_command_backends(is_service=True) as backends:
        Daemon(backends, shutdown_event).run()


@click.command()
@click.option("--once", is_flag=True, help="Rebuild now, and exit when the result is published.")
@click.option("--fresh", is_flag=True, help="Rebuild without a warm start. Most SIDs will change.")
@click.option("--force", is_flag=True, help="With --once: publish the rebuild, bypassing the quality gate.")
@build_interactions_options
@json_option
@config_option
def compact(once: bool, fresh: bool, force: bool, interactions: Path | None, as_json: bool) -> None:
    """Rebuild the hierarchy when it is due, and publish it as a new version with a remap."""
    if (force or as_json) and not once:
        raise click.UsageError("--force and --json need --once")
    # A rebuild can be aborted at any point: the next compactor finishes or repeats it.
    signal_context = nullcontext() if once else exit_on_signal((signal.SIGTERM, signal.SIGINT), lambda _: 0)
    with signal_context, open_command_backends(is_service=not once, interactions=interactions) as backends:
        settings = backends.settings
        metrics = CompactorMetrics(settings.index.name)
        compactor = Compactor(backends, metrics)
        if once:
            result = compactor.compact(fresh, force)
            lifecycle = backends.store.get_header().lifecycle
            remap = result.version and lifecycle.versions[result.version].remap
            remap_url = f"{backends.storage.location}/{remap.file.name}" if remap else None
            _print_compaction_result(result, lifecycle.active, remap_url, as_json)
            build = result.build
            if build and build.interactions:
                print_stderr(
                    "Matched {matched:,} interactions; left out {unknown:,} with unknown items.".format(
                        **build.interactions
                    )
                )
                if not (fresh or lifecycle.get_version(build.base or 0).build.behavioural):
                    print_stderr("The old version had no interactions, so most of their gain needs --fresh.")
            return
        backends.check_reachable()
        port = _COMPACTOR_PORT if settings.metrics.port is None else settings.metrics.port
        with serve_metrics(settings.metrics.host, port, metrics.health, metrics.create_registry()) as url:
            metrics.health.role = "compactor"
            log.info("compactor started", metrics=url)
            while True:
                metrics.health.try_step("compaction", lambda: compactor.run_due_tasks(fresh))
                time.sleep(min(settings.compaction.check_seconds, settings.compaction.interval_seconds))


def _print_compaction_result(
    result: CompactionResult, active_version_id: int | None, remap_url: str | None, as_json: bool
) -> None:
    build = result.build
    if as_json:
        summary = {"outcome": result.kind, "detail": result.detail, "version": result.version}
        print_json(
            summary | {"active_version": active_version_id, "remap": remap_url, "build": msgspec.to_builtins(build)}
        )
    elif result.kind != "published" or build is None:
        click.echo(f"Nothing published ({result.kind}): {result.detail}.")
    else:
        click.echo(f"Published {result.detail}: {build.items:,} items in {build.seconds:.1f} s.")
        click.echo(f"Changed, by level: {', '.join(map(format_percent, build.churn or ()))}")
        if build.traffic_churn:
            click.echo(f"Weighed by traffic: {', '.join(map(format_percent, build.traffic_churn))}")
        click.echo(f"Silhouette: {build.silhouette_before:.4f} before, {build.silhouette_after:.4f} after")
        click.echo(f"Remap: {remap_url}")
        click.echo(f"Version {active_version_id} is active.")
