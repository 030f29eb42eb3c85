"""Time asp against the fastest dense way to do the same work. docs/performance.md has the method.

python tools/bench.py [SUITE ...] [--threads 1 2] [--data DIR] [--json FILE] [--plot FILE]
"""

import argparse
import dataclasses
import functools
import json
from pathlib import Path

import torch
from benchmarks import (
    applications,
    checkpoints,
    generation,
    int8,
    layers,
    machine,
    models,
    overheads,
    plot,
    pruning,
    serving,
    sparser,
    tasks,
    training,
)
from benchmarks.timing import Result, Settings, geometric_means, untuned

SUITES = {
    "masks": pruning.masks,
    "step": pruning.optimizer_step,
    "policy": pruning.idle_policy,
    "linear": layers.linear,
    "patterns": layers.patterns,
    "sparser": sparser.inference,
    "convolution": layers.convolution,
    "small": layers.small,
    "scaling": layers.scaling,
    "call": overheads.call,
    "bookkeeping": overheads.bookkeeping,
    "optimizer-hook": overheads.optimizer_hook,
    "distilbert": models.distilbert,
    "smollm": models.smollm,
    "resnet": models.resnet,
    "training": training.mlp,
    "sparser-training": sparser.training,
    "fine-tuning": models.fine_tuning,
    "checkpoints": checkpoints.checkpoints,
    "checksums": checkpoints.checksums,
}
# These race other libraries, which `make bench-int8`, `bench-export` and `bench-serve` install.
INT8_SUITES = {
    "int8": int8.linear,
    "int8-distilbert": int8.distilbert,
    "int8-resnet": int8.resnet,
    "int8-scaling": int8.scaling,
    "export-generate": generation.generate,
    "export-large": generation.generate_large,
    "export-float": generation.generate_float,
    "export-request": serving.request,
    "export-budgets": generation.generate_in_budget,
    "export-start": serving.start_up,
    **{f"export-{name}": functools.partial(tasks.run, name) for name in tasks.TASKS},
    "serve-encode": applications.encode,
    "serve-padding": applications.padding,
    "serve-embeddings": applications.embeddings,
    "serve-chats": applications.chats,
}
ALL_SUITES = SUITES | INT8_SUITES
_DRAWN = ("linear", "export-generate", "export-budgets")
_SCORED = (*_DRAWN[1:], *(f"export-{name}" for name in tasks.TASKS))
_SCORED += tuple(name for name in INT8_SUITES if name.startswith("serve-"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "suites",
        nargs="*",
        help=f"of {', '.join(ALL_SUITES)}; by default, all but int8's, export's and serve's",
    )
    parser.add_argument(
        "--threads", type=int, nargs="+", default=sorted({1, torch.get_num_threads()})
    )
    parser.add_argument("--seconds", type=float, default=2, help="to time each case for, at least")
    parser.add_argument(
        "--data", type=Path, help="a folder with sst2/ and wikitext-2/, for real text"
    )
    parser.add_argument("--keep", type=Path, help="a folder to keep calibrated models in")
    parser.add_argument("--json", type=Path, help="write every result here")
    parser.add_argument("--plot", type=Path, help=f"draw {' or '.join(_DRAWN)} here")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(ALL_SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}; choose among {', '.join(ALL_SUITES)}")
    if options.plot and options.suites and not set(_DRAWN) & set(options.suites):
        parser.error(f"--plot draws {' or '.join(_DRAWN)}, so run that too")
    if options.data and not any(options.data.glob("sst2/*.tsv")):
        parser.error(f"--data: no sst2/*.tsv in {options.data}")
    if not options.data and (scored := set(_SCORED) & set(options.suites)):
        parser.error(f"{min(scored)} runs on real text, so it needs --data")

    print(machine.describe())
    results: list[Result] = []
    for threads in options.threads:
        torch.set_num_threads(threads)
        limits = machine.measure_limits()
        print(f"\n{threads} thread(s): {limits}", flush=True)
        for suite in options.suites or SUITES:
            for result in ALL_SUITES[suite](Settings(options.seconds, options.data, options.keep)):
                results.append(result)
                print(result.describe(limits), flush=True)
                if options.json:
                    options.json.write_text(json.dumps(list(map(dataclasses.asdict, results))))
    print("\nGeometric means", *geometric_means(results), sep="\n")
    if options.plot:
        plot.draw(results, options.plot)


if __name__ == "__main__":
    with untuned():
        main()
