"""The registry of subcommands."""

from importlib import import_module
from typing import Any

import click

from sidstream.errors import SidstreamError

# Command name -> the module in this package that defines it, in the order that --help shows.
_COMMAND_MODULES = {
    "demo": "demo",
    "build": "build",
    "load": "ingest",
    "send": "ingest",
    "sync": "ingest",
    "delete": "ingest",
    "run": "services",
    "compact": "services",
    "serve": "serve",
    "get": "lookup",
    "resolve": "lookup",
    "explain": "lookup",
    "translate": "lookup",
    "status": "status",
    "verify": "recovery",
    "versions": "versions",
    "promote": "versions",
    "pin": "versions",
    "unpin": "versions",
    "retire": "versions",
    "export": "export",
    "evaluate": "evaluate",
    "report": "report",
    "dead-letters": "dead_letters",
    "backup": "recovery",
    "restore": "recovery",
    "accept-loss": "recovery",
    "drop": "drop",
}


class LazyGroup(click.Group):
    """Imports a command's module on first use, and reports expected errors on one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (SidstreamError, OSError) as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMAND_MODULES:
            return None
        return getattr(import_module(f"sidstream.cli.{_COMMAND_MODULES[cmd_name]}"), cmd_name.replace("-", "_"))
