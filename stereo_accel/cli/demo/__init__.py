"""`demo`: the three bundled models on a real pair, with nothing to download."""

from functools import partial
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor
from typer import Option

from stereo_accel import io
from stereo_accel.cli import options
from stereo_accel.cli.demo.cases import CASES
from stereo_accel.cli.demo.measuring import measure
from stereo_accel.cli.outputs import checked_output
from stereo_accel.cli.printing import print_table
from stereo_accel.evaluation import motorcycle
from stereo_accel.inference.running import Runner, choose_device
from stereo_accel.io.views import size_of
from stereo_accel.kernels.runtime.backend import backend, device_obstacle, triton_obstacle


def demo(
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The PNG sheet. [default: demo.png, numbered if taken]"),
    ] = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Run the three models on a real pair, and save a picture."""
    from stereo_accel.cli.demo.sheet import draw_sheet

    output = checked_output(output, overwrite, "demo", ".png")
    chosen = choose_device(device)
    where = torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else str(chosen)
    obstacle = device_obstacle(chosen, torch.float32) or triton_obstacle(chosen, torch.float32)
    print(f"Middlebury's Motorcycle pair, with the bundled weights, on {where}.")
    print(f"No kernels run here: {obstacle}." if obstacle else "The kernels compile on first use.")

    scene, rows = motorcycle(), []
    table: list[dict[str, str]] = []
    for case in CASES:
        rows.append(case(scene, chosen, partial(_timed_run, table, obstacle is None)))
        print(f"  {table[-1]['Model']}: {rows[-1].summary}", flush=True)
    print()
    print_table([list(table[0]), *(list(row.values()) for row in table)])
    with io.atomic_write(output) as temporary:
        draw_sheet(rows).savefig(temporary)
    print(f"\nWrote {output}. The bundled weights are small, and are not the papers' weights.")


def _timed_run(
    table: list[dict[str, str]], compare: bool, name: str, runner: Runner, pair: Tensor
) -> Tensor:
    """Time the model alone, add its row to `table`, and return its output."""
    views = runner.prepare(pair[0], pair[1])

    def call() -> Tensor:
        with runner.evaluating():
            result = runner.model(*views)
        return (torch.cat(result) if isinstance(result, tuple) else result[0]).float()

    ours = measure(call, runner.device)
    row = {
        "Model": name,
        "Input": f"{size_of(views[0])} {runner.precision}",
        "Time": f"{ours.seconds * 1000:.1f} ms" if ours.seconds < 1 else f"{ours.seconds:.1f} s",
        "Peak memory": f"{ours.peak_bytes / 2**20:.0f} MiB",
    }
    if compare:
        with backend("reference"):
            plain = measure(call, runner.device)
        difference = (ours.result - plain.result).abs().mean().item()
        unit = "px" if runner.task == "disparity" else "of full scale"
        row["Eager PyTorch"] = f"{plain.seconds * 1000:.1f} ms, {plain.peak_bytes / 2**20:.0f} MiB"
        row["Mean difference from it"] = f"{difference:.1e} {unit}"
    else:
        row["Difference from plain PyTorch"] = "not measured: no GPU kernel ran"
    table.append(row)
    return ours.result
