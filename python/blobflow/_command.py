"""Turns a call's arguments into a command line."""

import fcntl
import numbers
import os
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from importlib import metadata
from typing import Any, TypeAlias

Path: TypeAlias = str | os.PathLike[str]
Value: TypeAlias = Path | bool | int | float | timedelta
Option: TypeAlias = Value | Sequence[Value] | Mapping[str, Value] | None
"""The value of one of the command's flags."""

# Left out, these follow the dataset or the list, so False has to be said.
_THREE_WAY = {
    "null_on_missing",
    "null_on_fetch_failure",
    "public_only",
    "robots_txt",
    "keep_encoding",
    "tsv_quotes",
}
# These take one value with commas, and cannot be repeated.
_JOINED = {"robots_tags", "split"}
_PIPE_BYTES = 1 << 20
_COLUMN_PAIRS = {"expect", "fetch", "verify_hash"}
_RESERVED = {"driver", "help", "json", "parent"}
_SHOWN = ("--table=", "--job=", "--shard=", "--driver=", "--parent=")
_DESTINATION = ("--catalog=", "--warehouse=", "--table=", "--output=", "--job=", "--shard=")


@dataclass(frozen=True)
class Command:
    """The arguments of one `blobflow` command. Flags may hold secrets, so its repr shows none."""

    name: str
    inputs: tuple[str, ...] = field(repr=False)
    flags: tuple[str, ...] = field(repr=False)

    @classmethod
    def of(
        cls, name: str, inputs: Iterable[Path | None], options: Mapping[str, object]
    ) -> "Command":
        flags = tuple(flag for key, value in options.items() for flag in _flags(name, key, value))
        return cls(name, (), flags).with_inputs(it for it in inputs if it is not None)

    def with_inputs(self, inputs: Iterable[Path]) -> "Command":
        return replace(self, inputs=tuple(os.fspath(path) for path in inputs))

    def with_flag(self, flag: str) -> "Command":
        return replace(self, flags=(*self.flags, flag))

    def with_default_job(self, job: str) -> "Command":
        """Names the job unless the caller has. A download needs no name: its folder is its job."""
        is_named = self.name == "download" or any(it.startswith("--job=") for it in self.flags)
        return self if is_named else self.with_flag(f"--job={job}")

    def destination(self) -> str:
        """Text that differs between any two jobs which can run at once."""
        places = sorted(flag for flag in self.flags if flag.startswith(_DESTINATION))
        return "\0".join([os.getcwd(), *places])

    def start(
        self, cwd: str | None = None, *, new_session: bool = False
    ) -> "subprocess.Popen[str]":
        """Starts the command, which reports in JSON."""
        text = {"encoding": "utf-8", "errors": "replace"}
        return self._start(["--json"], cwd=cwd, start_new_session=new_session, **text)

    def start_piped(self, cwd: str | None, shared: Sequence[int] = ()) -> "subprocess.Popen[bytes]":
        """Starts the command in a session of its own, to read many bytes from it."""
        process = self._start([], cwd=cwd, start_new_session=True, pass_fds=shared)
        # A smaller pipe is only slower.
        with suppress(OSError):
            fcntl.fcntl(process.stdout or -1, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        return process

    def _start(self, first: list[str], **settings: Any) -> "subprocess.Popen[Any]":
        """The arguments go through a pipe, because any user can read a command line. Only those
        that tell processes apart stay there."""
        shown = [flag for flag in self.flags if flag.startswith(_SHOWN)]
        # To the command a lone dash is standard input, even after `--`.
        inputs = ["./-" if path == "-" else path for path in self.inputs]
        piped = [*(flag for flag in self.flags if flag not in shown), "--", *inputs]
        if any("\0" in argument for argument in piped):
            raise ValueError("an option or an input holds a NUL character")
        content = b"".join(os.fsencode(argument) + b"\0" for argument in piped)
        reading, writing = os.pipe()
        with suppress(BrokenPipeError), open(writing, "wb") as pipe:
            with open(reading, "rb") as stdin:
                process = subprocess.Popen(
                    [_executable(), self.name, *first, *shown, f"--piped-arguments={len(piped)}"],
                    stdin=stdin,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    **settings,
                )
            pipe.write(content)
        return process


def _flags(command: str, name: str, value: object) -> Iterator[str]:
    if name in _RESERVED or not name.isidentifier():
        raise TypeError(f"{name!r} is not an option of {command}()")
    flag = "--" + name.replace("_", "-")
    if value is None or (value is False and name not in _THREE_WAY):
        return
    if value is True:
        yield flag
    elif isinstance(value, Mapping | Sequence) and not isinstance(value, str | bytes):
        if isinstance(value, Mapping):
            separator = ":" if name in _COLUMN_PAIRS else "="
            items = [f"{key}{separator}{_text(name, item)}" for key, item in value.items()]
        else:
            items = [_text(name, item) for item in value]
        yield from (f"{flag}={item}" for item in ([",".join(items)] if name in _JOINED else items))
    else:
        yield f"{flag}={_text(name, value)}"


def _text(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, timedelta):
        return f"{value // timedelta(microseconds=1)}us"
    if isinstance(value, numbers.Real):
        return str(value)
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    raise TypeError(
        f"{name} takes text, paths, numbers, booleans or timedeltas, not {type(value).__name__}"
    )


@cache
def _executable() -> str:
    """This wheel's own command, whatever is on the PATH."""
    for file in metadata.files("blobflow") or []:
        if file.name == "blobflow":
            return str(file.locate())
    raise FileNotFoundError("the blobflow package lacks its command; install it again with pip")
