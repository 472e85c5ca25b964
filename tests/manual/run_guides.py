"""Runs the shell examples of README.md and docs/guides, and checks the manual's flags and links.

    .ci/with-s3 python tests/manual/run_guides.py BINARY [PAGE...] [--update]

It needs Pillow and pyarrow. Each page's `sh` blocks run in order, in a folder of its own with the
files of `samples.py`. `s3://my-bucket` stands for a folder in the test bucket. A block must
succeed, unless an HTML comment on the line above it says otherwise:

    <!-- fails -->            It must exit with 1.
    <!-- until stopped -->    It gets SIGTERM at the page's first snapshot, and must exit with 143.
    <!-- not run: REASON -->  Only its flags are checked.
    <!-- set-up -->           The same, because `.ci/run` runs it.
"""

import argparse
import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pages import README, ROOT, Block, all_pages, blocks, doctest_problems, link_problems
from samples import Origin, upload_lists, write_samples

BUCKET = "s3://my-bucket"
EXIT_CODES = {"": 0, "fails": 1, "until stopped": 128 + signal.SIGTERM}
TIMEOUT_SECONDS = 120


class BrokenExample(Exception):
    pass


@functools.cache
def known_flags(binary: Path, command: str) -> set[str]:
    shown = subprocess.run([binary, command, "--help"], capture_output=True, text=True).stdout
    return set(re.findall(r"(?:^ +(?:-\w, )?|alias: )(--[\w-]+)", shown, re.M))


def calls(block: Block) -> list[tuple[str, str]]:
    """Each blobflow command in the block, with its arguments."""
    if block.language == "yaml":
        return re.findall(r"command: \[blobflow, (\w+)\](.*)", block.code, re.S)
    code = block.code.replace("\\\n", " ") if block.language == "sh" else ""
    return re.findall(r"(?:^|\s)blobflow ([a-z]+)\b([^|#\n]*)", code)


def flag_problems(binary: Path) -> Iterator[str]:
    for block in (block for page in all_pages() for block in blocks(page)):
        for command, arguments in calls(block):
            known = known_flags(binary, command)
            if not known:
                yield f"{block.place}: blobflow has no command `{command}`"
            for flag in set(re.findall(r"\s(--[\w-]+)", arguments)) - known:
                yield f"{block.place}: `blobflow {command} --help` has no {flag}"


def is_run(block: Block) -> bool:
    return block.language == "sh" and not re.fullmatch(r"set-up|not run: .+", block.note)


def stop_after_first_commit(shell: subprocess.Popen[str], folder: Path) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while shell.poll() is None and time.monotonic() < deadline:
        # Unlike `rglob`, `os.walk` passes over a folder that vanishes meanwhile.
        if any("snapshot-1" in names for _, _, names in os.walk(folder)):
            os.killpg(shell.pid, signal.SIGTERM)
            return
        time.sleep(0.1)


def run_block(block: Block, folder: Path, bucket: str, environment: dict[str, str]) -> str:
    """Returns what the block printed: its standard output, or its error if it is meant to fail."""
    if block.note not in EXIT_CODES:
        raise BrokenExample(f"{block.place}: unknown comment `{block.note}`")
    # With a trap, the shell outlives SIGTERM and exits as its command does.
    script = "trap : TERM\n" + block.code.replace(BUCKET, bucket)
    with subprocess.Popen(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            if block.note == "until stopped":
                stop_after_first_commit(shell, folder)
            output, log = shell.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise BrokenExample(f"{block.place}: it did not end") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    if shell.returncode != EXIT_CODES[block.note]:
        raise BrokenExample(f"{block.place}: exit code {shell.returncode}\n{block.code}{log}")
    shown = log[max(log.find("error:"), 0) :] if block.note == "fails" else output
    return shown.replace(bucket, BUCKET).replace(f"{folder}/", "")


def check_for_open_clip(folder: Path) -> None:
    """open_clip silently drops each sample that lacks a `txt` or an image."""
    samples: dict[tuple[Path, str], set[str]] = defaultdict(set)
    for shard in folder.glob("*/*.tar"):
        with tarfile.open(shard) as archive:
            for name in archive.getnames():
                key, _, extension = name.partition(".")
                samples[shard, key].add(extension)
    images = {"jpg", "jpeg", "png", "webp"}
    if not samples or not all("txt" in fields and fields & images for fields in samples.values()):
        raise BrokenExample("img2dataset.md: open_clip would drop samples of these shards")


def run_page(page: Path, scratch: Path, update: bool) -> str | None:
    """Returns the page's first problem."""
    examples = list(filter(is_run, blocks(page)))
    if not examples:
        return None
    folder = scratch / page.stem
    folder.mkdir()
    bucket = f"{os.environ['BLOBFLOW_TEST_S3']}/{scratch.name}/{page.stem}"
    environment = os.environ | {"PATH": f"{scratch}/bin:{os.environ['PATH']}"}
    with Origin() as origin:
        try:
            write_samples(folder, origin)
            if any(BUCKET in block.code for block in examples):
                upload_lists(folder, bucket)
            outputs = [run_block(block, folder, bucket, environment) for block in examples]
            if page.stem == "img2dataset":
                check_for_open_clip(folder)
        except BrokenExample as problem:
            return str(problem)
        finally:
            origin.shutdown()
    if update:
        show_outputs(page, examples, outputs)
    return None


def show_outputs(page: Path, examples: list[Block], outputs: list[str]) -> None:
    text = page.read_text()
    for block, output in reversed(list(zip(examples, outputs, strict=True))):
        if block.output:
            start, end = block.output
            text = text[:start] + output + text[end:]
    page.write_text(text)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path)
    parser.add_argument("pages", type=Path, nargs="*", help="run only these")
    parser.add_argument(
        "--update", action="store_true", help="rewrite the output shown under each example"
    )
    arguments = parser.parse_args()
    if "BLOBFLOW_TEST_S3" not in os.environ:
        parser.error("run this under .ci/with-s3")
    binary = arguments.binary.resolve(strict=True)
    guides = [README, *sorted((ROOT / "docs/guides").glob("*.md"))]
    guides = [page.resolve() for page in arguments.pages] or guides

    problems = [*link_problems(), *doctest_problems(), *flag_problems(binary)]
    # The examples mostly wait.
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(6) as pool:
        scratch = Path(temporary).resolve()
        (scratch / "bin").mkdir()
        (scratch / "bin/blobflow").symlink_to(binary)
        run = functools.partial(run_page, scratch=scratch, update=arguments.update)
        problems += filter(None, pool.map(run, guides))

    for problem in problems:
        print(problem, file=sys.stderr)
    examples = [block for page in guides for block in blocks(page) if block.language == "sh"]
    skipped = sum(not is_run(block) for block in examples)
    print(f"{len(examples)} examples, {skipped} of them not run: {len(problems)} problems")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
