"""Checks the manual's Rust programs as a user builds them: from a crate outside this workspace.

    python tests/manual/check_programs.py

That crate has the README's dependencies and no others, and none of this workspace's patches. It
also checks what each feature builds alone.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from pages import README, ROOT, all_pages, blocks

MOST_PLAIN_PACKAGES = 80
MANIFEST = """\
[package]
name = "manual"
edition = "2024"

[profile.dev]
debug = false

"""
# Each is a mistake that users make, and a word of the remedy that the compiler must show.
MISTAKES = {
    "into_batches": 'fn _f(s: Stream<u64>, sink: BlobSink) { s.sink("t", sink) }',
    "chunks": 'fn _f(s: Stream<RecordBatch>) { let _ = s.map_async("m", 1, async |it| Ok(it)); }',
}


def cargo(crate: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    target = {"CARGO_TARGET_DIR": os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target"))}
    return subprocess.run(
        ["cargo", *arguments], cwd=crate, env=os.environ | target, capture_output=True, text=True
    )


def output_of(crate: Path, *arguments: str) -> str:
    done = cargo(crate, *arguments)
    if done.returncode != 0 or "\nwarning" in done.stderr:
        sys.exit(f"cargo {' '.join(arguments)}:\n{done.stderr}")
    return done.stdout


def as_program(code: str) -> str:
    """Shows the hidden lines and adds a `main`, as rustdoc does."""
    code = re.sub(r"^[ ]*#( |$)", "", code, flags=re.M)
    return "#![allow(unused)]\n" + (code if "fn main" in code else f"fn main() {{\n{code}}}\n")


def write_crate(crate: Path, dependencies: str) -> Path:
    (programs := crate / "src/bin").mkdir(parents=True)
    (crate / "Cargo.toml").write_text(MANIFEST + dependencies.replace("../blobflow", str(ROOT)))
    # The same versions as this workspace's, so that a new release of a library fails no check.
    shutil.copy(ROOT / "Cargo.lock", crate)
    return programs


def check_programs(crate: Path) -> None:
    dependencies = next(it.code for it in blocks(README) if it.language == "toml")
    programs = write_crate(crate, dependencies)
    found = [it for page in all_pages() for it in blocks(page) if it.language.startswith("rust")]
    for block in found:
        name = re.sub(r"\W", "_", block.place.lower())
        (programs / f"{name}.rs").write_text(as_program(block.code))
    check = ("check", "--features", "blobflow/disk-state,blobflow/kafka,blobflow/testing")
    output_of(crate, *check, "--bins")
    print(f"{len(found)} programs compile")
    for remedy, mistake in MISTAKES.items():
        (programs / "mistake.rs").write_text(as_program(f"use blobflow::prelude::*;\n{mistake}"))
        if f"`{remedy}`" not in (said := cargo(crate, *check, "--bin", "mistake").stderr):
            sys.exit(f"the compiler does not suggest {remedy}:\n{said}")


def packages_with(crate: Path, features: list[str]) -> set[str]:
    options = f"path = '../blobflow', default-features = false, features = {features}"
    programs = write_crate(crate, f"[dependencies]\nblobflow = {{ {options} }}\n")
    (programs / "user.rs").write_text(as_program("use blobflow::prelude::*;\n"))
    output_of(crate, "check")
    tree = output_of(crate, "tree", "--prefix", "none", "--edges", "normal,build")
    packages = {" ".join(line.split()[:2]) for line in tree.splitlines()[1:]}
    print(f"{len(packages)} packages with the features {features}")
    return packages


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if len(packages_with(scratch / "plain", [])) > MOST_PLAIN_PACKAGES:
            sys.exit(f"with no features, blobflow must need at most {MOST_PLAIN_PACKAGES} packages")
        if any("paimon" in it for it in packages_with(scratch / "shards", ["shards"])):
            sys.exit("the feature `shards` must need no Paimon")
        packages_with(scratch / "table", ["table"])
        check_programs(scratch / "manual")


if __name__ == "__main__":
    main()
