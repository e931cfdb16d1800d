"""The rate-distortion plot."""

from matplotlib.figure import Figure

from stereo_accel.evaluation.scores import Report


def rate_distortion(report: Report) -> Figure:
    """Bits per pixel against PSNR, for JPEG and for the model in an `evaluate_enhance` report."""
    figure = Figure(figsize=(6, 4.2), dpi=150, layout="constrained")
    axes = figure.subplots()
    for name, label, colour in ("model", "Enhanced", "tab:blue"), ("JPEG", "JPEG", "tab:grey"):
        rows = [report["results"][f"{name} q{quality}"] for quality in report["qualities"]]
        points = [(row["bpp"], row["PSNR"]) for row in rows]
        axes.plot(*zip(*points, strict=True), "o-", color=colour, label=label)
        for quality, point in zip(report["qualities"], points, strict=True):
            axes.annotate(f"q{quality}", point, (4, -11), textcoords="offset points", color=colour)
    axes.set(xlabel="Bits per pixel", ylabel="PSNR (dB), mean of both views")
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure
