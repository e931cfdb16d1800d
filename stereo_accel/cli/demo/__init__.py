"""`demo`: the three bundled models on a real pair, with nothing to download."""

from pathlib import Path
from typing import Annotated

import torch
from typer import Option

from stereo_accel import io
from stereo_accel.cli import options
from stereo_accel.cli.demo.cases import CASES, Case
from stereo_accel.cli.demo.measuring import Measurement, measure
from stereo_accel.cli.outputs import checked_output
from stereo_accel.cli.printing import print_table
from stereo_accel.evaluation import motorcycle
from stereo_accel.inference.running import choose_device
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

    scene, rows, table = motorcycle(), [], []
    for make_case in CASES:
        case = make_case(scene, chosen)
        ours = measure(case.run, chosen)
        rows.append(case.present(ours.result))
        print(f"  {case.name}: {rows[-1].summary}", flush=True)
        table.append(_timing_row(case, ours, compare=obstacle is None))
    print()
    print_table([list(table[0]), *(list(row.values()) for row in table)])
    with io.atomic_write(output) as temporary:
        draw_sheet(rows).savefig(temporary)
    print(f"\nWrote {output}. The bundled weights are small, and are not the papers' weights.")


def _timing_row(case: Case, ours: Measurement, compare: bool) -> dict[str, str]:
    height, width = case.inputs.shape[2:]
    row = {
        "Model": case.name,
        "Input": f"{width}x{height} {case.runner.precision}",
        "Time": f"{ours.seconds * 1000:.1f} ms" if ours.seconds < 1 else f"{ours.seconds:.1f} s",
        "Peak memory": f"{ours.peak_bytes / 2**20:.0f} MiB",
    }
    if not compare:
        return row | {"Difference from plain PyTorch": "none: this is plain PyTorch"}
    with backend("reference"):
        plain = measure(case.run, case.runner.device)
    difference = (ours.result - plain.result).abs().mean().item()
    return row | {
        "Eager PyTorch": f"{plain.seconds * 1000:.1f} ms, {plain.peak_bytes / 2**20:.0f} MiB",
        "Mean difference from it": f"{difference:.1e} {case.unit}",
    }
