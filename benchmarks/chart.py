"""Draws docs/performance.png from the latest results of `benchmarks.matrix`."""

import json

from matplotlib.figure import Figure

from benchmarks.measure import parser_for

SERIES = {
    "peer_seconds": ("peer", "#b0b0b0"),
    "seconds": ("dist-convert", "#1f6fb2"),
    "copy_seconds": ("cp + sync", "#e0a030"),
}


def main():
    lines = (parser_for(__doc__).parse_args().work / "matrix.jsonl").read_text().splitlines()
    latest = {row["case"]: row for row in map(json.loads, lines)}
    rows = [row for row in latest.values() if row["peer_seconds"] and row["case"].startswith(("1.7B", "8B"))]
    figure = Figure((9, 1 + 0.6 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for position, (key, (label, colour)) in enumerate(SERIES.items()):
        places = [index + 0.27 * (position - 1) for index in range(len(rows))]
        axes.bar_label(
            axes.barh(places, [row[key] for row in rows], 0.26, label=label, color=colour),
            fmt="%.1f",
            padding=2,
            size=8,
        )
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("seconds, as a whole process")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig("docs/performance.png", dpi=110)


if __name__ == "__main__":
    main()
