import re
from pathlib import Path

from offline_rl._config.resolve import resolve
from offline_rl._config.settings import SETTINGS, Settings, as_text

ROOT = Path(__file__).parent.parent


def settings_tables():
    defaults, text = {name: dict(resolve(name)) for name in SETTINGS}, ""
    for title, model in {
        "Every algorithm": Settings,
        **{name.upper(): model for name, model in SETTINGS.items()},
    }.items():
        text += f"\n## {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n"
        for key, field in model.model_fields.items():
            if key != "algorithm" and (model is Settings or key not in Settings.model_fields):
                values = {name: f"`{as_text(found[key])}`" for name, found in defaults.items() if key in found}
                each = ", ".join(f"{name} {value}" for name, value in values.items())
                default = each if len(set(values.values())) > 1 else next(iter(values.values()))
                text += f"| `{key}` | {default} | {field.description} |\n"
    return text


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
