import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


@pytest.mark.slow
def test_tutorial_improves_on_the_log_when_run_as_written():
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        program = ["bash", "-e"] if language == "sh" else [sys.executable]
        result = subprocess.run([*program, "-c", code], env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    card = json.loads(Path("deployed.json").read_text())
    assert [port["columns"] for port in card["inputs"]] == [["Window"], ["Room", "Outside"]]
    assert [port["columns"] for port in card["outputs"]] == [["Power"], None]
    assert (card["verdict"]["verdict"], card["verdict"]["warnings"]) == ("better", [])
    assert "Outside is below its range" in Path("shadow.html").read_text()
    retrained = json.loads(Path("heater.json").read_text())["verdict"]
    # It leaves the log in about as many steps as a verdict allows, so a processor's rounding decides between the two.
    assert retrained["verdict"] == "better" or "where the log cannot say" in retrained["reason"]
    assert retrained["gain"]["value"] > 50
    first, cold, _, _, hot, dead, absurd = json.loads(result.stdout.splitlines()[-1])
    assert 40 < first <= 80
    assert 50 < cold <= 100
    assert 0 <= hot < 30
    assert dead == absurd == 40
