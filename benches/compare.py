"""Runs blobflow, Daft and img2dataset on the same lists, checks each output, and prints a table."""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import measure
import workloads
from measure import Cost
from peers import PEERS, Peer, Settings, tar_samples
from tables import blobs_by_id
from workloads import Workload

# Takes the workload, its list and a path for the output.
Contestant = Callable[[Workload, Path, Path], Cost]
MIB = 2**20


def blobflow(binary: Path, work: Workload, urls: Path, output: Path) -> Cost:
    cost = measure.run(measure.ingest(binary, urls, output))
    work.check(blobs_by_id(output))
    return cost


def download(binary: Path, work: Workload, urls: Path, output: Path) -> Cost:
    cost = measure.run([binary, "download", urls, "--output", output, "--extension", "jpg"])
    work.check(tar_samples(output))
    return cost


def run_peer(peer: Peer, settings: Settings, work: Workload, urls: Path, output: Path) -> Cost:
    cost = peer.run(urls, output, settings)
    work.check(peer.rows(output))
    return cost


def discard(program: Path, work: Workload, _: Path, output: Path) -> Cost:
    output.write_text("\n".join(work.urls))
    return measure.run([program, output])


def curl(work: Workload, _: Path, output: Path) -> Cost:
    output.write_text("".join(f'url = "{url}"\noutput = /dev/null\n' for url in work.urls))
    return measure.run(["curl", "--silent", "--fail", "--parallel", "--config", output])


def write(work: Workload, _: Path, output: Path, *, hints: bool = False) -> Cost:
    """With `hints` it starts writeback and frees pages as it goes, like blobflow."""
    os.sync()
    piece, start = os.urandom(MIB), time.monotonic()
    with open(output, "wb", buffering=0) as file:
        for end in range(MIB, sum(work.sizes) + 1, MIB):
            file.write(piece)
            if hints and end % (4 * MIB) == 0:
                recent = min(end, 36 * MIB)
                os.posix_fadvise(file.fileno(), end - recent, recent, os.POSIX_FADV_DONTNEED)
    os.sync()
    return Cost(time.monotonic() - start, 0, 0)


def contestants(workload: str, binary: Path, discarder: Path) -> dict[str, Contestant]:
    everyone: dict[str, Contestant] = {"blobflow": partial(blobflow, binary)}
    everyone["download"] = partial(download, binary)
    for peer in PEERS:
        if workload in peer.candidates:
            everyone[peer.name] = partial(run_peer, peer, peer.candidates[workload][0])
    if workload in ("small", "images", "large"):
        everyone["discard"] = partial(discard, discarder)
        everyone |= {"write": write, "hinted_write": partial(write, hints=True)}
    if workload == "images":
        everyone["curl"] = curl
    return everyone


def run_once(contestant: Contestant, work: Workload) -> Cost:
    # An untimed run of two rows brings the program itself into the page cache.
    for rows in (Workload(work.name, work.urls[:2], work.sizes[:2], work.crcs[:2]), work):
        rows.warm()
        with measure.scratch() as folder:
            cost = contestant(rows, rows.write_list(folder), folder / "output")
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("discard", type=Path, help="the built benches/discard.rs")
    parser.add_argument("--workloads", nargs="+", default=workloads.NAMES, choices=workloads.NAMES)
    parser.add_argument("--only", nargs="+", help="contestants to run")
    parser.add_argument("--against", nargs="+", type=Path, default=[], help="other builds to run")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    print("| Workload | Contestant | Wall s | Range | CPU s | Peak MiB | Wall / blobflow's |")
    print("|---|---|---|---|---|---|---|")
    with workloads.origin():
        for work in map(workloads.make, options.workloads):
            everyone = contestants(work.name, options.binary, options.discard)
            everyone |= {build.name: partial(blobflow, build) for build in options.against}
            costs: dict[str, list[Cost]] = {
                name: [] for name in everyone if not options.only or name in options.only
            }
            for name in [*costs] * options.runs:
                costs[name].append(run_once(everyone[name], work))
            for name, runs in costs.items():
                cost, times = measure.median(runs), sorted(run.seconds for run in runs)
                ratio = cost.seconds / measure.median(costs.get("blobflow", runs)).seconds
                wall = f"{cost.seconds:.1f} | {times[0]:.1f} to {times[-1]:.1f}"
                use = f"{cost.cpu_seconds:.1f} | {cost.peak_mib:.0f}" if cost.cpu_seconds else "|"
                print(f"| {work.name} | {name} | {wall} | {use} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
