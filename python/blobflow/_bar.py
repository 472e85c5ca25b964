"""The progress bar, for a terminal or a notebook."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ._results import Progress

OnProgress = Callable[[Progress], object]


@contextmanager
def with_bar(
    title: str, wanted: bool | None, on_progress: OnProgress | None, unit: str = " rows"
) -> Iterator[OnProgress | None]:
    """Gives a callback that moves a bar and then calls `on_progress`."""
    if wanted is None:
        wanted = on_progress is None and _is_watched()
    if not wanted:
        yield on_progress
        return
    # Imported late, because in a notebook without ipywidgets the import itself warns.
    from tqdm.auto import tqdm

    bar: Any = tqdm(desc=title, unit=unit, dynamic_ncols=True, miniters=0)

    def show(progress: Progress) -> None:
        if progress.expected_rows and progress.expected_rows != bar.total:
            _set_total(bar, max(progress.expected_rows, progress.written_rows))
        size, failed = tqdm.format_sizeof(progress.bytes, "B"), sum(progress.nulls.values())
        if progress.bytes or failed:
            stored = f"{size} committed, " if progress.bytes else ""
            bar.set_postfix_str(f"{stored}{failed} failed", refresh=False)
        bar.update(progress.written_rows - bar.n)
        if on_progress:
            on_progress(progress)

    with bar:
        yield show


def _is_watched() -> bool:
    ipython = sys.modules.get("IPython")
    in_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


def _set_total(bar: Any, total: int) -> None:
    bar.total = total
    if hasattr(bar, "container"):
        # A notebook's widget has its own maximum. `reset` would set it, but restarts the clock.
        widget = bar.container.children[1]
        widget.max, widget.bar_style = total, ""
