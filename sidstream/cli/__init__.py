"""The `sidstream` command. Command modules import heavy libraries lazily, so that `--help` stays fast."""

import atexit
import gc

import click

from sidstream.cli.common import config_option
from sidstream.cli.group import LazyGroup
from sidstream.cpus import limit_native_threads


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="sidstream", prog_name="sidstream")
@config_option
def cli() -> None:
    """Unique, stable, hierarchical Semantic IDs (SIDs) for a live catalog.

    Settings come from --config, overridden by SIDSTREAM_<SECTION>__<KEY> variables. Try `sidstream demo`.
    """


def main() -> None:
    limit_native_threads()
    # Imports allocate many long-lived objects. At the default threshold, GC takes a quarter of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    cli(prog_name="sidstream")
