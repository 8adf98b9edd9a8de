"""Commands for datasets."""

from typing import Annotated

import typer

from offline_rl._cli.shared import Json, one_or_many, show

app = typer.Typer()


@app.command()
def fetch(
    dataset_ids: Annotated[list[str], typer.Argument(metavar="ID...", help="Such as mujoco/hopper/expert-v0.")],
    force: Annotated[bool, typer.Option("--force", help="Convert again, replacing the store.")] = False,
    from_hub: Annotated[bool, typer.Option("--from-hub", help="Download again, passing over local copies.")] = False,
    as_json: Json = False,
) -> None:
    """Convert Minari datasets into stores, downloading them if needed."""
    from offline_rl._config.dataset_ids import checked_id
    from offline_rl._data.fetch import fetch

    stores = [fetch(dataset_id, force=force, from_hub=from_hub) for dataset_id in list(map(checked_id, dataset_ids))]
    lines = [
        f"{s.manifest.dataset_id}: {s.manifest.episodes:,} episodes, {s.manifest.transitions:,} transitions, "
        f"mean return {s.manifest.returns.mean:,.1f}, in {s.path}"
        for s in stores
    ]
    show(one_or_many([s.manifest.summary() | {"path": str(s.path)} for s in stores]), "\n".join(lines), as_json)
