"""Batches for training, from a table or a folder of shards."""

from __future__ import annotations

import json
import logging
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from ._batches import Batch, Batches, Ring, read_line, side_of
from ._command import Command, Path
from ._options import LoaderOptions, check_names, with_keywords
from ._pipe import Pipe
from ._results import IngestError

if TYPE_CHECKING:
    from typing_extensions import Unpack

_log = logging.getLogger("blobflow")
_STATE_VERSION = 1
# With the seed, these decide which row stands at a position.
_ORDER = ("shuffle", "shuffle_block", "where", "limit")
_NO_WORKERS = "loop over a Loader itself; it uses all cores, and each worker would repeat its rows"
_MOST_NAMED, _MOST_LOGGED = 1000, 10
# If this many rows fail before one is good, the BLOBs are taken for no images.
_HOPELESS = 1000


class Loader:
    """Gives batches of the rows that have a BLOB, from `table` or from a `folder` of shards.

    A batch is a dict with a list for each column. With `pixels=True` a BLOB column is a `uint8`
    array of N x height x width x 3. Over all ranks each row comes once in an epoch, and each rank
    gets `len(loader)` batches. The loader reads one snapshot for its life, and holds it.

    `rank` and `world_size` default to those of `torch.distributed`. All ranks must then make their
    loaders together, so that they agree on the snapshot. `drop_last` leaves out the rows that do
    not fill a batch on every rank. The other keywords are the flags of `blobflow scan --help`.
    """

    epoch: int
    """The epoch that the next loop reads. It goes up by one when a loop reaches its end."""
    failed: int
    """How many rows this rank has left out because an image failed or a filter rejected it."""
    failures: list[str]
    """The first 1,000 of them, each with its name and its reason."""

    @with_keywords(LoaderOptions)
    def __init__(
        self,
        folder: Path | None = None,
        *,
        warehouse: Path | None = None,
        table: str | None = None,
        batch_size: int = 64,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Unpack[LoaderOptions],
    ) -> None:
        self.rank, self.world_size = _ranks(rank, world_size)
        check_names(Loader, options)
        if shuffle not in (False, True):
            raise TypeError("shuffle takes True or False; give a number as seed")
        self.batch_size, self.seed = operator.index(batch_size), operator.index(seed)
        if self.batch_size < 1 or not 0 <= self.seed < 1 << 64:
            raise ValueError("batch_size must be at least 1, and seed from 0 to below 2**64")
        self.drop_last = bool(drop_last)
        self.epoch, self.failed, self.failures = 0, 0, []
        self._folder, self._cwd = folder, os.getcwd()
        self._flags: dict[str, Any] = {"warehouse": warehouse, "table": table, **options}
        self._flags["shuffle"] = bool(shuffle)
        if options.get("select") is not None and not options["select"]:
            self._flags["select"] = ""
        # How many rows all ranks had taken at the start of a loop, and have taken now.
        self._start = self._position = 0
        self._rows: int | None = None
        self._batches: int | None = None
        self._has_given_a_row = self._has_given_last = self._is_closed = False
        self._pipes: weakref.WeakSet[Pipe] = weakref.WeakSet()
        self._is_holder, self._is_agreed = True, self._is_of_group()
        self._hold(
            self._from_rank_0(lambda: self._ask("pin")) if self._is_agreed else self._ask("pin")
        )

    def __len__(self) -> int:
        """The batches that each rank gets in a whole epoch."""
        if self._batches is None:
            self._batches = int(self._ask({"count": self._pin})["batches"])
        return self._batches

    def __iter__(self) -> Iterator[Batch]:
        """Reads `epoch` from its start, or from where a loaded state left it."""
        workers = sys.modules.get("torch.utils.data")
        if workers and workers.get_worker_info():
            raise TypeError(_NO_WORKERS)
        if self._has_given_last:
            # That loop was left at its last batch.
            self.set_epoch(self.epoch + 1)
        if not self._is_agreed and self._is_of_group():
            # The group was set up after the loader was made.
            if self.rank > 0:
                self._release_at_exit()
                self._rows = self._batches = None
                self._hold(self._from_rank_0(lambda: self._pin))
            else:
                self._from_rank_0(lambda: self._pin)
            self._is_agreed = True
        return self._read()

    def __getitem__(self, _: object) -> NoReturn:
        raise TypeError(_NO_WORKERS)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Loader cannot be pickled; save its state_dict()")

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next loop, and its random crops and flips."""
        if epoch != self.epoch or self._has_given_last:
            self.epoch, self._start, self._position = int(epoch), 0, 0
        self._has_given_last = False

    def state_dict(self) -> dict[str, Any]:
        """Where all ranks are, after the last batch given. It is the same on each, and fits JSON.

        The snapshot then stays held when the program ends, until `close()` or for three idle days.
        """
        self._release_at_exit.detach()
        return {
            "version": _STATE_VERSION,
            "pin": json.dumps(self._pin),
            "order": self._order(),
            "seed": self.seed,
            "epoch": self.epoch,
            "position": self._position,
            "rows": self._rows,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on at that place, in that snapshot and with that seed.

        The batch size and the number of ranks may differ from the earlier ones.
        """
        if state.get("version") != _STATE_VERSION:
            raise ValueError("this is no state of a blobflow.Loader that this release can read")
        for name, earlier in state["order"].items():
            if self._order()[name] != earlier:
                raise ValueError(f"the state was saved with {name}={earlier}; give the same")
        if (pin := json.loads(state["pin"])) != self._pin:
            self._release_at_exit()
            self._hold(pin)
        # The checkpoint may be needed again.
        self._release_at_exit.detach()
        self.seed, self.epoch = int(state["seed"]), int(state["epoch"])
        self._start = self._position = int(state["position"])
        self._is_agreed, self._has_given_last = True, False
        self._rows, self._batches = state["rows"], None

    def close(self) -> None:
        """Ends any loop that is under way, and lets the snapshot expire."""
        for pipe in list(self._pipes):
            pipe.close()
        self._release_at_exit.detach()
        self._release()
        self._is_closed = True

    def _read(self) -> Iterator[Batch]:
        epoch, failed_before = self.epoch, self.failed
        least_step = self.batch_size * self.world_size if self.drop_last else 1
        with (
            Ring() as ring,
            Pipe(self._command({"read": [self._pin, *ring.paths]}), self._cwd, ring.shared) as pipe,
        ):
            self._pipes.add(pipe)
            # With batches of one, the last may have two.
            batches = Batches(pipe, ring, max(self.batch_size, 2), side_of(self._flags))
            self._rows, self._batches = batches.rows, batches.count
            for batch, self._position, failures in batches:
                self._has_given_a_row |= any(map(len, batch.values()))
                self._has_given_last = batches.rows - self._position < least_step
                self._note(failures)
                yield batch
                self._expect_open()
        if self.failed > failed_before:
            _log.warning("left out %d rows of epoch %d", self.failed - failed_before, epoch)
        if self.epoch == epoch:
            self.set_epoch(epoch + 1)

    def _note(self, failures: list[str]) -> None:
        for failure in failures[: max(_MOST_LOGGED - self.failed, 0)]:
            _log.warning("left out %s", failure)
        self.failed += len(failures)
        self.failures += failures[: _MOST_NAMED - len(self.failures)]
        # A rank with only a few rows may be unlucky.
        rows = self._rows or 0
        hopeless = min(_HOPELESS, rows, max(rows // self.world_size, 8))
        if failures and not self._has_given_a_row and self.failed >= hopeless:
            raise IngestError(f"all of the first {self.failed} rows failed, such as {failures[0]}")

    def _order(self) -> dict[str, str]:
        return {name: str(self._flags.get(name)) for name in _ORDER}

    def _expect_open(self) -> None:
        if self._is_closed:
            raise ValueError("the loader is closed")

    def _command(self, action: object) -> Command:
        self._expect_open()
        names = ("seed", "batch_size", "rank", "world_size", "drop_last")
        epoch = {name: getattr(self, name) for name in names}
        epoch |= {"number": self.epoch, "start": self._start, "rows": self._rows}
        flags = self._flags | {"action": json.dumps(action), "epoch": json.dumps(epoch)}
        flags["holder"] = self._is_holder
        flags["shuffle"] = self.seed if flags["shuffle"] else None
        return Command.of("load", [self._folder], flags)

    def _ask(self, action: object) -> Any:
        with Pipe(self._command(action), self._cwd) as pipe:
            return read_line(pipe)

    def _is_of_group(self) -> bool:
        group, own = _process_group(), (self.rank, self.world_size)
        return group is not None and own == (group.get_rank(), group.get_world_size())

    def _from_rank_0(self, pin: Callable[[], Any]) -> Any:
        """Rank 0's pin, which it alone holds. If it has none, every rank raises its error."""
        answer: list[Any] = [None, None]
        self._is_holder = self.rank == 0
        try:
            answer[0] = pin() if self._is_holder else None
        except Exception as error:
            answer[1] = str(error)
            raise
        finally:
            _process_group().broadcast_object_list(answer, src=0)
        if answer[1] is not None:
            raise IngestError(answer[1])
        return answer[0]

    def _hold(self, pin: Any) -> None:
        self._pin = pin
        is_held = self._is_holder and self._folder is None
        command = self._command({"release": pin}) if is_held else None
        cwd, owner = self._cwd, os.getpid()

        def release() -> None:
            if command and os.getpid() == owner:
                # If this fails, the hold lapses.
                with suppress(OSError), command.start_piped(cwd) as process:
                    process.communicate()

        self._release = release
        self._release_at_exit = weakref.finalize(self, release)


def _process_group() -> Any:
    """`torch.distributed`, if the program has set it up."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if group := _process_group():
        usual = group.get_rank(), group.get_world_size()
    else:
        # torchrun sets these before the program sets up its group.
        usual = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    world_size = usual[1] if world_size is None else int(world_size)
    rank = (usual[0] if world_size > 1 else 0) if rank is None else int(rank)
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to below world_size, and is {rank} of {world_size}")
    return rank, world_size
