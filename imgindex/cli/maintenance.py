"""The commands that list, modify and maintain an index."""

from pathlib import Path
from typing import Annotated

import typer

import imgindex
from imgindex.cli import csv_output, options, output

app = typer.Typer()


@app.command("list")
def list_keys(
    index: options.IndexOption = None,
    under: options.UnderOption = None,
    where: options.WhereOption = None,
    near: options.NearOption = None,
    offset: options.OffsetOption = 0,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="Print at most N keys.")] = None,
    json: options.JsonFlag = False,
    csv: csv_output.CsvFlag = False,
    null: options.NullFlag = False,
) -> None:
    """List the keys."""
    selection = options.parse_filters(under, where, near)
    selection |= {"offset": offset, "limit": limit}
    with imgindex.open(index) as opened_index:
        if json or csv:
            records = (entry.to_json() for entry in opened_index.list(**selection))
            if csv:
                csv_output.print_records(csv_output.get_columns(imgindex.Entry), records)
            else:
                output.print_json_lines(records)
        else:
            output.print_names("key", opened_index.keys(**selection), json, null, csv)


@app.command()
def info(
    index: options.IndexOption = None,
    json: options.JsonFlag = False,
    csv: csv_output.CsvFlag = False,
) -> None:
    """Show the counts, settings, size, and clusters at each level of the tree."""
    with imgindex.open(index) as opened_index:
        info_fields = opened_index.info().to_json()
    if json:
        output.print_json_lines([info_fields])
        return
    levels = [
        (level["level"], f"{level['side']}x{level['side']}", level["clusters"])
        for level in info_fields.pop("tree")
    ]
    info_fields |= info_fields.pop("settings")
    info_fields = {name: value for name, value in info_fields.items() if value is not None}
    info_fields |= {f"pending_{name}": count for name, count in info_fields.pop("pending").items()}
    if csv:
        level_rows = [(f"level_{level}_clusters", cluster_count) for level, _, cluster_count in levels]
        csv_output.print_rows(("name", "value"), [*info_fields.items(), *level_rows])
    elif output.is_terminal():
        info_fields["bytes"] = output.format_size(info_fields["bytes"])
        output.print_table(
            ("index", info_fields.pop("path")),
            [(name.replace("_", " "), str(value)) for name, value in info_fields.items()],
        )
        output.print_table(("level", "picture size", "clusters"), levels)
    else:
        output.print_table((), [*info_fields.items(), *(("level", *level) for level in levels)])


@app.command()
def remove(
    keys: Annotated[
        list[str] | None, typer.Argument(metavar="KEY...", help="Exact keys, or files' paths.")
    ] = None,
    index: options.IndexOption = None,
    under: options.UnderOption = None,
    where: options.WhereOption = None,
    near: options.NearOption = None,
    dry_run: options.DryRunFlag = False,
    json: options.JsonFlag = False,
    csv: csv_output.CsvFlag = False,
    null: options.NullFlag = False,
) -> None:
    """Remove images from the index. Their files are not modified."""
    with imgindex.open(index, "r" if dry_run else "r+") as opened_index:
        resolved_keys = [options.resolve_key(opened_index, key) for key in keys or ()]
        unknown_keys = [key for key in resolved_keys if key not in opened_index]
        removed = opened_index.remove(
            resolved_keys or None, **options.parse_filters(under, where, near), dry_run=dry_run
        )
    output.print_names("key", removed, json, null, csv)
    output.print_message(f"{len(removed):,} {'would be ' * dry_run}removed")
    for key in unknown_keys:
        output.print_message(
            f"error: the index has no key {key}: 'imgindex list' shows its keys; --under takes a directory"
        )
    if unknown_keys:
        raise typer.Exit(1)


@app.command()
def prune(
    index: options.IndexOption = None,
    under: options.UnderOption = None,
    where: options.WhereOption = None,
    near: options.NearOption = None,
    dry_run: options.DryRunFlag = False,
    force: Annotated[bool, typer.Option("--force", help="Prune even if a volume seems unmounted.")] = False,
    json: options.JsonFlag = False,
    csv: csv_output.CsvFlag = False,
    null: options.NullFlag = False,
) -> None:
    """Remove the keys of missing files."""
    with imgindex.open(index, "r" if dry_run else "r+") as opened_index, output.show_progress() as progress:
        pruned = opened_index.prune(
            **options.parse_filters(under, where, near),
            dry_run=dry_run,
            force=force,
            progress=progress,
        )
    output.print_names("key", pruned, json, null, csv)
    output.print_message(f"{len(pruned):,} {'would be ' * dry_run}pruned")


@app.command()
def relocate(
    old: Annotated[str, typer.Argument(help="The directory where the files were.")],
    new: Annotated[str, typer.Argument(help="The directory where they are.")],
    index: options.IndexOption = None,
    dry_run: options.DryRunFlag = False,
    json: options.JsonFlag = False,
    csv: csv_output.CsvFlag = False,
) -> None:
    """Rewrite a path prefix, as for a new mount point, without reading any file."""
    with imgindex.open(index, "r" if dry_run else "r+") as opened_index:
        moves = opened_index.relocate(old, new, dry_run=dry_run)
    if json:
        output.print_json_lines({"old": old_key, "new": new_key} for old_key, new_key in moves)
    elif csv:
        csv_output.print_rows(("old", "new"), moves)
    elif dry_run or not output.is_terminal():
        output.print_table(("old", "new"), moves)
    if not moves:
        raise imgindex.Error(f"no indexed file is under {old}: 'imgindex list' shows the paths")
    output.print_message(f"{len(moves):,} {'would be ' * dry_run}relocated")


@app.command()
def check(
    index: options.IndexOption = None,
    repair: Annotated[bool, typer.Option("--repair", help="Rebuild from the intact data.")] = False,
    json: options.JsonFlag = False,
    csv: csv_output.CsvFlag = False,
    null: options.NullFlag = False,
) -> None:
    """Verify every checksum and invariant. Prints the keys that must be added again."""
    with output.show_progress() as progress:
        if repair:
            report = imgindex.repair(index, progress=progress)
        else:
            with imgindex.open(index) as opened_index:
                report = opened_index.check(progress=progress)
    for problem in report.problems:
        output.print_message(problem)
    if json:
        output.print_json_lines([report.to_json()])
    else:
        output.print_names("key", report.lost, json, null, csv)
    if report.ok:
        output.print_message("No problems found.")
    elif report.recovered:
        for loss in report.unrecovered:
            output.print_message(f"Not recovered: {loss}")
        counts = ", ".join(f"{count:,} {name}" for name, count in report.recovered.items())
        output.print_message(
            f"Recovered {counts}. Add the images again: that relinks them without decoding. "
            "Until then, keep the index's recovered-* directories, which hold the old files."
        )
    elif report.repaired:
        output.print_message(
            f"Repaired. {len(report.lost):,} images must be added again, and will get their metadata back."
        )
    else:
        output.print_message(
            "error: the index is damaged: run 'imgindex check --repair', or restore it from a backup"
        )
        raise typer.Exit(1)


@app.command()
def compact(index: options.IndexOption = None, json: options.JsonFlag = False) -> None:
    """Reclaim the space of removed images."""
    with imgindex.open(index, "r+") as opened_index, output.show_progress() as progress:
        bytes_before = opened_index.info().bytes
        opened_index.compact(progress=progress)
        bytes_after = opened_index.info().bytes
    output.print_json_lines([{"bytes_before": bytes_before, "bytes": bytes_after}] if json else [])
    output.print_message(
        f"The index took {output.format_size(bytes_before)}, and now takes {output.format_size(bytes_after)}."
    )


@app.command()
def backup(
    target: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")],
    index: options.IndexOption = None,
    json: options.JsonFlag = False,
) -> None:
    """Make a consistent, compact copy, even during concurrent writes."""
    with imgindex.open(index) as opened_index, output.show_progress() as progress:
        opened_index.backup(target, progress=progress)
    output.print_json_lines([{"backup": str(target.absolute())}] if json else [])
    output.print_message(f"Backed up to {target}")
