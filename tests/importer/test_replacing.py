"""Nothing replaces data that its sources no longer hold, unless the user says --yes."""

import shlex
from pathlib import Path

import pandas as pd
import pytest

import offline_rl
from tests.support.logs import NAME, appended, counts, fingerprint, imported, plant, stored

WEEK_1 = plant([5] * 6, seed=1)
WEEK_2 = plant([5] * 6, seed=2, first_label=6)


def forced(cli, *arguments):
    return cli("import", *arguments, "--name", NAME, "--force", "--json")


def repeat_command(result):
    return shlex.split(result.ok().err.partition("To repeat this import: offline-rl ")[2])


def test_repeat_command_does_not_delete_a_week_whose_file_was_overwritten(cli):
    command = repeat_command(imported(cli, WEEK_1))
    WEEK_2.to_csv("log.csv", index=False)
    assert not repeat_command(appended(cli, Path("log.csv")))

    cli(*command).refused("only copy", "--yes")

    assert stored().manifest.episodes == 12
    assert counts(cli(*command, "--yes", "--json")) == (6, 24)


def test_repeat_command_does_not_delete_an_appended_frame(cli):
    command = repeat_command(imported(cli, WEEK_1))
    offline_rl.import_log(NAME, WEEK_2, append=True)
    cli(*command).refused("only copy")


def test_repeat_command_does_not_delete_an_appended_sheet(cli):
    with pd.ExcelWriter("book.xlsx") as book:
        WEEK_1.to_excel(book, sheet_name="first", index=False)
        WEEK_2.to_excel(book, sheet_name="second", index=False)
    command = repeat_command(imported(cli, Path("book.xlsx"), "--sheet", "first"))
    assert counts(appended(cli, Path("book.xlsx"), "--sheet", "second")) == (12, 48)
    cli(*command).refused("only copy")


def test_repeat_command_gives_the_appended_store_again(cli):
    imported(cli, WEEK_1).ok()
    result = appended(cli, WEEK_2)
    assert fingerprint(cli(*repeat_command(result), "--json")) == fingerprint(result)


def test_force_needs_consent_if_the_source_has_gone(cli):
    imported(cli, WEEK_1).ok()
    Path("log.csv").unlink()
    WEEK_2.to_csv("other.csv", index=False)
    forced(cli, "other.csv").refused("only copy", "--yes", "--append")


def test_force_is_enough_while_the_source_is_there(cli):
    imported(cli, WEEK_1).ok()
    WEEK_2[:10].to_csv("other.csv", index=False)
    assert counts(forced(cli, "other.csv")) == (2, 8)


def test_force_is_enough_for_a_source_that_was_moved(cli):
    imported(cli, WEEK_1).ok()
    assert counts(forced(cli, Path("log.csv").rename("moved.csv"), "--ends", "terminal")) == (6, 30)


def test_force_is_enough_for_a_source_that_has_grown(cli):
    imported(cli, WEEK_1[:12]).ok()
    WEEK_1.to_csv("log.csv", index=False)
    assert counts(forced(cli, "log.csv")) == (6, 24)


def test_program_may_replace_the_one_table_that_it_passed():
    offline_rl.import_log(NAME, WEEK_1)
    assert offline_rl.import_log(NAME, WEEK_2[:10], force=True).episodes == 2


def test_program_needs_consent_to_replace_several_tables():
    offline_rl.import_log(NAME, WEEK_1)
    offline_rl.import_log(NAME, WEEK_2, append=True)
    with pytest.raises(offline_rl.OfflineRLError, match="only copy"):
        offline_rl.import_log(NAME, WEEK_2, force=True)
    assert offline_rl.import_log(NAME, WEEK_2, force=True, yes=True).episodes == 6


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (("import", "log.csv", "--name", NAME), "already a store"),
        (("import", "log.csv", "--name", "mujoco/hopper/expert-v0"), "kept for published"),
        (("import", "log.csv", "--name", NAME, "--force", "--reward", "gain"), "no column 'gain'"),
        (("fetch", NAME, "--force"), "your own data"),
        (("remove", NAME), "only copy"),
    ],
)
def test_refused_command_leaves_the_store_as_it_was(cli, command, words):
    before = fingerprint(imported(cli, WEEK_1))
    cli(*command).refused(words)
    assert stored().manifest.fingerprint == before


def test_force_is_enough_for_a_source_whose_last_row_was_filled_in(cli):
    imported(cli, WEEK_1[:12].assign(action=WEEK_1["action"][:11]), "--drop-invalid").ok()
    WEEK_1.to_csv("log.csv", index=False)
    assert counts(forced(cli, "log.csv")) == (6, 24)
