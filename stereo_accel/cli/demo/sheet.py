"""Lays the demo's results out as one picture."""

from matplotlib import colormaps
from matplotlib.figure import Figure

from stereo_accel.cli.demo.cases import Row
from stereo_accel.io.images import to_uint8

_CREDIT = "Motorcycle, from the Middlebury 2014 stereo dataset (Scharstein et al.)"


def draw_sheet(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(16, 2.95 * len(rows) + 0.25), dpi=100, layout="constrained")
    grid = figure.subplots(len(rows), 4, squeeze=False)
    shades = colormaps["magma"].with_extremes(bad="black")
    for row, (*panels, last) in zip(rows, grid, strict=True):
        for axes, (title, picture) in zip(panels, row.pictures.items(), strict=True):
            axes.imshow(to_uint8(picture))
            axes.set_title(title, fontsize=13)
        panels[0].set_ylabel(row.heading, fontsize=13, fontweight="bold")
        errors = last.imshow(row.error.numpy(), cmap=shades, vmin=0, vmax=row.error_limit)
        last.set_title(row.error_title, fontsize=13)
        figure.colorbar(errors, last.inset_axes((1.02, 0, 0.035, 1)), extend="max")
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    figure.supxlabel(_CREDIT, fontsize=10, color="dimgrey")
    return figure
