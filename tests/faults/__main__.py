"""Runs a market through a seeded schedule of faults, and checks the four promises throughout."""

import argparse
import random
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.faults.checker import Checker
from tests.faults.cluster import Cluster
from tests.faults.leaks import wind_down
from tests.faults.run import Run


def main():
    parser = argparse.ArgumentParser(prog="make test-faults ARGS=", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--minutes", type=float, default=0, help="default: each fault once")
    parser.add_argument("--rounds", type=int, help="stop after this many, whatever the time")
    parser.add_argument("--keep-logs", action="store_true", help="even if all goes well")
    options = parser.parse_args()
    sys.setswitchinterval(0.001)  # The switch and the balancer are threads of this process.
    directory = Path(tempfile.mkdtemp(prefix="memtrade-faults-"))
    print(f"seed {options.seed}; logs go to {directory}", flush=True)
    with Cluster(directory, options.seed) as cluster, closing(Checker(cluster)) as checker:
        run = Run(checker)
        try:
            run.follow(options.seed, options.minutes, options.rounds)
            run.check_coverage(options.seed)
            checker.check_recovery()
            checker.say("winding down")
            wind_down(checker)
        finally:
            run.report()
            print(f'\nreplay: make test-faults ARGS="--seed {options.seed} --rounds {run.rounds}"')
    if not (checker.violations or options.keep_logs):
        shutil.rmtree(directory)
    return bool(checker.violations)


if __name__ == "__main__":
    sys.exit(main())
