"""The `stereo-accel` command."""

import sys
import warnings
from collections.abc import Sequence

import typer

from stereo_accel.cli import demo, evaluate, export, info, process, train
from stereo_accel.cli.printing import USER_ERRORS, print_error, print_warning

app = typer.Typer(
    help="Fast stereo super-resolution, disparity estimation and JPEG enhancement.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command()(info.info)
app.command()(process.upscale)
app.command()(process.disparity)
app.command()(process.enhance)
app.command()(train.train)
app.add_typer(evaluate.app, name="evaluate")
app.command()(evaluate.analyse)
app.command()(export.export)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. Bad input gets one line and status 1, not a traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = print_warning
        try:
            app(arguments, prog_name="stereo-accel")
        except USER_ERRORS as error:
            print_error(error)
            sys.exit(1)
