"""YAML files of settings, read with every value left as text.

PyYAML would read `3e-4` as text, `12:00:00` as 43200 and `no` as false, so the setting's own type converts instead.
"""

import re
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import ConstructorError

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import read_text

MAX_BYTES = 2**20
MAX_DEPTH = 8
MAX_VALUES = 10_000


def normal_key(key: str) -> str:
    return key.strip().lower().replace("-", "_").replace(" ", "_")


class _Loader(yaml.BaseLoader):
    """PyYAML's text-only loader, with null and `<<`. It refuses a repeated key, of which PyYAML keeps the last."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        inherited: dict[str, Any] = {}
        mapping = {}
        seen = set()
        for key_node, value_node in node.value:
            key = str(self.construct_scalar(key_node))
            value = self.construct_object(value_node, deep=True)
            if key == "<<" and isinstance(value, dict):
                inherited |= value
            elif normal_key(key) in seen:
                raise ConstructorError(None, None, f"{key!r} is set twice", key_node.start_mark, "Keep one")
            else:
                seen.add(normal_key(key))
                mapping[key] = value
        return inherited | mapping


_Loader.add_implicit_resolver("null", re.compile(r"(~|null|Null|NULL|)$"), None)
_Loader.add_constructor("null", lambda _loader, _node: None)


def read_yaml(path: Path) -> dict[str, Any]:
    """The file's top-level mapping. Values are text, None, lists and mappings."""
    written = read_text(path, MAX_BYTES)
    if not written.strip():
        raise OfflineRLError(f"{path} is empty. Write one `key: value` a line, or leave the file out.")
    # Pasted text brings tabs and no-break spaces, which YAML does not take for spaces.
    text = written.replace("\xa0", " ").expandtabs(4).rstrip("\x1a")
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document]
        _check_size(documents)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Indent with spaces, not tabs" if "\n\t" in written else "Write one `key: value` a line"
        raise OfflineRLError(f"{path}{line}: {error.problem}. {error.note or fix}.") from None
    except yaml.YAMLError:
        raise OfflineRLError(f"{path} is not a text file. Save it as UTF-8, one `key: value` a line.") from None
    except RecursionError:
        limit = f"{MAX_DEPTH} levels or {MAX_VALUES:,} values"
        raise OfflineRLError(f"{path} is over the limit of {limit}. Check that it is the right file.") from None
    if len(documents) > 1:
        raise OfflineRLError(f"{path} holds {len(documents)} YAML documents. Remove the `---` lines between them.")
    if documents and not isinstance(documents[0], dict):
        raise OfflineRLError(f"{path} is not a mapping. Write one `key: value` a line, with a space after the colon.")
    return documents[0] if documents else {}


def _check_size(documents: list[Any]) -> None:
    """Count the values as their readers will meet them, because aliases let a small file expand without bound."""
    pending = [(document, 0) for document in documents]
    for value, depth in pending:
        if isinstance(value, dict | list):
            children = value.values() if isinstance(value, dict) else value
            pending += [(child, depth + 1) for child in children]
        if depth > MAX_DEPTH or len(pending) > MAX_VALUES:
            raise RecursionError
