"""Sends damaged models through load and run, and reports each crash, hang or raw exception. Exits 1 if there is one.

A model that the default providers run although the reference kernels refuse it is shown too, but is no failure.

python tools/mutate.py --minutes 20 --suite backend --out findings
"""

import argparse
import collections
import itertools
import re
import sys
import time
from pathlib import Path
from random import Random

import onnx
from mutant_trial import attempt
from mutations import mutate

from refrt import _feeds
from refrt._files import write_atomically
from refrt._samples import digits
from refrt_conformance import folders
from refrt_conformance.fuzz.generate import generate
from refrt_conformance.suites import load_suites
from refrt_conformance.workers import Crashed, TimedOut, Worker

REPORTED = Path(__file__).resolve().parent.parent / "tests" / "data" / "reported-cases"
WALL_SECONDS = 300


def from_cases(cases):
    def draw(random):
        case = random.choice(cases)
        content = case.load()
        return case.name, content.model, content.data_sets[0].feeds

    return draw


def from_files(paths):
    models = [(path.name, onnx.load(path), _feeds.generate_feeds(path)) for path in paths]
    return lambda random: random.choice(models)


def random_graph(random):
    """Convolutions, attention and norms, in the arrangements that the JIT fuses."""
    number = random.randrange(400)
    trial = generate(0, number, max_nodes=6)
    return f"random graph {number}", trial.model, trial.feeds[0]


def sources(arguments):
    found = [from_files([digits.MODEL, *arguments.models]), from_cases(folders.load(REPORTED).cases), random_graph]
    for suite in arguments.suite:
        # The backend suite's other cases are full-size networks, which take too long.
        cases = [case for case in load_suites([suite]).cases if suite != "backend" or case.name.startswith("test_")]
        found += [from_cases(cases)] * 3
    return found


def outcome_of(worker, data, feeds):
    try:
        return worker.call(attempt, data, feeds)
    except (Crashed, TimedOut) as error:
        place = re.search(r'(\w+\.py)", line \d+ in (\S+)', str(error))
        return f"{str(error).splitlines()[0]} in {':'.join(place.groups()) if place else 'native code'}", str(error)


def keep(folder, data, feeds, report):
    write_atomically(folder / "model.onnx", data)
    write_atomically(folder / "report.txt", report)
    for position, (name, value) in enumerate(feeds.items()):
        _feeds.write_value(folder / "test_data_set_0" / f"input_{position}.pb", value, name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="small models of your own, to damage as well")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300, help="how many mutants to try")
    parser.add_argument("--minutes", type=float, help="try mutants for this long instead")
    parser.add_argument("--suite", action="append", default=[], choices=["backend", "cells"], help="its cases too")
    parser.add_argument("--out", type=Path, help="a folder for the first mutant of each kind of fault")
    arguments = parser.parse_args()
    draws, outcomes = sources(arguments), collections.Counter()
    end = time.monotonic() + 60 * (arguments.minutes or float("inf"))
    with Worker(WALL_SECONDS) as worker:
        for number in itertools.count() if arguments.minutes else range(arguments.count):
            random = Random(f"{arguments.seed}/{number}")
            name, model, feeds = random.choice(draws)(random)
            data, feeds, edits = mutate(random, model, feeds)
            outcome, details = outcome_of(worker, data, feeds)
            outcomes[outcome] += 1
            if details and outcomes[outcome] == 1:
                title = f"mutant {number} ({name}; {', '.join(edits)}): {outcome}"
                print(title, "" if arguments.out else f"\n{details}", flush=True)
                if arguments.out:
                    keep(arguments.out / str(number), data, feeds, f"{title}\n{details}\n")
            if time.monotonic() > end:
                break
    for outcome, count in outcomes.most_common():
        print(f"{count:8,} {outcome}")
    sys.exit(any(not outcome.startswith(("ran", "refused")) for outcome in outcomes))


if __name__ == "__main__":
    main()
