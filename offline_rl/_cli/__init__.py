"""The command line. Each command parses, calls one function and prints; heavy imports wait until they are needed."""

import copy
import dataclasses
import logging
import os
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup, TyperOption

import offline_rl
from offline_rl._cli import datasets, importing, policies, reports, sweeps, training, tuning
from offline_rl._cli.shared import Json, aligned, show
from offline_rl._core.console import note, warn_once_each
from offline_rl._core.errors import OfflineRLError, explained
from offline_rl._core.process import collect_garbage_less
from offline_rl._core.signals import Stopped

_MIX = "To learn from several datasets, join them with `offline-rl mix ID... --name NEW`, then pass --dataset NEW."


class _RefusingRepeats(TyperGroup):
    """Refuses a flag that takes one value and is given several. The parser would keep the last without a word."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, arguments = super().resolve_command(ctx, args)
        if command is not None:
            _refuse_repeats(command, ctx, arguments)
        return name, command, arguments


def _refuse_repeats(command: Any, parent: Any, arguments: list[str]) -> None:
    """Parse the arguments with a copy of the command whose every flag keeps all of its values."""
    command = copy.copy(command)
    command.params = [copy.copy(parameter) for parameter in command.params]
    singles = [option for option in command.params if isinstance(option, TyperOption) and not option.multiple]
    for option in singles:
        option.multiple = True
    context = command.context_class(command, parent=parent, resilient_parsing=True, **command.context_settings)
    given, _, _ = command.make_parser(context).parse_args(list(arguments))
    for option in singles:
        values = given.get(option.name)
        distinct = list(dict.fromkeys(values)) if isinstance(values, list) else []
        flag = max(option.opts, key=len)
        if len(distinct) > 1 and option.is_flag:
            raise OfflineRLError(f"{flag} and {option.secondary_opts[0]} contradict each other. Pass one of them.")
        if len(distinct) > 1:
            fix = _MIX if flag == "--dataset" else "Pass it once."
            raise OfflineRLError(f"{flag} takes one value, and was given {' and '.join(map(repr, distinct))}. {fix}")


app = typer.Typer(
    cls=_RefusingRepeats,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (datasets, importing, training, tuning, policies, sweeps, reports):
    app.add_typer(group.app)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Check this machine, and say how to mend each finding. Exits with 1 if there is a problem."""
    findings = offline_rl.doctor()
    rows = [[finding.status, finding.check, finding.message] for finding in findings]
    show([dataclasses.asdict(finding) for finding in findings], aligned(rows), as_json)
    if any(finding.status == "problem" for finding in findings):
        raise typer.Exit(1)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"offline-rl {offline_rl.__version__}")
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
      offline-rl train iql --dataset builtin/hopper/medium-v0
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
        note(f"error: {message}", logging.ERROR)
        sys.exit(1)
