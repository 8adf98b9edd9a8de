import typer
from typer.core import TyperOption

from offline_rl._cli import app


def test_no_flag_of_any_command_drops_a_value(cli):
    flags = [
        (name, option)
        for name, command in typer.main.get_command(app).commands.items()
        for option in command.params
        if isinstance(option, TyperOption) and not option.multiple
    ]
    assert len(flags) > 50
    for name, option in flags:
        flag = max(option.opts, key=len)
        if not option.is_flag:
            cli(name, flag, "1", f"{flag}=2").refused(flag, "'1' and '2'")
        elif option.secondary_opts:
            cli(name, flag, option.secondary_opts[0]).refused(flag, "contradict")


def test_two_datasets_are_sent_to_mix(cli):
    cli("train", "iql", "--dataset", "a/b-v0", "--dataset", "a/c-v0").refused("a/b-v0", "a/c-v0", "offline-rl mix")


def test_repeats_that_lose_nothing_are_accepted(cli):
    once = cli("settings", "iql", "--preset", "quick", "--json").json()
    assert cli("settings", "iql", "--preset", "quick", "--preset", "quick", "--json", "--json").json() == once
