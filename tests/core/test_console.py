import logging
from pathlib import Path

from offline_rl._core.console import copied_to, note, warn


def test_quiet_logger_hides_notes_but_not_from_a_runs_log(capfd, caplog):
    with caplog.at_level(logging.WARNING, "offline_rl"), copied_to(Path("train.log")):
        note("100% converted")
        warn("a \x1b[31mname")

    assert capfd.readouterr().err == "warning: a \\x1b[31mname\n"
    assert Path("train.log").read_text() == "100% converted\nwarning: a \\x1b[31mname\n"
