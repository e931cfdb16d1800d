"""Says what the latest call ran on our operators, and what it did not and why."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from torch import nn

from stereo_accel.acceleration.gate import gate_of
from stereo_accel.acceleration.swap import Finding


@dataclass(frozen=True)
class Report:
    """`str(report)` is what `accelerate` prints.

    Attributes:
        accelerated: How often each kind of work ran on our operators.
        left: The heavy work and the modules that ran as written, each with its place and reason.
        proving: Whether the call was still proving something, so that the next may swap more.
        no_kernels: Why our operators ran their plain PyTorch versions, if they did.
    """

    accelerated: dict[str, int]
    left: list[Finding]
    proving: bool
    no_kernels: str | None

    def __str__(self) -> str:
        counts = ", ".join(f"{count} x {kind}" for kind, count in self.accelerated.items())
        lines = [f"accelerated {counts or 'nothing'}"]
        if self.no_kernels:
            lines.append(f"our operators ran without their GPU kernels, as {self.no_kernels}")
        if self.proving:
            lines.append("this call was being proved, and later ones may swap more")
        places = defaultdict(list)
        for kind, where, reason in self.left:
            places[kind, reason].append(where)
        for (kind, reason), found in places.items():
            more = " and elsewhere" if len(set(found)) > 1 else ""
            lines.append(f"left {len(found)} x {kind} ({found[0]}{more}): {reason}")
        return "\n".join(f"stereo_accel: {line}" for line in lines)


def report_of(model: nn.Module) -> Report | None:
    """None if the model has not been called."""
    paths = {module: f"model.{name}".rstrip(".") for name, module in model.named_modules()}
    logs = [gate.log for module in paths if (gate := gate_of(module)) and gate.log]
    own = gate_of(model)
    entries = own.log if own and own.log else [entry for log in logs for entry in log]
    if not entries:
        return None
    accelerated, left, no_kernels = Counter[str](), [], None
    for module, verdict, proving in entries:
        path = f"{type(module).__name__} at {paths.get(module, 'no path')}"
        if verdict.reason is not None:
            left.append(Finding("forward, with any volume in its own code", path, verdict.reason))
        for kind, where, reason in verdict.findings:
            if reason is not None:
                left.append(Finding(kind, where or path, reason))
            elif not proving:
                accelerated[kind] += 1
                no_kernels = no_kernels or verdict.no_kernels
    return Report(dict(accelerated), left, any(entry.proving for entry in entries), no_kernels)
