"""Charts and tables of sites.csv: each site's part in each round."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedmaf_flwr.report.plotting import (
    GREY,
    PALETTE,
    Chart,
    create_round_axes,
    format_axis_label,
    render_chart,
)

_MAX_LABEL_LENGTH = 12
_NEGLIGIBLE_WEIGHT_DIFFERENCE = 1e-9


def plot_site_history(history: pd.DataFrame) -> list[Chart]:
    """Plot the weights and divergences in `history`: as lines, or for many sites as heat maps."""
    if history.empty or history["site"].nunique() < 2 or history["round"].nunique() < 2:
        return []
    series = {"Aggregation weight": history["weight"]}
    # The weights stay close to the slice fractions, so only the difference shows the strategy.
    difference = history["weight"] - history["share"]
    if difference.abs().max() > _NEGLIGIBLE_WEIGHT_DIFFERENCE:
        series["Weight minus fraction of slices"] = difference
    series["Divergence"] = history["divergence"]
    plot_table = _plot_lines if history["site"].nunique() <= len(PALETTE) else _plot_heat_map
    return [
        plot_table(_pivot_by_site_and_round(history, values), title)
        for title, values in series.items()
        if values.notna().any()
    ]


def summarize_sites(
    history: pd.DataFrame, client_accuracy: Mapping[str, float]
) -> list[dict[str, Any]]:
    """Return each site's means over its used rounds in `history`, traffic and `client_accuracy`."""
    if history.empty:
        return []
    rows = []
    for site, rounds in history.groupby("site", sort=False):
        used = rounds[rounds["status"] == "used"]
        means = {name: used[name].mean() for name in ("share", "weight", "divergence", "seconds")}
        totals = {name: rounds[name].sum() for name in ("bytes_down", "bytes_up")}
        accuracy = client_accuracy.get(str(site))
        rows.append({"site": site, "rounds_used": len(used), "accuracy": accuracy} | means | totals)
    return rows


def group_rejected_replies(history: pd.DataFrame) -> list[tuple[str, str, list[int]]]:
    """Return the (site, reason, rounds) of the refusals in `history`, one per site and reason."""
    if history.empty:
        return []
    groups = history[history["status"] == "refused"].groupby(["site", "reason"], sort=False)
    return [(str(site), str(reason), rows["round"].tolist()) for (site, reason), rows in groups]


def _pivot_by_site_and_round(history: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    table = history.assign(value=values).pivot(index="site", columns="round", values="value")
    rounds = range(history["round"].min(), history["round"].max() + 1)
    return table.reindex(index=history["site"].unique(), columns=rounds)


def _plot_lines(table: pd.DataFrame, title: str) -> Chart:
    axes = create_round_axes(size=(3.6, 2.9))
    for values, colour in zip(table.to_numpy(), PALETTE, strict=False):
        axes.plot(table.columns, values, color=colour, linewidth=1.2, marker="o", markersize=2)
    names = (f"Site {site}" if site.isdigit() else site for site in table.index)
    return render_chart(axes, title, tuple(zip(names, PALETTE, strict=False)))


def _plot_heat_map(table: pd.DataFrame, title: str) -> Chart:
    values, width = table.to_numpy(float), 3.6
    axes = create_round_axes(size=(width, 1.4 + 0.125 * len(table)))
    limit, is_signed = np.nanmax(np.abs(values)) or 1, np.nanmin(values) < 0
    image = axes.imshow(
        values,
        cmap="coolwarm" if is_signed else "viridis",
        vmin=-limit if is_signed else 0,
        vmax=limit,
        aspect="auto",
        interpolation="none",
        extent=(int(table.columns[0]) - 0.5, int(table.columns[-1]) + 0.5, len(table) - 0.5, -0.5),
    )
    axes.grid(False)
    labels = [format_axis_label(site, _MAX_LABEL_LENGTH) for site in table.index]
    axes.set_yticks(range(len(table)), labels, parse_math=False, fontsize=7)
    axes.figure.subplots_adjust(left=(0.3 + 0.06 * max(map(len, labels))) / width, right=0.93)
    colour_bar = axes.figure.colorbar(image, location="top", fraction=0.04, pad=0.015, aspect=30)
    colour_bar.ax.tick_params(colors=GREY, labelsize=7)
    colour_bar.ax.locator_params(nbins=4)
    return render_chart(axes, title)
