"""CSV as people save it, and text in other encodings."""

import bz2
import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest

from offline_rl import OfflineRLError, import_log
from offline_rl._importer.readers import csv
from tests.support.datasets import stores
from tests.support.logs import (
    LOG,
    NAME,
    column,
    fingerprint,
    imported,
    moves,
    plant,
    stored,
)

HEADER, *ROWS = LOG.splitlines()


def test_csv_rows_become_the_right_transitions(cli):
    result = imported(cli, LOG)

    facts = result.json()
    assert [facts[key] for key in ("episodes", "steps", "transitions", "reward_sum")] == [2, 5, 4, 15]
    assert "observation      obs_0, obs_1" in result.err
    assert column("observation") == [[0.5, 1000.25], [1.5, -2.5], [2.5, -3.5], [3.5, -4.5]]
    assert column("next/observation") == [[1.5, -2.5], [2.5, -3.5], [2.5, -3.5], [4.5, -5.5]]
    assert column("next/terminated") == [0, 0, 1, 0]
    assert column("next/truncated") == [0, 0, 0, 1]


AS_SAVED = {
    "semicolons and decimal commas": LOG.replace(",", ";")
    .replace("1000.25", "1_000.25")
    .replace(".", ",")
    .replace("_000", ".000"),
    "tabs": LOG.replace(",", "\t"),
    "mark and CRLF": LOG.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac lines": LOG.replace("\n", "\r"),
    "title and blank rows": f"Robot log, caf\xe9, 2024\n\n{HEADER}\n,,,,,,\n{LOG.partition(chr(10))[2]}\n\n",
    "spaces": LOG.replace(",", "   "),
    "padding and case": LOG.replace(",", " , ").upper(),
    "quotes and thousands": "\n".join(",".join(f'"{c}"' for c in line.split(",")) for line in LOG.split()).replace(
        "1000.", "1,000."
    ),
    "units and an index": "\n".join(
        [",Episode ID,Step,Obs[0] (m),Obs[1] (m),Action,Reward [$],Terminal", *(f"{n},{r}" for n, r in enumerate(ROWS))]
    ),
    "trailing separators": LOG.replace("\n", ",\n"),
    "typographic minus": LOG.replace("-", "\u2212"),
    "joined files": "\n".join([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]),
    "interleaved and shuffled": "\n".join([HEADER, *(ROWS[n] for n in (2, 4, 0, 3, 1))]),
    "columns reversed": "\n".join(",".join(line.split(",")[::-1]) for line in LOG.split()),
    "numpy header": f"# {LOG}",
    "a space before each quote": LOG.replace(",false", ', "false"'),
    "a blank line after each": LOG.replace("\n", "\r\r\n"),
    "R's row numbers": "\n".join([HEADER, *(f"{n},{row}" for n, row in enumerate(ROWS, 1))]),
    "gzip": gzip.compress(LOG.encode()),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_csv_as_people_save_it_reads_like_a_clean_one(cli, form):
    assert imported(cli, AS_SAVED[form]).json()["fingerprint"] == imported(cli, LOG).json()["fingerprint"]


UNCLEAR = {
    "is empty": "",
    "no line of column names": "\n".join(ROWS),
    "line 6 has 4 values for 7 columns": LOG[:-13],
    "line 3, column 'reward' holds 'two'": LOG.replace(",2,false", ",two,false"),
    "a flag is 0, 1": LOG.replace("true", "2"),
    "line 3, column 'episode' names no episode": LOG.replace("a,1", ",1"),
    "does not rise from line 3 to 7": LOG + ROWS[1].replace("1.5", "1.75"),
    "could be [obs_0] or [state_1]": LOG.replace("obs_1", "state_1"),
    "could be [action_mean] or [action]": LOG.replace("step", "action_mean"),
    "is clearly the reward": LOG.replace("reward", "cost"),
    "two columns named": LOG.replace("obs_1", "obs_0"),
    "says where episodes end": "obs,action,reward\n1,0.5,1\n2,0.5,1",
    "decimals or thousands": "obs;action;reward;done\n1,234;0;1;0\n2;1;1;1",
    "mixes decimal marks": "obs;action;reward;done\n1,5;0.5;1;1",
    "classes or amounts": "obs,action,reward,done\n1,0,1,0\n2,1,1,0\n3,2,1,1",
    "over the limit": "x" * 2**22,
    "a quote opens on line 2": f'{HEADER},remark\n{ROWS[0]},"5 inch\n{ROWS[1]},\n{ROWS[2]},\n',
    "pickle": pickle.dumps({}),
}


@pytest.mark.parametrize("words", UNCLEAR)
def test_unclear_file_is_refused_with_its_cause(cli, words):
    imported(cli, UNCLEAR[words]).refused("log.csv", words)
    assert stores() == []


def test_line_of_units_is_skipped_with_a_note(cli):
    log = "Boiler 3, north wing, March\nroom,power,terminated\ndegC,kW,\n20,1.5,0\n21,2.5,1\n"
    said = imported(cli, log, "--observation", "room", "--action", "power", "--reward=-power").ok().err
    assert "line 3 holds units" in said
    assert moves() == [(20, 21), (21, 21)]


def test_irregular_blocks_keep_their_line_numbers(cli, monkeypatch):
    header = "ep,obs,action,reward,remark"
    rows = [f"0,{n},.5,1,fine" for n in range(60)]
    rows[20] = '0,20,.5,1,"two\nlines"'
    rows[30] = f"\n{header}\n{rows[30]}"
    rows[40] = '0,40,.5,1,a 5" pipe'
    for size in (25, 60, 500):
        monkeypatch.setattr(csv, "BLOCK_CHARACTERS", size)
        imported(cli, "\n".join([header, *rows])).ok()
        assert column("observation") == list(range(59))
        imported(cli, "\n".join([header, *rows, "0,,.5,1,"])).refused("line 65, column 'obs' is empty")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_text_in_another_encoding_needs_the_flag(cli, encoding, form):
    log = plant([10] * 502).assign(obs_region=["Nord"] * 5000 + ["Süd", "Sød"] * 10)
    text = log.to_csv(index=False) if form == "csv" else log.to_json(orient="records", lines=True, force_ascii=False)
    imported(cli, text.encode(encoding)).refused("--encoding")
    imported(cli, text.encode(encoding), "--encoding", encoding).ok()
    assert stored().manifest.coding.observations[0].codes == (("Nord", "Sød", "Süd"),)


def test_bytes_in_an_array_are_decoded_strictly():
    log = dict(plant([4])) | {"obs_region": np.array(["Süd".encode("cp1252"), "Sød".encode("cp1252")] * 2)}
    with pytest.raises(OfflineRLError, match="--encoding"):
        import_log(NAME, log)
    import_log(NAME, log, encoding="cp1252")
    assert stored().manifest.coding.observations[0].codes == (("Sød", "Süd"),)


def test_thousands_separators_are_read_on_the_users_word(cli):
    log = "ep;obs;action;reward\n0;1.131;50;1\n0;2.000;90;1"
    imported(cli, log, "--decimal", ",").ok()
    assert moves() == [(1131, 2000)]


def test_one_files_decimal_comma_does_not_turn_anothers_points_into_thousands(cli):
    Path("points.csv").write_text("ep;obs;action;reward\n1;1.131;50;1\n1;2.000;90;1")
    commas = "ep;obs;action;reward\n0;1,5;50;1\n0;2,5;90;1"
    imported(cli, commas, "points.csv", "--decimal", ",").refused("in points.csv", "'1.131' on line 2")


@pytest.mark.parametrize("form", ["tabs", "semicolons and decimal commas", "mark and CRLF", "spaces"])
def test_columns_may_be_named_by_position(cli, form):
    text = AS_SAVED[form].decode("utf-8-sig") if isinstance(AS_SAVED[form], bytes) else AS_SAVED[form]
    rows = text.partition("\n")[2]
    assert fingerprint(imported(cli, rows, "--columns", HEADER)) == fingerprint(imported(cli, LOG))


def test_too_few_names_by_position_are_refused(cli):
    imported(cli, "\n".join(ROWS), "--columns", "obs,action").refused("2 names", "7 values")


def test_first_comma_far_down_is_not_taken_for_thousands(cli):
    rows = "".join(f"0;{n};{n % 50};1\n" for n in range(2100))
    imported(cli, f"ep;obs;action;reward\n{rows}0;1,250;3;1").refused("'1,250' on line 2102", "--decimal")


OTHER_FORMATS = {
    "TFRecord": b"\x07\x01\0\0\0\0\0\0\x9c\x13\xaa\x01\n\x84\x02",
    "MCAP": b"\x89MCAP0\r\n\x01",
    "ROS bag": b"#ROSBAG V2.0\nE\0\0\0",
    "pickle": gzip.compress(pickle.dumps({})),
    "gzipped NumPy": gzip.compress(b"\x93NUMPY\x01\0"),
    "HTML": b"<table>\n<tr><td>1</td></tr>\n</table>",
    "archive": bz2.compress(LOG.encode()),
    "binary data": bytes(np.random.default_rng(0).integers(1, 128, 2000, np.uint8)),
}


@pytest.mark.parametrize("words", OTHER_FORMATS)
def test_other_format_is_refused_by_name_in_any_encoding(cli, words):
    imported(cli, OTHER_FORMATS[words], "--encoding", "latin-1").refused(words)


def test_pandas_numbers_for_unnamed_columns_are_no_step(cli):
    text = "\n".join(["0,1,2,3,4,5,6", *ROWS])
    assert fingerprint(imported(cli, text, "--columns", HEADER)) == fingerprint(imported(cli, LOG))
