"""Turns rows that are in memory into a list file, since the command reads only files.

The file is named after its content. It stays in the user's cache until its job has finished, so
that a resumed job reads the very bytes that it began, whichever pyarrow is installed by then.
"""

import hashlib
import json
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Protocol, TypeAlias

from ._command import Command, Path
from ._results import IngestError


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


Inputs: TypeAlias = Path | Iterable[Path | None] | ArrowStream
"""List files, folders or globs; or the rows themselves, as URLs, a frame or an Arrow stream."""


@dataclass(frozen=True)
class Rows:
    """The content of a list file."""

    file: IO[bytes]
    digest: str
    extension: str

    def name_job(self, command: Command) -> Command:
        """Equal frames can give different Parquet files, which only a job's name shows alike."""
        is_frame = self.extension == "parquet"
        return command.with_default_job(f"rows-{self.digest}") if is_frame else command

    @contextmanager
    def as_file(self) -> Iterator[str]:
        """A copy with a name, for a command that keeps no place in it."""
        with _cache() as folder:
            copy = tempfile.NamedTemporaryFile(dir=folder, suffix=f".{self.extension}")  # noqa: SIM115
        with copy:
            with _cache():
                self.file.seek(0)
                shutil.copyfileobj(self.file, copy)
                copy.flush()
            yield copy.name

    def keep_for(self, owner: str) -> pathlib.Path:
        """Stores the list, unless an earlier run has. Each `owner` gets a copy of its own."""
        tag = hashlib.sha256(os.fsencode(owner)).hexdigest()[:16]
        with _cache() as folder:
            path = folder / f"rows-{self.digest}-{tag}.{self.extension}"
            if not path.exists():
                draft = path.with_suffix(f".{os.getpid()}.tmp")
                try:
                    with draft.open("wb") as copy:
                        self.file.seek(0)
                        shutil.copyfileobj(self.file, copy)
                        copy.flush()
                        os.fsync(copy.fileno())
                    draft.replace(path)
                finally:
                    draft.unlink(missing_ok=True)
        return path


@contextmanager
def open_inputs(inputs: Inputs) -> Iterator[Rows | list[Path]]:
    """Gives the rows that `inputs` holds, or else the lists that it names."""
    if isinstance(inputs, str | os.PathLike):
        yield [inputs]
        return
    is_frame = hasattr(inputs, "__arrow_c_stream__") or hasattr(inputs, "iloc")
    items = [] if is_frame else _items(inputs)
    if not is_frame and not any(map(_is_web_url, items)):
        yield [_path(item) for item in items]
        return
    with _cache() as folder:
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    with file:
        if is_frame:
            yield Rows(file, _write_frame(inputs, file)[:32], "parquet")
        else:
            yield Rows(file, _write_urls(items, file)[:32], "jsonl")


@contextmanager
def values_file(
    column: str | None, values: Path | Iterable[object] | None
) -> Iterator[Path | None]:
    """Gives the list that `values` names, or else one that holds them."""
    if values is None or isinstance(values, str | os.PathLike):
        yield values
        return
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl", encoding="utf-8") as file:
        texts = (str(value) for value in values if value is not None)
        file.writelines(json.dumps({column: text}) + "\n" for text in texts)
        file.flush()
        yield file.name


def _items(inputs: object) -> list[object]:
    if isinstance(inputs, Mapping | bytes) or not isinstance(inputs, Iterable):
        raise _unusable(type(inputs).__name__)
    # A set's order differs from process to process, and the same content must resume.
    return sorted(inputs, key=str) if isinstance(inputs, set | frozenset) else list(inputs)


def _is_web_url(item: object) -> bool:
    return isinstance(item, str) and item.lstrip()[:8].lower().startswith(("http://", "https://"))


def _path(item: object) -> Path:
    if isinstance(item, str | os.PathLike):
        return item
    raise _unusable(f"a list of {type(item).__name__}")


def _unusable(what: str) -> TypeError:
    return TypeError(
        f"inputs must be paths, http(s) URLs, a DataFrame or an Arrow stream, not {what}"
    )


def _write_urls(urls: list[object], file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    for url in urls:
        # pandas gives NaN for an empty cell.
        is_empty = url is None or (isinstance(url, float) and url != url)
        if not is_empty and not isinstance(url, str):
            raise TypeError(f"a list of URLs must hold text or None, not {type(url).__name__}")
        line = json.dumps({"url": None if is_empty else url}).encode() + b"\n"
        digest.update(line)
        file.write(line)
    return digest.hexdigest()


def _write_frame(frame: object, file: IO[bytes]) -> str:
    # Importing pyarrow is slow.
    from ._arrow import write_parquet

    return write_parquet(frame, file)


@contextmanager
def _cache() -> Iterator[pathlib.Path]:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = pathlib.Path(root, "blobflow", "lists").absolute()
    try:
        # Private, because URLs may hold tokens.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise IngestError(
            f"cannot keep the rows in {folder}: {error.strerror}; set XDG_CACHE_HOME to a "
            "writable folder"
        ) from error
