"""`check`: tests the kernels on this GPU, and writes a file for a bug report."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Option

from stereo_accel import io
from stereo_accel.cli import options
from stereo_accel.cli.check.families import FAMILIES, MODELS
from stereo_accel.cli.check.supervisor import Report, supervised
from stereo_accel.cli.info import installation
from stereo_accel.cli.outputs import checked_output
from stereo_accel.cli.printing import print_table
from stereo_accel.inference.gpu_problems import gpu_problem
from stereo_accel.inference.precision import DTYPES, choose_precision
from stereo_accel.inference.running import choose_device
from stereo_accel.kernels.runtime.backend import interpreting, triton_obstacle

MAX_WORKERS = 4  # each holds a CUDA context, and most of their time goes on compiling


def check(
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The JSON report. [default: check.json, numbered if taken]"),
    ] = None,
    only: Annotated[
        list[str] | None, Option(metavar="NAME", help="Run only this check. May be repeated.")
    ] = None,
    small: Annotated[
        bool, Option("--small", help="Use tiny inputs and time nothing, as an emulator needs.")
    ] = False,
    device: options.Device = None,
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Check every kernel, and the three models, against plain PyTorch on this GPU."""
    output = checked_output(output, overwrite, "check", ".json")
    names = list(dict.fromkeys(only or [*FAMILIES, *MODELS]))
    if unknown := [name for name in names if name not in FAMILIES | MODELS]:
        raise ValueError(f"--only takes {', '.join(FAMILIES | MODELS)}; got {unknown[0]!r}")
    problem = None if device else gpu_problem()
    chosen = choose_device("cpu" if problem else device)
    on_gpu, dtype_name = chosen.type == "cuda", choose_precision(precision, chosen)
    checks: dict[str, Report] = {}
    report: dict[str, Any] = {"result": "unfinished", "installation": installation()}

    def save() -> None:
        with io.atomic_write(output) as temporary:
            temporary.write_text(json.dumps(report, indent=1) + "\n")

    if not (on_gpu or problem or interpreting()):
        why = f"{chosen} is not an NVIDIA GPU" if device else "PyTorch sees no NVIDIA GPU"
        report["result"] = f"nothing was checked: {why}"
        save()
        print(f"{why}, so no kernel was checked and nothing was timed. Wrote {output}.")
        return

    if reason := problem or triton_obstacle(chosen, DTYPES[dtype_name]):
        report["result"] = f"failed: {reason}"
        save()
        raise ValueError(f"no kernel can run: {reason}. Wrote {output}")

    where = torch.cuda.get_device_name(chosen) if on_gpu else "Triton's interpreter (not a GPU)"
    report |= {"device": where, "precision": dtype_name, "checks": checks, "tuning": []}
    print(f"Checking on {where}, in {dtype_name}. Most of the time goes on compiling.", flush=True)

    def run(phase: str, share: list[str]) -> None:
        arguments = [str(chosen), dtype_name, phase, "small" if small else "full"]
        for name, found in supervised(share, arguments, report["tuning"]):
            checks[name] = checks.get(name, {}) | found
            if phase == "accuracy" or "why" in found:
                print(f"  {name}: {found.get('why', 'ok')}", flush=True)

    try:
        workers = min(MAX_WORKERS, os.cpu_count() or 1, len(names))
        with ThreadPoolExecutor(workers) as pool:  # the longest are last, so they start first
            shares = [names[::-1][index::workers] for index in range(workers)]
            list(pool.map(run, ["accuracy"] * workers, shares))
        if on_gpu:  # one process, so that timings are not disturbed
            passed = [name for name in names if checks[name]["status"] == "ok"]
            run("speed", [name for name in passed if name in MODELS or not small])
        failed = [name for name in names if checks[name]["status"] != "ok"]
        report["result"] = f"failed: {', '.join(failed)}" if failed else "passed"
    finally:
        save()
    print()
    timed = on_gpu and not small
    rows = [_row(name, checks[name], timed) for name in names]
    print_table([list(rows[0]), *(list(row.values()) for row in rows)])
    print("\nErrors are relative to float64, and the models' to float32.")
    if timed:
        print("Times are of eager calls: forward and backward, or inference for the models.")
    print(f"{report['result'][0].upper()}{report['result'][1:]} on {where}. Wrote {output}.")
    if failed:
        sys.exit(1)


def _row(name: str, found: Report, timed: bool) -> dict[str, str]:
    row = {"Check": name, "Result": found["status"]}
    row |= {"Error": found.get("error", ""), "Plain's": found.get("plain_error", "")}
    if timed:
        ours, plain = found.get("ms"), found.get("plain_ms")
        cells = (f"{ours:.3g}", f"{plain:.3g}", f"{plain / ours:.1f}x") if ours and plain else None
        row |= dict(zip(("ms", "Plain ms", "Speed-up"), cells or ("", "", ""), strict=True))
    return row
