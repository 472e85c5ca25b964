"""Turns a call's arguments into a command line."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from importlib import metadata
from typing import TypeAlias

Path: TypeAlias = str | os.PathLike[str]
Inputs: TypeAlias = Path | Sequence[Path]
"""List files, folders or globs."""
Value: TypeAlias = Path | bool | int | float | timedelta
Option: TypeAlias = Value | Sequence[Value] | Mapping[str, Value] | None
"""The value of one of the command's flags."""

# Left out, these follow the table's option, so False has to be said.
_THREE_WAY = {"null_on_missing", "null_on_fetch_failure"}
_COLUMN_PAIRS = {"fetch", "verify_hash"}
_RESERVED = {"driver", "help", "json", "resubmit"}


@dataclass(frozen=True)
class Command:
    """The arguments of `blobflow ingest`. Flags may hold secrets, so its repr shows none."""

    inputs: tuple[str, ...] = field(repr=False)
    flags: tuple[str, ...] = field(repr=False)

    @classmethod
    def of(cls, inputs: Inputs, options: Mapping[str, Option]) -> "Command":
        paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        return cls(
            tuple(os.fspath(path) for path in paths),
            tuple(flag for name, value in options.items() for flag in _flags(name, value)),
        )

    def with_flag(self, flag: str) -> "Command":
        return Command(self.inputs, (*self.flags, flag))

    def argv(self) -> list[str]:
        """The command line for a child of this process."""
        # To the command a lone dash is standard input, even after `--`.
        inputs = ["./-" if path == "-" else path for path in self.inputs]
        driver = f"--driver={os.getpid()}"
        return [_executable(), "ingest", "--json", driver, *self.flags, "--", *inputs]


def _flags(name: str, value: Option) -> Iterator[str]:
    if name in _RESERVED or not name.isidentifier():
        raise TypeError(f"{name!r} is not an option of ingest()")
    flag = "--" + name.replace("_", "-")
    if value is None or (value is False and name not in _THREE_WAY):
        return
    if value is True:
        yield flag
    elif isinstance(value, Mapping):
        separator = ":" if name in _COLUMN_PAIRS else "="
        yield from (f"{flag}={key}{separator}{_text(name, item)}" for key, item in value.items())
    elif isinstance(value, Sequence) and not isinstance(value, str | bytes):
        yield from (f"{flag}={_text(name, item)}" for item in value)
    else:
        yield f"{flag}={_text(name, value)}"


def _text(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, timedelta):
        return f"{value // timedelta(microseconds=1)}us"
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    raise TypeError(
        f"{name} takes text, paths, numbers, booleans or timedeltas, not {type(value).__name__}"
    )


def _executable() -> str:
    """This wheel's own command, whatever is on the PATH."""
    for file in metadata.files("blobflow") or []:
        if file.name == "blobflow":
            return str(file.locate())
    raise FileNotFoundError("the blobflow package lacks its command; install it again with pip")
