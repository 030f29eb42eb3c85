"""Draws benchmark results as charts."""

import statistics
from pathlib import Path
from typing import Any

from benchmarks.timing import Result


def draw(results: list[Result], path: Path) -> None:
    """Plot quality against speed if any result has a quality, and otherwise the linear suite."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    if scored := [result for result in results if result.quality]:
        models = dict.fromkeys(result.group.partition(",")[0] for result in scored)
        figure.set_size_inches(3 + 3 * len(models), 4)
        for at, model in enumerate(models, 1):
            own = [result for result in scored if result.group.startswith(model)]
            _trade_off(figure.add_subplot(1, len(models), at), model, own)
    else:
        _linear(figure.subplots(), results)
    figure.savefig(path, dpi=110)


def _trade_off(axes: Any, model: str, results: list[Result]) -> None:
    """Plot one model's quality against its speed-up over the fastest dense int8 peer."""
    first = results[0]
    same = [each for each in results if (each.case, each.threads) == (first.case, first.threads)]
    joined = Result(model, first.case, {k: v for each in same for k, v in each.laps.items()})
    reference = next(peer for peer in joined.peers if "Q4" not in peer)
    for name, quality in first.quality.items():
        if name.endswith(" float32"):  # Its label would cover that of the default setting.
            continue
        point, is_ours = (joined.ratio(reference, name), quality), name in joined.ours
        axes.plot(*point, "o" if is_ours else "s", color="C0" if is_ours else "C1")
        label = name.removeprefix("asp ")
        offset = (5, -10 if is_ours else 3)  # asp's dense int8 lies beside its peer
        axes.annotate(label, point, xytext=offset, textcoords="offset points", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(0.25, 0.08)
    axes.yaxis.set_inverted(True)  # So that up is better.
    axes.set(xlabel=f"speed over {reference}", ylabel="perplexity")
    axes.set_title(f"{model}, {first.case}", fontsize=10)


def _linear(axes: Any, results: list[Result]) -> None:
    linear = [result for result in results if result.group.startswith("2:4 linear")]
    counts = sorted({result.tokens for result in linear})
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
