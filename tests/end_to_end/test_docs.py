import re
import statistics
from pathlib import Path

from offline_rl._settings.registry import SETTINGS
from offline_rl._settings.resolve import resolve
from offline_rl._settings.schema import as_text

ROOT = Path(__file__).parents[2]


def settings_tables():
    """A table for each set of algorithms that share keys, the largest set first."""
    defaults, tables = {name: dict(resolve(name)) for name in SETTINGS}, {}
    owners = {}
    for name, model in SETTINGS.items():
        for key, field in list(model.model_fields.items())[1:]:
            owners.setdefault((key, field.description), []).append(name)
    for (key, meaning), names in owners.items():
        values = {name: f"`{as_text(defaults[name][key])}`" for name in names}
        usual = statistics.mode(values.values())
        others = {
            value: [name for name in names if values[name] == value] for value in values.values() if value != usual
        }
        default = "; ".join([usual, *(f"{', '.join(having)} {value}" for value, having in others.items())])
        tables.setdefault(tuple(values), []).append(f"| `{key}` | {default} | {meaning} |\n")
    return "".join(
        f"\n## {'Every algorithm' if len(names) == len(SETTINGS) else ', '.join(names)}\n\n"
        f"| Key | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"
        for names, rows in sorted(tables.items(), key=lambda table: -len(table[0]))
    )


def test_settings_page_matches_the_code():
    assert (ROOT / "docs/settings.md").read_text().endswith(settings_tables()), settings_tables()


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / (target or page.name)
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (page, anchor)
