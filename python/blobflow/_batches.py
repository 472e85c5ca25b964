"""Reads a loader's batches from the command. Its side of this is `src/cli/commands/load.rs`."""

import json
from collections.abc import Iterator
from typing import Any

from ._pipe import Pipe

Batch = dict[str, Any]


def read_line(pipe: Pipe) -> Any:
    line = pipe.output.readline()
    if not line.endswith(b"\n"):
        raise pipe.cut_short()
    return json.loads(line)


class Batches:
    """Gives each batch, how many rows all ranks have taken after it, and its rows that failed."""

    def __init__(self, pipe: Pipe, most_rows: int, side: int | None) -> None:
        """`side` is given if all pixels are squares of that side."""
        # The command lists the rows meanwhile.
        import pyarrow

        self._open_stream, self._is_integer = pyarrow.ipc.open_stream, pyarrow.types.is_integer
        self._pipe, self._most_rows, self._side = pipe, most_rows, side
        about = read_line(pipe)
        self.rows: int = about["rows"]
        self.count: int = about["batches"]
        self._blobs, self._pixels = about["blobs"], about["pixels"]

    def __iter__(self) -> Iterator[tuple[Batch, int, list[str]]]:
        batch: Batch = {}
        rows, failures = 0, []
        while (step := read_line(self._pipe)) is not None:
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
            rows += sizes.num_rows
            failures += step["failures"]
            if step["batch_end"] is not None:
                batch |= {name: batch[name][:rows] for name in self._pixels}
                yield batch, step["batch_end"], failures
                batch, rows, failures = {}, 0, []

    def _read(self, size: int) -> bytes:
        return self._bodies([size])[0]

    def _bodies(self, sizes: list[int]) -> list[bytes]:
        bodies = list(map(self._pipe.output.read, sizes))
        if sum(map(len, bodies)) < sum(sizes):
            raise self._pipe.cut_short()
        return bodies

    def _image(self, height: int, width: int) -> Any:
        return self._fill(_empty(height, width))

    def _fill(self, array: Any) -> Any:
        if array.size and self._pipe.output.readinto(array) < array.size:
            raise self._pipe.cut_short()
        return array

    def _collections(self, name: str, columns: Batch) -> Iterator[list[Any] | dict[Any, Any]]:
        """Each row's ARRAY as a list, or its MAP as a dict. Arrow gives a MAP as a list of pairs."""
        for row, entries in enumerate(columns[name]):
            is_map = isinstance(entries[0], tuple)
            bodies = []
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
