"""Commands that fetch datasets and look after them."""

from typing import TYPE_CHECKING, Annotated

import typer

from offline_rl._cli.shared import Json, aligned, one_or_many, show
from offline_rl._core.console import amount

if TYPE_CHECKING:
    from offline_rl._store.store import Store

app = typer.Typer()

Ids = Annotated[list[str], typer.Argument(metavar="ID...", help="Such as mujoco/hopper/expert-v0.")]
Infos = Annotated[bool, typer.Option("--infos", help="Keep the numeric infos too.")]
DropInvalid = Annotated[bool, typer.Option("--drop-invalid", help="Leave out transitions with NaN or infinity.")]


def show_stores(stores: "list[Store]", as_json: bool) -> None:
    lines = [
        f"{s.manifest.dataset_id}: {s.manifest.episodes:,} episodes, {s.manifest.transitions:,} transitions, "
        f"mean return {amount(s.manifest.returns.mean)}, in {s.path}"
        for s in stores
    ]
    show(one_or_many([s.summary() for s in stores]), "\n".join(lines), as_json)


@app.command()
def fetch(
    dataset_ids: Ids,
    force: Annotated[bool, typer.Option("--force", help="Convert again, replacing the store.")] = False,
    from_hub: Annotated[bool, typer.Option("--from-hub", help="Download again, passing over local copies.")] = False,
    infos: Infos = False,
    drop_invalid: DropInvalid = False,
    as_json: Json = False,
) -> None:
    """Convert Minari datasets into stores, downloading them if needed."""
    from offline_rl._schema.dataset_ids import checked_id
    from offline_rl._sources.fetch import fetch, warn_if_outdated

    options = {"force": force, "from_hub": from_hub, "infos": infos, "drop_invalid": drop_invalid}
    stores = [fetch(dataset_id, **options) for dataset_id in list(map(checked_id, dataset_ids))]
    for store in stores:
        warn_if_outdated(store)
    show_stores(stores, as_json)


@app.command("list")
def list_(
    prefix: Annotated[str, typer.Argument(help="Only IDs that start so.", show_default=False)] = "",
    remote: Annotated[bool, typer.Option("--remote", help="List the hub's datasets instead.")] = False,
    as_json: Json = False,
) -> None:
    """List the datasets on this machine, or on the hub, with their sizes."""
    if remote:
        from offline_rl._sources.hub import list_remote

        found = list_remote(prefix)
    else:
        from offline_rl._sources.upkeep import list_local

        found = [entry for entry in list_local() if entry["dataset_id"].startswith(prefix)]
    counts = [] if remote else ["episodes", "transitions"]
    rows = [["ID", "SIZE", *map(str.upper, counts), "WHERE"]]
    for entry in found:
        totals = ["" if entry[key] is None else f"{entry[key]:,}" for key in counts]
        rows.append([entry["dataset_id"], f"{entry['bytes'] / 1e6:,.1f} MB", *totals, entry["where"]])
    show(found, aligned(rows) if found else "No dataset matches.", as_json)


@app.command()
def info(dataset_id: Annotated[str, typer.Argument(metavar="ID")], as_json: Json = False) -> None:
    """Show a dataset's spaces, counts, returns and faults."""
    from offline_rl._cli.dataset_info import as_text, facts_of
    from offline_rl._sources.upkeep import open_local
    from offline_rl._store.integrity import check_episode_totals

    store = open_local(dataset_id)
    check_episode_totals(store)
    show(facts_of(store), as_text(store), as_json)


@app.command()
def verify(dataset_ids: Ids, as_json: Json = False) -> None:
    """Check every byte of stores against their checksums."""
    from offline_rl._sources.upkeep import verify

    manifests = [verify(dataset_id).manifest for dataset_id in dataset_ids]
    facts = [{"dataset_id": m.dataset_id, "fingerprint": m.fingerprint, "whole": True} for m in manifests]
    show(one_or_many(facts), "\n".join(f"{m.dataset_id} is whole: {m.fingerprint}" for m in manifests), as_json)


@app.command()
def remove(
    dataset_ids: Ids,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove one that cannot be fetched again.")] = False,
    as_json: Json = False,
) -> None:
    """Delete stores. Minari's folder and imported files are left alone."""
    from offline_rl._sources.upkeep import remove

    facts = [{"dataset_id": dataset_id, "bytes": size} for dataset_id, size in remove(dataset_ids, yes).items()]
    text = "\n".join("Removed {dataset_id} ({bytes:,} bytes)".format_map(fact) for fact in facts)
    show(one_or_many(facts), text, as_json)
