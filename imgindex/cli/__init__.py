"""The `imgindex` command: a thin layer over the library."""

import gc
import logging
import os
import signal
import sys

import typer

import imgindex
from imgindex.cli import add, duplicates, maintenance, search, semantic, visualize
from imgindex.cli.output import print_message
from imgindex.core import limits

app = typer.Typer(
    help="An embedded, on-disk image search database.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command_module in (add, search, semantic, duplicates, maintenance, visualize):
    app.add_typer(command_module.app)


def _show_version(is_requested: bool) -> None:
    """Print the installed version and exit, if `is_requested`."""
    if is_requested:
        from importlib.metadata import version

        print(f"imgindex {version('imgindex')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: bool = typer.Option(False, "--version", callback=_show_version, help="Print the version."),
) -> None:
    """Declare the `version` flag, which its callback handles."""
    pass


class _StderrLogHandler(logging.Handler):
    """A logging handler that prints the library's messages to stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print the message of `record`, with unprintable characters escaped."""
        print_message(record.getMessage())


def run_command(arguments: list[str]) -> int:
    """Run the command line `arguments` (without the program name), and return the exit status."""
    try:
        limits.require_address_space()
        app(arguments, prog_name="imgindex")
    except SystemExit as exit_request:
        sys.stdout.flush()
        return int(exit_request.code or 0)
    except imgindex.Error as error:
        print_message(f"error: {error}")
        return 2 if isinstance(error, imgindex.UsageError) else 1
    except Exception as error:
        if not (message := limits.find_limit_message(error)):
            raise
        print_message(f"error: {message}")
        return 1
    return 0


def main() -> None:
    """Configure logging, run the command in `sys.argv`, and exit with its status."""
    logger = logging.getLogger("imgindex")
    logger.setLevel(logging.INFO)
    logger.addHandler(_StderrLogHandler())
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the same cleanup as for Ctrl-C
    gc.set_threshold(100_000)  # importing Numba allocates many objects but little garbage
    try:
        status = run_command(sys.argv[1:])
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            print_message(f"error: {error}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # otherwise the flush at exit would fail again
        status = 1
    gc.freeze()  # skips garbage collection at exit
    sys.exit(status)
