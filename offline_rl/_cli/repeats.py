"""Refusing a flag that takes one value and is given several. The parser would keep the last without a word."""

import copy
from typing import Any

from typer.core import TyperGroup, TyperOption

from offline_rl._core.errors import OfflineRLError

_MIX = "To learn from several datasets, join them with `offline-rl mix ID... --name NEW`, then pass --dataset NEW."


class RefusingRepeats(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None:
            _refuse_repeats(command, ctx, rest)
        return name, command, rest


def _refuse_repeats(command: Any, parent: Any, arguments: list[str]) -> None:
    """Parse the arguments with a copy of the command whose every flag keeps all of its values."""
    keeping = copy.copy(command)
    keeping.params = [copy.copy(parameter) for parameter in command.params]
    singles = [one for one in keeping.params if isinstance(one, TyperOption) and not (one.multiple or one.count)]
    for option in singles:
        option.multiple = True
    context = keeping.context_class(keeping, parent=parent, resilient_parsing=True, **keeping.context_settings)
    given, rest, _ = keeping.make_parser(context).parse_args(list(arguments))
    for option in singles:
        values = given.get(option.name)
        if isinstance(values, list) and len(distinct := list(dict.fromkeys(values))) > 1:
            flag = max(option.opts, key=len)
            if option.is_flag:
                raise OfflineRLError(f"{flag} and {option.secondary_opts[0]} contradict each other. Pass one of them.")
            fix = _MIX if flag == "--dataset" else "Pass it once."
            raise OfflineRLError(f"{flag} takes one value, and was given {' and '.join(map(repr, distinct))}. {fix}")
    if rest and (inner := getattr(command, "commands", {}).get(rest[0])):
        _refuse_repeats(inner, context, rest[1:])
