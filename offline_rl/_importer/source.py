"""A table as a source of transitions.

Its rows are read into scratch space (`spool`), put in order (`ordering`), and told apart into episodes (`splitting`,
`habits`). `encoding` then settles the spaces, and `steps` gives the transitions.
"""

import re
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl._core.console import note, warn
from offline_rl._importer.encoding import Encoding
from offline_rl._importer.habits import Habits
from offline_rl._importer.mapping import map_columns
from offline_rl._importer.options import Options, flag
from offline_rl._importer.ordering import Ordering
from offline_rl._importer.readers.csv import DelimitedTable
from offline_rl._importer.readers.excel import ExcelTable
from offline_rl._importer.readers.table import Table, listed, plain_name
from offline_rl._importer.splitting import Splitter
from offline_rl._importer.spool import Spool
from offline_rl._importer.steps import Steps
from offline_rl._importer.tally import MOST_NAMED
from offline_rl._schema.codec import explained
from offline_rl._schema.manifest import Description
from offline_rl._store.source import Notes, Transitions


class TableSource:
    def __init__(
        self, table: Table, options: Options, origin: dict[str, Any], scratch: Path, earlier: Description | None = None
    ) -> None:
        self.table, self.options, self.columns = table, options, map_columns(table, options)
        self.files: Mapping[str, str] = {}
        self._found = Notes()
        shown = self.columns.lines()
        note("\n".join([f"Read as {table.format}:", *shown]))
        self.spool = Spool(table, self.columns, options, scratch / "rows")
        self.splitter = Splitter(Ordering(self.spool, options, self._found), options)
        for line in set(shown) - set(self.columns.lines()):
            if line.split()[0] in ("time", "clock") and line.split()[0] not in self.columns.roles:
                note(f"  ({line.split(maxsplit=1)[1]} does not behave like a time, and is not used as one)")
        self.habits = Habits(self.splitter, self._found)
        self.encoding = Encoding(self.splitter, self._found, earlier)
        self.expected_steps = self.spool.rows
        self._warn_of_idle_flags()

        roles = self.columns.roles
        described = self.encoding.description(
            environment=options.environment,
            reference=options.reference,
            source=origin | {"columns": roles, "choices": options.choices()} | self._time_span(),
            has_rewards="reward" in roles or "reward" in self.columns.formulas,
            has_propensities="propensity" in roles or "propensity" in self.columns.formulas,
        )
        self.description = described.model_copy(update={"notes": (*self._notes(), *self._found.lines())})
        if described.coding:
            note("\n".join(f"  {line}" for line in explained(described.coding)))

    def transitions(self, notes: Notes) -> Generator[Transitions, None, None]:
        steps = Steps(self.habits, self.encoding, notes)
        for rows in self.splitter.batches(notes):
            if found := steps.transitions(rows):
                yield found
        steps.finish()
        sentinels = (fault for name, tally in self.spool.tallies.items() for fault in tally.sentinel_faults(name))
        for fault in (*self._found.lines(faults=True), *sentinels):
            notes.add_fault(fault)

    def _time_span(self) -> dict[str, Any]:
        """The first and last date of a single series, by which an append notices an overlap."""
        clock = self.splitter.clock
        if not clock or "episode" in self.columns.roles or not (clock.kind == "date" or clock.first > 1e9):
            return {}
        return {"times": [clock.first, max(float(np.nanmax(clock.times(block))) for block in self.spool.blocks())]}

    def _notes(self) -> Iterator[str]:
        roles, options = self.columns.roles, self.options
        yield from (*options.notes, *self.table.notes)
        for tally in list(self.spool.tallies.values()):
            if not tally.rounding.offsets().any():
                yield from (f"{cell}, which is suspiciously large" for cell in tally.huge[:MOST_NAMED])
        if (
            "done" in roles
            and not roles.keys() & {"terminated", "truncated"}
            and not (options.time_limit or options.ends)
        ):
            yield (
                f"{roles['done'][0]!r} is read as a termination after its row's action; if it marks time limits, "
                "import again with --time-limit N or `--ends truncated`"
            )
        if "continues" in roles:
            yield f"a 0 in {roles['continues'][0]!r} is read as a termination, and other ends as truncations"
        if self.splitter.is_one_series and not self.splitter.cut and not self.splitter.has_next:
            yield (
                "no column marks episodes, so the rows are read as one series; --episode names such a column, and "
                "`--cut day` or `--cut N` makes episodes, so that some can be held out"
            )
        masks = [n for n in self.columns.unused if re.match(r"(mask|legal|allowed|valid_act|avail)", plain_name(n))]
        if masks and options.action_mask is None and any(field.kind != "box" for field in self.encoding.action_fields):
            yield f"{listed(masks, 4)} may mark the legal actions; if so, import again with --action-mask"

    def _warn_of_idle_flags(self) -> None:
        table, clock = getattr(self.table, "first", self.table), self.splitter.clock
        reasons = {
            "decimal": not isinstance(table, DelimitedTable) and "it is no CSV file",
            "sheet": not isinstance(table, ExcelTable) and "it is no spreadsheet",
            "image_size": not table.resized and "it has no LeRobot cameras",
            "infos": "info" not in self.columns.roles and "no column's name starts with `info`",
            "time_format": not clock and "no column is read as the time",
            "max_gap": not clock and "no column is read as the time",
            "split_at_jumps": not self.splitter.jumps and "no feature is smooth enough to show a jump",
        }
        for key, reason in reasons.items():
            if reason and getattr(self.options, key):
                warn(f"{flag(key)} has no effect, since {reason}.")
