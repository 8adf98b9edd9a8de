"""The parts of the manual that are generated from the code. `python -m tests.support.pages` rewrites them."""

import ast
import dataclasses
import importlib
import inspect
import re
import statistics
import textwrap
from pathlib import Path

from torch import nn

from offline_rl._settings.registry import SETTINGS
from offline_rl._settings.resolve import resolve
from offline_rl._settings.schema import Settings, as_text

DOCS = Path(__file__).parents[2] / "docs"
PUBLIC_MODULES = ["offline_rl", "offline_rl.algorithms", "offline_rl.nets", "offline_rl.samplers"]
REFERENCE_INTRODUCTION = """# Reference

Every public name, with its signature. [From Python](python.md) shows them at work, and [Settings](settings.md) lists
the keywords that `**settings` takes. A problem that you can fix raises `offline_rl.OfflineRLError`.
"""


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


def settings_page():
    introduction, _, _ = (DOCS / "settings.md").read_text().partition("\n## Every algorithm\n")
    return introduction + settings_tables()


def source_signature(function):
    """The signature as it is written, which reads the same on every version of Python."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    returned = f" -> {ast.unparse(definition.returns)}" if definition.returns else ""
    arguments = re.sub(r"^self(, )?", "", ast.unparse(definition.args))
    return f"({arguments}){returned}"


def class_lines(name, kind):
    if issubclass(kind, Settings):
        return [f"class {name}({', '.join(base.__name__ for base in kind.__bases__)})"]
    is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "model_fields") or hasattr(kind, "_fields")
    bases = [base.__name__ for base in kind.__bases__ if issubclass(base, nn.Module)]
    lines = [f"class {name}({', '.join(bases)})" if bases else f"class {name}"]
    for member in ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0].body:
        if isinstance(member, ast.AnnAssign) and is_record and not member.target.id.startswith("_"):
            lines.append(f"    {member.target.id}: {ast.unparse(member.annotation)}")
        elif isinstance(member, ast.FunctionDef):
            lines += member_lines(member.name, vars(kind)[member.name], lists_methods=not issubclass(kind, nn.Module))
    return lines


def member_lines(name, member, lists_methods):
    """The members of algorithms and networks are described in extending.md."""
    is_listed = name == "__init__" or (lists_methods and (name == "__call__" or not name.startswith("_")))
    if is_listed and isinstance(member, property):
        return [f"    {name}: {source_signature(member.fget).removeprefix('() -> ')}"]
    if is_listed and inspect.isfunction(member):
        return [f"    {name}{source_signature(member)}"]
    return []


def reference_entry(name, value):
    lines = class_lines(name, value) if isinstance(value, type) else [name + source_signature(value)]
    wrapped = [textwrap.fill(line, 116, subsequent_indent=" " * 8) for line in lines]
    description = (
        inspect.cleandoc(vars(value).get("__doc__") or "") if isinstance(value, type) else inspect.getdoc(value)
    )
    if not description or description.startswith(f"{name}("):
        description = ""
    return f"\n### {name}\n\n```text\n" + "\n".join(wrapped) + f"\n```\n\n{description}".rstrip() + "\n"


def reference_page():
    parts = [REFERENCE_INTRODUCTION]
    for module in map(importlib.import_module, PUBLIC_MODULES):
        parts.append(f"\n## {module.__name__}\n")
        functions_first = sorted(module.__all__, key=lambda name: (name[0].isupper(), name))
        parts += [reference_entry(name, getattr(module, name)) for name in functions_first]
    return "".join(parts)


PAGES = {"settings.md": settings_page, "reference.md": reference_page}

if __name__ == "__main__":
    for page, generate in PAGES.items():
        (DOCS / page).write_text(generate())
