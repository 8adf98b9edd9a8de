"""Loading, scoring, judging and exporting trained policies."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Mapping
    from os import PathLike

    from offline_rl._inference.policy import Policy

__all__ = ["load_policy"]


def load_policy(
    run: str | PathLike[str],
    policy: str | int = "last",
    *,
    algorithm: type | None = None,
    settings: Mapping[str, object] | None = None,
) -> Policy:
    """A function from raw observations to actions. `policy` is `last`, `best`, or the update that one was kept at.

    `algorithm` is needed only for a class with no file whose actor is its own. `settings` may change those that only
    acting reads, such as `target_return`.
    """
    from offline_rl._inference.policy import Policy
    from offline_rl._runs.run import Run
    from offline_rl._train.building import saved_policy

    opened = Run.open(Path(run))
    module, _ = saved_policy(opened, opened.saved_policy(policy), algorithm, settings)
    return Policy(module, opened.record.dataset.element_names.get("observation", ()), opened.record.dataset)
