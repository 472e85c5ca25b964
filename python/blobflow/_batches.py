"""Reads batches from the command. Its side of this is `src/cli/output/batches.rs`."""

import ctypes
import json
import mmap
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ._pipe import Pipe

Batch = dict[str, Any]
_RING_BYTES = 12 << 20
_CLOSE_ON_EXEC = 1


def read_line(pipe: Pipe) -> Any:
    line = pipe.output.readline()
    if not line.endswith(b"\n"):
        raise pipe.cut_short()
    return json.loads(line)


def side_of(options: Mapping[str, Any]) -> int | None:
    """The side of all pixels that these options give, if they are squares."""
    is_square = options.get("resize_mode") in (None, "crop", "pad") or options.get("random_crop")
    return int(options["resize"]) if is_square and options.get("resize") else None


class Ring:
    """The memory into which the command writes. Its side of this is `src/cli/output/ring.rs`."""

    def __init__(self) -> None:
        # Conda's Python lacks `os.memfd_create`.
        file = ctypes.CDLL(None, use_errno=True).memfd_create(b"blobflow", _CLOSE_ON_EXEC)
        if file < 0:
            raise OSError(ctypes.get_errno(), "cannot make memory to share with blobflow")
        os.ftruncate(file, _RING_BYTES)
        self.memory = mmap.mmap(file, _RING_BYTES, prot=mmap.PROT_READ)
        freed, self._freeing = os.pipe()
        self.shared = (file, freed)
        self.paths = [f"/dev/fd/{number}" for number in self.shared]

    def free_slot(self) -> None:
        os.write(self._freeing, b"\0")

    def __enter__(self) -> "Ring":
        return self

    def __exit__(self, *_: object) -> None:
        # The memory goes with its last view, which a traceback may hold.
        for number in (*self.shared, self._freeing):
            os.close(number)


class Batches:
    """Gives each batch, what the command says at its end, and its rows that failed."""

    def __init__(self, pipe: Pipe, ring: Ring, most_rows: int, side: int | None) -> None:
        """`side` is given if all pixels are squares of that side."""
        # The command lists the rows meanwhile.
        import pyarrow

        self._open_stream, self._is_integer = pyarrow.ipc.open_stream, pyarrow.types.is_integer
        self._pipe, self._most_rows, self._side = pipe, most_rows, side
        self._ring = ring
        # Where the current step's data is.
        self._data: Any = pipe.output
        about = read_line(pipe)
        self.rows: int = about["rows"]
        self.count: int = about["batches"]
        self._blobs, self._pixels = about["blobs"], about["pixels"]

    def __iter__(self) -> Iterator[tuple[Batch, Any, list[str]]]:
        batch: Batch = {}
        rows, failures = 0, []
        while (step := read_line(self._pipe)) is not None:
            self._data = self._pipe.output if step["at"] is None else self._ring.memory
            self._ring.memory.seek(step["at"] or 0)
            sizes = self._open_stream(self._read(step["arrow"])).read_next_batch()
            columns = sizes.to_pydict()
            for name, values in columns.items():
                if name not in self._blobs:
                    batch.setdefault(name, []).extend(values)
                elif not self._is_integer(sizes.schema.field(name).type):
                    batch.setdefault(name, []).extend(self._collections(name, columns))
                elif name not in self._pixels:
                    batch.setdefault(name, []).extend(self._bodies(values))
                elif self._side is None:
                    images = map(self._image, columns[f"{name}_height"], columns[f"{name}_width"])
                    batch.setdefault(name, []).extend(images)
                else:
                    if name not in batch:
                        batch[name] = _empty(self._most_rows, self._side, self._side)
                    self._fill(batch[name][rows : rows + len(values)])
            if step["at"] is not None:
                self._ring.free_slot()
            rows += sizes.num_rows
            failures += step["failures"]
            if step["end"] is not None:
                batch |= {name: batch[name][:rows] for name in self._pixels}
                yield batch, step["end"], failures
                batch, rows, failures = {}, 0, []

    def _read(self, size: int) -> bytes:
        return self._bodies([size])[0]

    def _bodies(self, sizes: list[int]) -> list[bytes]:
        bodies = list(map(self._data.read, sizes))
        if sum(map(len, bodies)) < sum(sizes):
            raise self._pipe.cut_short()
        return bodies

    def _image(self, height: int, width: int) -> Any:
        return self._fill(_empty(height, width))

    def _fill(self, array: Any) -> Any:
        if array.size and self._data is self._ring.memory:
            start = self._data.tell()
            array.data.cast("B")[:] = memoryview(self._data)[start : start + array.size]
            self._data.seek(start + array.size)
        elif array.size and self._data.readinto(array) < array.size:
            raise self._pipe.cut_short()
        return array

    def _collections(self, name: str, columns: Batch) -> Iterator[list[Any] | dict[Any, Any]]:
        """Each row's ARRAY as a list, or its MAP as a dict, which Arrow gives as pairs."""
        for row, entries in enumerate(columns[name]):
            is_map = isinstance(entries[0], tuple)
            bodies: list[Any] = []
            for nth, entry in enumerate(entries):
                if (size := entry[1] if is_map else entry) is None:
                    bodies.append(None)
                elif name in self._pixels:
                    sides = [columns[f"{name}_{side}"][row][nth] for side in ("height", "width")]
                    bodies.append(self._image(*(side[1] if is_map else side for side in sides)))
                else:
                    bodies.append(self._read(size))
            yield (
                {key: body for (key, _), body in zip(entries, bodies, strict=True)}
                if is_map
                else bodies
            )


def _empty(*shape: int) -> Any:
    import numpy

    return numpy.empty((*shape, 3), numpy.uint8)
