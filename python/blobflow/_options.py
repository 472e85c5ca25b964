"""Each command's flags as typed keywords. `tests/test_options.py` compares them with `--help`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from difflib import get_close_matches
from typing import Literal, TypeAlias, TypedDict, TypeVar

from ._command import Path, Value

Size: TypeAlias = int | str
"""Bytes, or text such as `"1GiB"`."""
Time: TypeAlias = timedelta | str
"""A timedelta, or text such as `"30s"`."""
Names: TypeAlias = str | Sequence[str]
Paths: TypeAlias = Path | Sequence[Path]
Pairs: TypeAlias = Names | Mapping[str, Value]
"""A dict, or the flag's own text such as `"key=value"`."""
Detail: TypeAlias = Literal["size", "content-type", "sha256", "final-url", "exif", "phash"]
Layout: TypeAlias = Literal["webdataset", "parquet", "files"]


class CommonOptions(TypedDict, total=False):
    storage_option: Pairs | None
    verbose: bool | None
    quiet: bool | None


class TableOptions(CommonOptions, total=False):
    catalog: str | None
    single_writer: bool | None


class RunOptions(CommonOptions, total=False):
    checkpoint_interval: Time | None
    spill_dir: Paths | None
    metrics_addr: str | None


class FetchOptions(TypedDict, total=False):
    fetch: Pairs | None
    verify_hash: Pairs | None
    concurrency: int | None
    host_concurrency: int | None
    host_rate: float | None
    rate: float | None
    bandwidth: Size | None
    timeout: Time | None
    connect_timeout: Time | None
    idle_timeout: Time | None
    retries: int | None
    max_size: Size | None
    max_failure_ratio: float | None
    memory: Size | None
    spill_threshold: Size | None
    allow_files: Paths | None
    allow_bucket: Names | None
    fetch_storage_option: Pairs | None
    public_only: bool | None
    deny_hosts: Paths | None
    dns_server: Names | None
    user_agent: str | None
    header: Pairs | None
    ca_cert: Paths | None
    insecure: bool | None
    robots_tags: Names | None
    robots_txt: bool | None
    keep_encoding: bool | None


class ListOptions(TypedDict, total=False):
    columns: Names | None
    format: Literal["txt", "csv", "tsv", "json", "jsonl", "parquet", "webdataset", "files"] | None
    tsv_quotes: bool | None
    escape: str | None
    bad_records: Path | None


class InputOptions(ListOptions, total=False):
    follow: bool | None
    shard: str | None
    shard_by_host: bool | None
    select: Names | None
    where: str | None
    distinct: str | None
    skip_existing: str | None
    limit: int | None
    job: str | None
    state_dir: Path | None
    parallelism: int | None


class ImageOptions(TypedDict, total=False):
    images: bool | Names | None
    resize: int | None
    resize_mode: Literal["shortest", "longest", "crop", "pad"] | None
    upscale: bool | None
    encode: Literal["jpeg", "png", "webp", "same"] | None
    quality: int | None
    min_side: int | None
    max_aspect_ratio: float | None
    max_pixels: int | None
    blur_boxes: str | None
    details: Detail | Sequence[Detail] | None


class MediaOptions(TypedDict, total=False):
    expect: Pairs | None
    min_duration: Time | float | None
    max_duration: Time | float | None


class SampleOptions(TypedDict, total=False):
    key: str | None
    caption: str | None
    extension: str | None
    shard_samples: int | None
    shard_size: Size | None


class IngestOptions(
    TableOptions, RunOptions, FetchOptions, InputOptions, ImageOptions, MediaOptions, total=False
):
    """The flags of `blobflow ingest --help`."""

    null_on_missing: bool | None
    null_on_fetch_failure: bool | None
    add_columns: bool | None
    upkeep: bool | None
    staging: Literal["staged", "direct"] | None
    table_option: Pairs | None
    partition_by: Names | None
    partition_retention: Time | None
    partition_format: Literal["hour", "day", "month", "quarter", "year"] | None
    partition_time: str | None
    time_zone: str | None
    primary_key: Names | None
    row_kind: str | None
    kafka_option: Pairs | None
    kafka_registry: str | None
    kafka_registry_auth: Pairs | None
    kafka_start: str | None
    kafka_until_end: bool | None
    kafka_skip_deleted: bool | None


class DownloadOptions(
    RunOptions, FetchOptions, InputOptions, ImageOptions, MediaOptions, SampleOptions, total=False
):
    """The flags of `blobflow download --help`."""

    output_format: Layout | None
    retry_failed: bool | None


class RetryOptions(TableOptions, RunOptions, FetchOptions, total=False):
    """The flags of `blobflow retry --help`."""

    reason: Names | None


class VersionOptions(TableOptions, total=False):
    snapshot: int | None
    tag: str | None


class GetOptions(VersionOptions, total=False):
    """The flags of `blobflow get --help`."""

    select: str | None


class BudgetOptions(TypedDict, total=False):
    memory: Size | None
    spill_dir: Path | None


class BatchOptions(BudgetOptions, ImageOptions, total=False):
    select: Names | None
    where: str | None
    limit: int | None
    pixels: bool | None


class LoaderOptions(VersionOptions, BatchOptions, total=False):
    """The flags of `blobflow scan --help` that a loader does not set itself."""

    shuffle_block: int | None
    random_crop: bool | float | None
    random_flip: bool | None


class ComputeOptions(TableOptions, BatchOptions, total=False):
    """The flags of `blobflow scan --help` that choose rows and images, and those of the job."""

    version: str | int | None
    retry_failed: bool | None
    checkpoint_interval: Time | None
    max_failure_ratio: float | None
    shard: str | None


class UpdateOptions(TableOptions, ListOptions, BudgetOptions, total=False):
    """The flags of `blobflow update --help`."""

    on: Names | None
    select: Names | None
    add_columns: bool | None
    details: Detail | Sequence[Detail] | None
    images: bool | None
    column: str | None


class DedupeOptions(TableOptions, BudgetOptions, total=False):
    """The flags of `blobflow dedupe --help`."""

    near: int | None
    regroup: bool | None
    column: str | None


class DeleteOptions(TableOptions, total=False):
    """The flags of `blobflow delete --help`."""

    where: str | None
    dry_run: bool | None


class ScanOptions(LoaderOptions, total=False):
    """The flags of `blobflow scan --help`."""

    shuffle: int | None
    shard: str | None


class ExportOptions(VersionOptions, RunOptions, ImageOptions, SampleOptions, total=False):
    """The flags of `blobflow export --help`."""

    source: Path | None
    format: Layout | None
    columns: Names | None
    where: str | None
    distinct: str | None
    shuffle: int | None
    split: str | Mapping[str, float] | None
    split_by: str | None
    limit: int | None
    memory: Size | None


class CompactOptions(TableOptions, total=False):
    """The flags of `blobflow compact --help`."""

    blobs: bool | None
    dry_run: bool | None


class StatusOptions(TableOptions, total=False):
    state_dir: Paths | None


class ExpireOptions(TableOptions, total=False):
    """The flags of `blobflow expire --help`."""

    retain: Time | None
    keep: int | None
    dry_run: bool | None


class EraseOptions(TableOptions, total=False):
    """The flags of `blobflow erase --help`."""

    purge: bool | None
    lift: bool | None
    state_dir: Paths | None
    dry_run: bool | None


Function = TypeVar("Function", bound=Callable[..., object])


def with_keywords(options: type) -> Callable[[Function], Function]:
    """Spells `**options` out in a function's signature, for `help()` and a notebook's completion.

    Type checkers and editors get the same keywords from the `Unpack` annotation.
    """

    def spell_out(function: Function) -> Function:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in options.__annotations__.items()
        ]
        vars(function)["__signature__"] = signature.replace(parameters=named + keywords)
        return function

    return spell_out


def check_names(function: Callable[..., object], options: Mapping[str, object]) -> None:
    """For a function whose command has flags that are not for users."""
    known = list(inspect.signature(function).parameters)
    for name in options.keys() - known:
        guesses = "".join(f"; did you mean {it!r}?" for it in get_close_matches(name, known, 1))
        raise TypeError(f"{function.__name__}() has no option {name!r}{guesses}")
