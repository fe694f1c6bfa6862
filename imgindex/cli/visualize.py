"""`imgindex evaluate`, `plot` and `serve`."""

import os
import stat
from contextlib import ExitStack, suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import imgindex
from imgindex.cli import csv_output, options, output

app = typer.Typer()


@app.command()
def evaluate(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A directory with one subdirectory for each class.")
    ],
    index: Annotated[Path | None, typer.Option("--index", "-i", hidden=True)] = None,
    json: options.JsonFlag = False,
    csv: csv_output.CsvFlag = False,
) -> None:
    """Score retrieval and clustering on a labeled directory, as the papers do. No index is modified."""
    with output.show_progress() as progress:
        evaluation = imgindex.evaluate(folder, progress)
    for skipped in evaluation.skipped:
        output.print_message(f"skipped {skipped.path}: {skipped.reason}")
    if json:
        output.print_json_lines([evaluation.to_json()])
        return
    if csv:  # the tables have different columns, so each cell is a row
        cells = (
            (title, line[0], column, value)
            for title, columns, lines in evaluation.tables()
            for line in lines
            for column, value in zip(columns[1:], line[1:], strict=True)
        )
        csv_output.print_rows(("table", "row", "column", "value"), cells)
        return
    for title, columns, lines in evaluation.tables():
        output.print_table(
            columns, lines if output.is_terminal() else [(title, *line) for line in lines], title
        )


class FigureName(StrEnum):
    """The values of the FIGURE argument of `plot`."""

    dendrogram = "dendrogram"
    loss = "loss"
    mixture = "mixture"
    evaluation = "evaluation"


@app.command()
def plot(
    figure: Annotated[
        FigureName, typer.Argument(metavar="FIGURE", help="dendrogram, loss, mixture or evaluation.")
    ],
    subject: Annotated[
        str | None,
        typer.Argument(metavar="[PATH]", help="The image for mixture, or the directory for evaluation."),
    ] = None,
    index: options.IndexOption = None,
    out: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT", help="A .png, .svg or .pdf. Default: FIGURE.png."),
    ] = None,
    n: Annotated[
        int | None, typer.Option("-n", min=1, help="The dendrogram's branches (12), or as for clusters.")
    ] = None,
    key: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="The mixture of a stored image.")
    ] = None,
    cluster: Annotated[
        int | None,
        typer.Option(min=1, metavar="NUMBER", help="The mixture of a cluster, as clusters numbers it."),
    ] = None,
    by: options.DendrogramOption = "visual",
) -> None:
    """Draw the dendrogram, its information loss, a mixture, or evaluate's curves."""
    value_by_argument = {"PATH": subject, "--key": key, "--cluster": cluster, "-n": n}
    valid_combinations, usage = _PLOT_ARGUMENTS[figure]
    if {name for name, value in value_by_argument.items() if value is not None} not in valid_combinations:
        raise imgindex.UsageError(f"plot {figure} takes {usage}")
    from imgindex.plots import canvas, curves, figures, output_files

    out = out or Path(f"{figure}.png")
    output_files.check_output_path(out, canvas.FIGURE_SUFFIXES)
    if figure is FigureName.evaluation:
        with output.show_progress() as progress:
            rendered_figure = curves.evaluation_curves(imgindex.evaluate(str(subject), progress))
    else:
        with imgindex.open(index) as opened_index:
            if figure is FigureName.dendrogram:
                rendered_figure = figures.dendrogram(opened_index, n or figures.DEFAULT_BRANCH_COUNT, by=by)
            elif figure is FigureName.loss:
                rendered_figure = figures.information_loss(opened_index, by=by)
            elif cluster is not None:
                rendered_figure = figures.cluster_mixture(
                    opened_index, _get_cluster(opened_index.clusters(n, by=by), cluster)
                )
            else:
                rendered_figure = figures.mixture(
                    opened_index, subject, key=key and options.resolve_key(opened_index, key)
                )
    rendered_figure.save(out)
    output.print_message(f"drew {out}")


def _get_cluster(clusters: imgindex.Clusters, number: int) -> imgindex.Cluster:
    """Return the cluster with the 1-based `number` in `clusters`, or raise `UsageError`."""
    if number > len(clusters):
        raise imgindex.UsageError(f"there is no cluster {number}: --cluster must be at most {len(clusters)}")
    return clusters[number - 1]


# For each figure: the valid combinations of arguments, and their description for the usage error.
_PLOT_ARGUMENTS: dict[str, tuple[list[set[str]], str]] = {
    "dendrogram": ([set(), {"-n"}], "only -n and --by: name the file to draw with -o"),
    "evaluation": ([{"PATH"}], "a directory with one subdirectory for each class"),
    "loss": ([set()], "no arguments: name the file to draw with -o"),
    "mixture": (
        [{"PATH"}, {"--key"}, {"--cluster"}, {"--cluster", "-n"}],
        "an image, --key, or --cluster and -n",
    ),
}


@app.command()
def serve(
    index: options.IndexOption = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to bind.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 selects a free port.")] = 8765,
    token: Annotated[
        str | None,
        typer.Option(
            envvar="IMGINDEX_TOKEN",
            metavar="TEXT",
            help="Default: a new one. Prefer the variable: other users can see arguments.",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An additional host name to accept.")
    ] = None,
    max_upload: Annotated[int, typer.Option(min=1, metavar="MB", help="Maximum upload size.")] = 200,
    write: Annotated[bool, typer.Option("--write", help="Let clients with the token make changes.")] = False,
) -> None:
    """Search and browse in a web browser, over an HTTP API. Prints the address to open."""
    import tempfile

    from imgindex import web

    def print_server_url(url: str) -> None:
        """Print `url`. If other users can read stdout, write its token to a private file instead."""
        output.print_message(f"Serving {opened_index.path}. Press Ctrl-C to stop.")
        if _is_stdout_shared():
            url_file = cleanup.enter_context(
                tempfile.NamedTemporaryFile("w", prefix="imgindex-url-", delete_on_close=False)  # noqa: SIM115
            )
            print(url, file=url_file, flush=True)
            output.print_message(
                f"Other users may read this output, so the address with the token is in {url_file.name}"
            )
            url = url.partition("#")[0]
        print(url, flush=True)

    if token is not None and token != os.environ.get("IMGINDEX_TOKEN"):
        output.print_message(
            "warning: other users can read --token in the process list: set IMGINDEX_TOKEN instead"
        )
    with (
        imgindex.open(index, "r+" if write else "r") as opened_index,
        ExitStack() as cleanup,
        suppress(KeyboardInterrupt),
    ):
        web.serve(
            opened_index,
            host,
            port,
            token=token,
            hosts=allow_host or (),
            write=write,
            max_upload_bytes=max_upload * 1_000_000,
            on_ready=print_server_url,
        )


def _is_stdout_shared() -> bool:
    """Return whether stdout is a file that other users may read, or systemd's journal."""
    mode = os.fstat(1).st_mode
    if stat.S_ISREG(mode):
        return bool(mode & (stat.S_IRGRP | stat.S_IROTH))
    return stat.S_ISSOCK(mode) and "JOURNAL_STREAM" in os.environ
