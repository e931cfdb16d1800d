"""The `stereo-accel` command."""

import sys
import threading
import warnings
from collections.abc import Sequence
from contextlib import ExitStack

import typer

from stereo_accel.cli import check, demo, evaluate, export, info, matching, process, train
from stereo_accel.cli.printing import is_user_error, print_error, print_warning

app = typer.Typer(
    help="Fast stereo super-resolution, disparity, depth and JPEG enhancement.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command()(info.info)
app.command()(check.check)
app.command()(process.upscale)
app.command()(matching.disparity)
app.command()(matching.depth)
app.command()(process.enhance)
app.command()(train.train)
app.add_typer(evaluate.app, name="evaluate")
app.command()(evaluate.analyse)
app.command()(export.export)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. Bad input gets one line and status 1, not a traceback."""
    with warnings.catch_warnings(), ExitStack() as restore:
        warnings.showwarning = print_warning
        restore.callback(setattr, threading, "excepthook", usual := threading.excepthook)
        # On a full disk, TensorBoard's thread would print an error that the run also raises.
        threading.excepthook = lambda at: isinstance(at.exc_value, OSError) or usual(at)
        try:
            app(arguments, prog_name="stereo-accel")
        except Exception as error:
            if not is_user_error(error):
                raise
            print_error(error)
            sys.exit(1)
