"""Sorting runs into methods, and labelling those.

A method is an algorithm with its settings. One that a study names may have other values on each dataset, but only for
the settings that the study tuned there.
"""

import collections
import dataclasses
import json
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from offline_rl._report.result import Result
from offline_rl._settings.schema import as_text

MOST_LABEL_KEYS = 3


@dataclasses.dataclass(eq=False)
class Method:
    name: str | None
    values: dict[str, Any]
    """Those that all its runs share."""
    tuned: list[str]
    """The settings whose values belong to single datasets."""
    results: list[Result]
    label: str = ""


def methods_of(results: Sequence[Result]) -> list[Method]:
    methods = [
        method
        for namesakes in _grouped(results, lambda result: result.named and result.named.name)
        for method in _under_one_name(namesakes)
    ]
    methods.sort(key=lambda m: [_sortable(_title(m).casefold()), *map(_sortable, m.values.values())])
    for namesakes in _grouped(methods, lambda method: [_title(method), method.name]):
        families = _grouped(namesakes, lambda method: method.values["algorithm"])
        for family in families:
            algorithm = f" algorithm={family[0].values['algorithm']}" if len(families) > 1 else ""
            _label(family, _title(family[0]) + algorithm)
    taken: collections.Counter[str] = collections.Counter()
    for method in sorted(methods, key=lambda method: not method.name):
        taken[method.label] += 1
        if taken[method.label] > 1:
            method.label += f" ({taken[method.label] if method.name else 'unnamed'})"
    return methods


def differing(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Keys that take more than one value among the mappings that have them."""
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if len({as_text(mapping[key]) for mapping in mappings if key in mapping}) > 1]


def _grouped(items: Sequence[Any], key: Callable[[Any], object]) -> list[list[Any]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[json.dumps(key(item), sort_keys=True)].append(item)
    return list(groups.values())


def _without(keys: Sequence[str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _own_tuned(result: Result) -> list[str]:
    return [key for key in result.named.tuned if key in result.values and key != "algorithm"] if result.named else []


def _tuned(results: Sequence[Result]) -> list[str]:
    return sorted({key for result in results for key in _own_tuned(result)})


def _under_one_name(results: list[Result]) -> Iterator[Method]:
    name, tuned = results[0].named.name if results[0].named else None, _tuned(results)
    groups = _grouped(results, lambda result: _without(tuned, result.values))
    if len(groups) > 1:
        for group in groups:
            yield from _under_one_name(group)
    elif _differ_only_as_tuned(results):
        yield Method(name, _without(tuned, results[0].values), tuned, results)
    else:
        yield from (Method(name, same[0].values, [], same) for same in _grouped(results, lambda r: r.values))


def _differ_only_as_tuned(results: Sequence[Result]) -> bool:
    """Each dataset has one set of values, and the datasets that did not tune a setting agree on it."""
    by_dataset = _grouped(results, lambda result: result.run.record.dataset.dataset_id)
    if any(differing([result.values for result in group]) for group in by_dataset):
        return False
    return not differing([_without(_own_tuned(result), result.values) for result in results])


def _title(method: Method) -> str:
    return method.name or str(method.values["algorithm"]) + " (auto)" * (method.values.get("preset") == "auto")


def _sortable(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (math.inf, str(value))


def _label(family: Sequence[Method], title: str) -> None:
    """By the settings that differ among methods of one name and algorithm."""
    texts = [
        {key: as_text(value) for key, value in method.values.items()} | dict.fromkeys(method.tuned, "tuned")
        for method in family
    ]
    keys = [key for key in dict.fromkeys(key for one in texts for key in one) if len({t.get(key) for t in texts}) > 1]
    # Past a few keys, a label that lists them all is unreadable: leave out each key's commonest value.
    usual = {key: statistics.mode(one.get(key) for one in texts) for key in keys if len(keys) > MOST_LABEL_KEYS}
    for method, own in zip(family, texts, strict=True):
        shown = [key for key in keys if key in own and own[key] != usual.get(key)]
        method.label = " ".join([title, *(f"{k}={own[k][:8] if k == 'code' else own[k]}" for k in shown)])
