"""Runs each peer once on each of its candidate settings, to find those that it is compared on."""

import argparse
from functools import partial

import workloads
from compare import run_once, run_peer
from peers import PEERS


def main() -> None:
    names = [peer.name for peer in PEERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=workloads.NAMES, choices=workloads.NAMES)
    parser.add_argument("--only", nargs="+", default=names, choices=names)
    options = parser.parse_args()
    with workloads.origin():
        for work in map(workloads.make, options.workloads):
            for peer in (peer for peer in PEERS if peer.name in options.only):
                for settings in peer.candidates.get(work.name, []):
                    cost = run_once(partial(run_peer, peer, settings), work)
                    knobs = dict(zip(peer.knobs, settings, strict=True))
                    print(f"{work.name}, {peer.name}, {knobs}: {cost.seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
