"""YAML files of settings, read with every value left as text.

PyYAML would read `3e-4` as text, `12:00:00` as 43200 and `no` as false, so the setting's own type converts instead.
"""

from pathlib import Path
from typing import Any

import yaml

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import read_text

MAX_BYTES = 2**20
MAX_DEPTH = 8
MAX_VALUES = 10_000


def normal_key(key: str) -> str:
    return key.strip().lower().replace("-", "_").replace(" ", "_")


def read_yaml(path: Path) -> dict[str, Any]:
    """The file's top-level mapping. Values are text, None, lists and mappings."""
    if not (written := read_text(path, MAX_BYTES)).strip():
        raise OfflineRLError(f"{path} is empty. Write one `key: value` a line, or leave the file out.")
    # Pasted text brings tabs and no-break spaces, which YAML does not take for spaces.
    text = written.replace("\xa0", " ").expandtabs(4).rstrip("\x1a")
    try:
        _check_depth(text, path)
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.value not in ("", [])]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Indent with spaces, not tabs" if "\n\t" in written else "Write one `key: value` a line"
        raise OfflineRLError(f"{path}{line}: {error.problem}. {fix}.") from None
    except yaml.YAMLError:
        raise OfflineRLError(f"{path} is not a text file. Save it as UTF-8, one `key: value` a line.") from None
    if not documents:
        return {}
    if len(documents) > 1:
        raise OfflineRLError(f"{path} holds {len(documents)} YAML documents. Remove the `---` lines between them.")
    if not isinstance(documents[0], yaml.MappingNode):
        raise OfflineRLError(f"{path} is not a mapping. Write one `key: value` a line, with a space after the colon.")
    return _Reader(path).value(documents[0], depth=0)


def _check_depth(text: str, path: Path) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _too_large(path)


def _too_large(path: Path) -> OfflineRLError:
    return OfflineRLError(
        f"{path} is over the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values. Check that it is the right file."
    )


class _Reader:
    """Counts values as it goes, because aliases let a small file expand without bound."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = 0

    def value(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        if depth > MAX_DEPTH or self.values > MAX_VALUES:
            raise _too_large(self.path)
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        seen = set()
        for key_node, value_node in node.value:
            key, value = str(self.value(key_node, depth + 1)), self.value(value_node, depth + 1)
            if key == "<<" and isinstance(value, dict):
                merged |= value
                continue
            if normal_key(key) in seen:
                raise OfflineRLError(
                    f"{self.path}, line {key_node.start_mark.line + 1}: {key!r} is set twice. Keep one."
                )
            seen.add(normal_key(key))
            own[key] = value
        return merged | own
