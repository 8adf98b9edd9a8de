"""The command line. Each command parses, calls one function and prints; heavy imports wait until they are needed."""

import os
import signal
import sys
from typing import Annotated

import typer

from offline_rl import __version__
from offline_rl._cli import datasets, doctor, importing, making, policies, reports, sweeps, training, tuning
from offline_rl._cli.repeats import RefusingRepeats
from offline_rl._core.console import note, warn_once_each
from offline_rl._core.errors import explained
from offline_rl._core.process import collect_garbage_less
from offline_rl._core.signals import Stopped

app = typer.Typer(
    cls=RefusingRepeats,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (datasets, importing, making, training, tuning, policies, sweeps, reports, doctor):
    app.add_typer(group.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"offline-rl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """From a dataset name to a trained policy.

    \b
    Try it with no network:
      offline-rl train iql --dataset builtin/hopper/medium-v0 --preset auto
    """


def main() -> None:
    collect_garbage_less()
    warn_once_each()
    try:
        app(prog_name="offline-rl")
    except Stopped as stopped:
        sys.exit(128 + stopped.cause)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        message = explained(error)
        if message is None or os.environ.get("OFFLINE_RL_TRACEBACK"):
            raise
        note(f"error: {message}")
        sys.exit(1)
