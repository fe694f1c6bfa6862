"""`imgindex embed` and `outliers`."""

from pathlib import Path
from typing import Annotated, Any, cast

import typer

import imgindex
from imgindex.cli import csv_output, options, output
from imgindex.cli.add import SchedulerOption, open_with_executor

app = typer.Typer()


@app.command()
def embed(
    index: options.IndexOption = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A name on Hugging Face, or a directory. Default: the index's, or SigLIP 2."
        ),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="If the index has another model, delete its vectors.")
    ] = False,
    from_file: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Store its keys and vectors, and run no model.")
    ] = None,
    workers: options.WorkersOption = None,
    scheduler: SchedulerOption = None,
    json: options.JsonFlag = False,
    csv: csv_output.CsvFlag = False,
) -> None:
    """Give each image a vector, for search by text and by subject. The first run downloads the model."""
    with (
        open_with_executor(index, "r+", workers, scheduler) as (opened_index, executor),
        output.show_progress() as progress,
    ):
        report = opened_index.embed_images(
            model, replace=replace, from_file=from_file, executor=executor, progress=progress
        )
    for skipped in report.skipped:
        output.print_message(f"skipped {skipped.path}: {skipped.reason}")
    if report.missing and from_file is None:
        output.print_message(
            f"keys without a vector: {report.missing:,}. Run this again once their files are available; "
            "an application's images get theirs when add_images is given them again."
        )
    if json:
        output.print_json_lines([report.to_json()])
    else:
        values = report.to_json() | {"skipped": len(report.skipped)}
        (csv_output.print_rows if csv else output.print_table)(("name", "value"), values.items())


@app.command()
def outliers(
    index: options.IndexOption = None,
    k: Annotated[int, typer.Option("-k", min=1, help="The number of images to list.")] = 20,
    by: Annotated[
        str, typer.Option(metavar="MEASURE", help="One of auto, semantic, visual, layout, regions.")
    ] = "auto",
    label_field: Annotated[
        str | None, typer.Option(metavar="NAME", help="Find wrong labels in this metadata field.")
    ] = None,
    under: options.UnderOption = None,
    where: options.WhereOption = None,
    near: options.NearOption = None,
    sheet: Annotated[Path | None, typer.Option(metavar="OUT.png", help="Also draw a contact sheet.")] = None,
    json: options.JsonFlag = False,
    csv: csv_output.CsvFlag = False,
    null: options.NullFlag = False,
) -> None:
    """Rank the images that are far from their neighbors, or whose neighbors have another label."""
    if sheet:
        from imgindex.plots import output_files
        from imgindex.plots import sheet as sheets

        output_files.check_output_path(sheet, sheets.SHEET_SUFFIXES)
    with imgindex.open(index) as opened_index:
        with output.show_progress() as progress:
            results = opened_index.find_outliers(
                k,
                cast(Any, by),
                label_field=label_field,
                progress=progress,
                **options.parse_filters(under, where, near),
            )
        if sheet:
            contact_sheet = sheets.ContactSheet(opened_index)
            contact_sheet.add_outliers(results)
            contact_sheet.save(sheet)
            if contact_sheet.is_truncated:
                output.print_message(f"{sheet} shows only the first {sheets.MAX_SHEET_ROWS} rows")
    columns = ["key", "score"] if label_field is None else csv_output.get_columns(imgindex.Outlier)
    records = [outlier.to_json() for outlier in results]
    if json:
        output.print_json_lines(records)
    elif csv:
        csv_output.print_records(columns, records)
    elif null:
        output.print_null_separated(outlier.key for outlier in results)
    else:
        output.print_table(columns, ([record[column] for column in columns] for record in records))
