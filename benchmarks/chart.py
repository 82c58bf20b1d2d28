"""Draws each compiler's share of the memory floor, one row of dots for each workload."""

import matplotlib as mpl
from matplotlib.figure import Figure

_STYLES = {
    "fuser": {"color": "#c8321e", "marker": "o", "s": 46, "zorder": 3},
    "inductor": {"color": "#2364aa", "marker": "s", "s": 30, "zorder": 2},
    "nvfuser": {"color": "#4a8a14", "marker": "^", "s": 36, "zorder": 2},
    "eager": {"color": "#8a8a8a", "marker": "x", "s": 26, "zorder": 2},
}


def draw(names, shares, device_spec, path):
    figure = Figure(figsize=(7.5, 1.2 + 0.26 * len(names)), layout="constrained")
    axes = figure.subplots()
    for peer, values in shares.items():
        axes.scatter(values, range(len(names)), label=peer, **_STYLES[peer])
    axes.axvline(100, color="#444444", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(0, 110), ylim=(len(names) - 0.4, -0.6))
    axes.set_xlabel(f"Share of the memory floor in percent, on {device_spec}")
    axes.grid(axis="y", color="#e6e6e6")
    axes.set_axisbelow(True)
    figure.legend(loc="outside upper center", ncols=len(shares), frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fuser"}):
        figure.savefig(path, metadata={"Date": None})
