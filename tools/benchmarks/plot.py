"""The linear suite as a picture."""

import statistics
from pathlib import Path

from benchmarks.timing import Result


def draw(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    linear = [result for result in results if result.group.startswith("2:4 linear")]
    counts = sorted({result.tokens for result in linear})
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for threads in sorted({result.threads for result in linear}):
        ratios = [
            [each.ratio() for each in linear if (each.threads, each.tokens) == (threads, count)]
            for count in counts
        ]
        axes.plot(
            counts, list(map(statistics.geometric_mean, ratios)), "o-", label=f"{threads} thread(s)"
        )
        axes.fill_between(counts, list(map(min, ratios)), list(map(max, ratios)), alpha=0.15)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, map(str, counts))
    axes.set(xlabel="tokens", ylabel="speed-up over the fastest dense peer", ylim=(0, None))
    axes.set_title("2:4 linear in float32: geometric mean and range over the shapes")
    axes.legend()
    figure.savefig(path, dpi=110)
