"""Time this checkout's asp against another checkout's, on the same benchmarks in the same run.

python tools/bench_against.py OTHER [SUITE ...]

OTHER needs its extension built: python setup.py build_ext --inplace. Each asp runs in a process of
its own, and the two take turns in short bursts. The dense peers are left out.
"""

import argparse
import collections
import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

_PAUSE, _FEWEST_ROUNDS = 0.02, 9  # The pause lets the other process's threads stop spinning.


def _work(checkout: Path, suites: list[str], pipe: Connection) -> None:
    pipe.recv()
    sys.path.insert(0, str(checkout))
    import torch
    from benchmarks import timing

    def race(contenders: timing.Contenders, seconds: float, **_: bool) -> dict[str, list[float]]:
        own = {name: run for name, run in contenders.items() if name.startswith("asp")}
        for run in [*own.values()] * 2:
            run()
        pipe.send(list(own))
        while name := pipe.recv():
            pipe.send(timing.burst(own[name]))
        return {name: [1.0] for name in contenders}

    timing.race, compile = race, torch.compile
    torch.compile = lambda model, **given: compile(model, **given) if "backend" in given else model
    import bench
    from benchmarks import peers

    peers.onnx_runtime = lambda module, inputs: module
    with timing.untuned():
        for suite in suites or bench.SUITES:
            for result in bench.SUITES[suite](timing.Settings(0, None)):
                pipe.send((result.group, result.case))
                pipe.recv()
    pipe.send(None)


def _advance(pipes: list[Connection]) -> object:
    """Let each process prepare its next case alone, so that no load disturbs its autotuner."""
    for pipe in pipes:
        pipe.send(None)
        message = pipe.recv()
    return message


def _take_turns(pipes: list[Connection], name: str, seconds: float) -> float:
    ratios, end = [], time.perf_counter() + seconds
    while len(ratios) < _FEWEST_ROUNDS or time.perf_counter() < end:
        times = [0.0, 0.0]
        for side in (0, 1) if len(ratios) % 2 else (1, 0):
            time.sleep(_PAUSE)
            pipes[side].send(name)
            times[side] = pipes[side].recv()
        ratios.append(times[1] / times[0])
    return statistics.median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("other", type=Path)
    parser.add_argument("suites", nargs="*", help="as for bench.py")
    parser.add_argument("--seconds", type=float, default=2, help="to time each case for, at least")
    options, context, pipes = parser.parse_args(), multiprocessing.get_context("spawn"), []
    if not any(options.other.glob("asp/_C*")):
        parser.error(f"{options.other} is no checkout of asp with its extension built")
    for checkout in (Path(__file__).resolve().parent.parent, options.other):
        ours, theirs = context.Pipe()
        context.Process(target=_work, args=(checkout, options.suites, theirs)).start()
        theirs.close()  # With this end closed, waiting for a crashed worker raises.
        pipes.append(ours)

    groups, timed = collections.defaultdict(list), collections.deque()
    while (message := _advance(pipes)) is not None:
        if isinstance(message, list):
            timed.append({name: _take_turns(pipes, name, options.seconds) for name in message})
            continue
        for name, ratio in timed.popleft().items():
            groups[f"{message[0]} ({name})"].append(ratio)
            print(
                f"{message[0]}: {message[1]} ({name}): {ratio:.2f}x the other's speed", flush=True
            )
    print("\nGeometric means")
    for group, ratios in groups.items():
        print(f"{group}: {statistics.geometric_mean(ratios):.3f}x, at least {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
