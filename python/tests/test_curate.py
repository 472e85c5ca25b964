"""`compute`, `update`, `dedupe`, `delete`, and `erase` in a folder."""

import ast
import functools
import os
import signal
import subprocess
import threading

import numpy
import pandas
import polars
import pyarrow
import pytest
from support import body, commands_in, picture, recipe, samples_in, wait_until, when_committed

import blobflow

TABLE = {"warehouse": "lake", "table": "t"}


def sizes(batch):
    return {"size": [len(it) for it in batch["blob"]]}


def column(scratch, name):
    return [row[name] for row in sorted(scratch.rows(), key=lambda row: int(row["id"]))]


def assert_sized(scratch):
    rows = scratch.rows()
    assert [(row["size"], row["size_error"]) for row in rows] == [
        (row["blob"] and len(row["blob"]), None) for row in rows
    ]


@pytest.fixture
def table(scratch):
    """40 bodies and a dead link."""
    blobflow.ingest(**scratch.job(free=40, missing=1), null_on_missing=True)
    return scratch


def test_a_class_is_made_once_and_only_if_a_row_is_due(table):
    made = []

    class Model:
        def __init__(self, name):
            made.append(object())
            self.name = name

        def __call__(self, batch):
            batch[self.name] = sizes(batch)["size"]
            return batch

    seen = []
    first = blobflow.compute(
        functools.partial(Model, "size"), **TABLE, batch_size=7, on_progress=seen.append
    )
    assert (first.outcome, first.rows, first.columns, len(made)) == ("finished", 40, ["size"], 1)
    assert (seen[-1].rows, seen[-1].expected_rows) == (40, 40)
    assert_sized(table)
    assert (blobflow.compute(functools.partial(Model, "size"), **TABLE).rows, len(made)) == (0, 1)
    assert blobflow.compute(functools.partial(Model, "size"), **TABLE, version=2).rows == 40
    # The table must not take this for the function that has nothing left to do.
    assert blobflow.compute(functools.partial(Model, "other"), **TABLE).rows == 40


def giving(*batches):
    """A function whose rows get each of these values for one batch, and from then on the last."""
    left = list(batches)
    return lambda it: {"value": [left.pop(0) if left[1:] else left[0]] * len(it["id"])}


@pytest.mark.parametrize(
    "first, later, stored",
    [
        ([], [3, 7], [[], [3, 7]]),
        ([], [[0.5, 1]], [[], [[0.5, 1.0]]]),
        ({"cat": 1}, {"dog": 0.5}, [{"cat": 1, "dog": None}, {"cat": None, "dog": 0.5}]),
        ([{"box": None}], [{"box": [1]}], [[{"box": None}], [{"box": [1]}]]),
    ],
)
def test_a_column_gets_a_type_for_all_its_first_batches(table, first, later, stored):
    blobflow.compute(giving(first, later), **TABLE, batch_size=10)
    values = column(table, "value")
    assert [values.count(it) for it in stored] == [10, 30]


def test_no_type_is_guessed_and_no_field_is_taken_for_another(table):
    with pytest.raises(blobflow.IngestError, match="no type yet"):
        blobflow.compute(giving([]), **TABLE)
    blobflow.compute(giving({"cat": 1}), **TABLE)
    with pytest.raises(blobflow.IngestError, match="keeps the type of its first values"):
        blobflow.compute(giving({"dog": 2}), **TABLE, version=2)
    assert column(table, "value").count({"cat": 1}) == 40


def test_functions_of_one_name_keep_their_own_columns(table):
    for number in range(2):
        done = blobflow.compute(lambda it: {f"n{number}": [number] * len(it["id"])}, **TABLE)  # noqa: B023
        assert (done.rows, done.columns) == (40, [f"n{number}"])


@pytest.mark.parametrize(
    ("make", "kind", "value"),
    [
        (lambda n: {"x": numpy.full((n, 16), 0.5)}, "list<item: float>", [0.5] * 16),
        (lambda n: {"x": numpy.ones((n, 2), "float16")}, "list<item: float>", [1, 1]),
        (
            lambda n: {"x": [numpy.ones((1, 2), "int32")] * n},
            "list<item: list<item: int64>>",
            [[1, 1]],
        ),
        (lambda n: {"x": [numpy.float32(0.5)] * n}, "float", 0.5),
        (lambda n: {"x": [{"label": "cat"}] * n}, "struct<label: string>", {"label": "cat"}),
        (lambda n: pandas.DataFrame({"x": ["a"] * n}, index=[3] * n), "string", "a"),
        (lambda n: polars.DataFrame({"x": ["a"] * n}), "string", "a"),
        (lambda n: pyarrow.record_batch({"x": [b"a"] * n}), "binary", b"a"),
    ],
)
def test_what_a_function_may_give(table, make, kind, value):
    assert blobflow.compute(lambda batch: make(len(batch["id"])), **TABLE).columns == ["x"]
    assert column(table, "x") == [value] * 40 + [None]
    found = pyarrow.table(blobflow.scan(**TABLE, select="x")).schema[0].type
    assert str(found).replace("element", "item") == kind


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda batch: [1] * len(batch["id"]), "give a dict of columns"),
        (lambda batch: {"x": [1]}, "gave 1 values as 'x' for 40 rows"),
        (lambda batch: {"x": 1}, "gave one int as 'x'"),
        (lambda batch: batch, "no new column"),
        (lambda batch: {"x": batch["image"]}, "KeyError: 'image'"),
        (type("Model", (), {"__init__": lambda _: 1 / 0}), "cannot make an instance"),
    ],
)
def test_a_function_that_cannot_work_stores_nothing(table, function, words):
    with pytest.raises(blobflow.IngestError, match=words):
        blobflow.compute(function, **TABLE)
    assert blobflow.status(**TABLE).snapshot == 1


def test_a_row_that_raises_gets_its_reason_and_a_bad_image_too(scratch):
    scratch.origin.body = lambda index: b"<html>" if index == "5" else picture(index)
    blobflow.ingest(**scratch.job(free=12))

    def red(batch):
        assert batch["blob"].shape[1:] == (8, 8, 3)
        if "7" in batch["id"]:
            raise ValueError("a caption that says: out of memory")
        return {"red": batch["blob"][:, 0, 0, 0]}

    done = blobflow.compute(red, **TABLE, batch_size=4, resize=8, pixels=True)
    assert (done.rows, done.nulls) == (12, {"function": 1, "not_image": 1})
    assert column(scratch, "red") == [None if n in (5, 7) else n * 10 for n in range(12)]
    assert column(scratch, "red_error")[7].startswith("function: ValueError: a caption")


def wrapped_interrupt():
    error = RuntimeError("the worker has failed")
    error.__cause__ = KeyboardInterrupt()
    return error


@pytest.mark.parametrize(
    "error",
    [
        KeyboardInterrupt(),
        wrapped_interrupt(),
        MemoryError(),
        RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        OSError(28, "No space left on device"),
    ],
)
def test_an_interrupt_or_a_local_fault_is_no_rows_failure_and_earlier_work_stays(table, error):
    calls = iter(range(99))

    def function(batch):
        if next(calls) == 2:
            raise error
        return sizes(batch)

    with pytest.raises((KeyboardInterrupt, blobflow.IngestError)) as raised:
        blobflow.compute(function, **TABLE, batch_size=8)
    assert error in (raised.value, raised.value.__cause__)
    assert blobflow.compute(sizes, **TABLE).rows == 24
    assert_sized(table)


def test_stop_commits_and_an_exception_cancels(table):
    stop = threading.Event()
    first = blobflow.compute(lambda it: stop.set() or sizes(it), **TABLE, batch_size=8, stop=stop)
    assert (first.outcome, first.rows) == ("stopped", 8)
    with pytest.raises(ZeroDivisionError):
        blobflow.compute(sizes, **TABLE, on_progress=when_committed(0, lambda: 1 / 0))
    blobflow.compute(sizes, **TABLE)
    assert_sized(table)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_program_repeats_only_what_it_had_not_committed(table, sent):
    program = table.script(
        "import blobflow, signal\n"
        "calls = iter(range(99))\n"
        "def sizes(batch):\n"
        "    if next(calls) == 3: signal.pause()\n"
        "    return {'size': [len(it) for it in batch['blob']]}\n"
        "blobflow.compute(sizes, warehouse='lake', table='t', batch_size=5,\n"
        "                 checkpoint_interval='50ms')"
    )
    wait_until(lambda: sum(bool(row.get("size")) for row in table.rows()) == 15)
    os.killpg(program.pid, sent)
    program.communicate()
    wait_until(lambda: not commands_in(table.folder))
    assert blobflow.compute(sizes, **TABLE).rows == 25
    assert_sized(table)


def test_tensors(table):
    code = (
        "import blobflow, torch\n"
        "def embed(batch):\n"
        "    ones = torch.ones(len(batch['id']), 2, dtype=torch.bfloat16, requires_grad=True)\n"
        "    return {'pair': ones / 2, 'each': list(ones), 'sum': list(ones.sum(1))}\n"
        "print(blobflow.compute(embed, warehouse='lake', table='t').nulls)"
    )
    said = subprocess.check_output([os.environ["BLOBFLOW_TORCH"], "-c", code], text=True)
    assert ast.literal_eval(said) == {}
    assert [column(table, it)[0] for it in ("pair", "each", "sum")] == [[0.5, 0.5], [1, 1], 2]


TINY_TIMM = """
import torch

class Model(torch.nn.Module):
    pretrained_cfg = {"mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}

    def forward_features(self, pixels):
        return pixels.mean((2, 3))

    def forward_head(self, features, pre_logits=False):
        return features

def create_model(name, pretrained):
    return Model()
"""


def test_the_guide_gives_a_scored_and_deduplicated_set(gallery, scratch):
    """With a stand-in for the model, which would need a download."""
    (scratch.folder / "timm.py").write_text(TINY_TIMM)
    copies = [f"{30 + n},{url},a copy\n" for n, url in enumerate(scratch.columns()["url"][:3])]
    (scratch.folder / "copies.csv").write_text("id,url,caption\n" + "".join(copies))
    blobflow.ingest("copies.csv", warehouse="lake", table="images")
    code = recipe("Curate a table", "guides/curating.md")
    subprocess.run([os.environ["BLOBFLOW_TORCH"], "-c", code], check=True)
    rows = pyarrow.table(blobflow.scan(warehouse="lake", table="images", where="score > 0.1"))
    assert (len(rows), len(rows["embedding"][0])) == (23, 3)
    kept = [it["blob"] for it in rows.to_pylist() if not it["blob_duplicate"]]
    parts = {tar.parent for tar in scratch.folder.glob("sets/*/*.tar")}
    exported = [it for part in parts for it in blobflow.scan(part).to_pandas()["blob"]]
    assert len(kept) == 20 and sorted(kept) == sorted(exported)


def test_a_mistyped_option_or_table_is_named(table):
    with pytest.raises(TypeError, match="did you mean 'resize'"):
        blobflow.compute(sizes, **TABLE, resise=8)
    with pytest.raises(blobflow.IngestError, match="nothing"):
        blobflow.compute(sizes, warehouse="lake", table="nothing")


def test_update_dedupe_and_delete(scratch):
    scratch.origin.body = lambda index: body(int(index) % 4).encode()
    blobflow.ingest(**scratch.job(free=6))
    vectors = numpy.arange(3 * 16).reshape(3, 16) / 2
    frame = pandas.DataFrame({"id": [1, 2, 9], "code": ["7", "8", "9"], "vector": list(vectors)})
    seen = []
    updated = blobflow.update(frame, **TABLE, on="id", add_columns=True, on_progress=seen.append)
    assert (updated.rows, updated.unmatched_values, seen[-1].written_rows) == (2, ["9"], 6)
    assert column(scratch, "code") == [None, "7", "8", None, None, None]
    assert column(scratch, "vector")[2] == list(vectors[1])
    assert blobflow.update(**TABLE, details="size").columns == ["blob_size"]

    assert blobflow.dedupe(**TABLE).duplicates == 2
    assert blobflow.delete(**TABLE, where="blob_duplicate", dry_run=True).rows == 2
    assert blobflow.delete(**TABLE, column="id", values=[2, 77]).unmatched_values == ["77"]
    assert blobflow.delete(**TABLE, where="blob_duplicate").rows == 2
    assert sorted(column(scratch, "blob")) == [body(n).encode() for n in (0, 1, 3)]
    with pytest.raises(blobflow.IngestError, match="where"):
        blobflow.delete(**TABLE)


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_erase_lists_a_tables_exports_and_takes_down_from_them(table, bucket, place):
    output = bucket if place == "s3" else str(table.folder / "out")
    blobflow.export(output, **TABLE, format="webdataset", key="id", shard_samples=10)
    assert blobflow.erase(**TABLE, column="id", values=[3]).exports == [output]
    assert blobflow.erase(output, column="id", values=[3]).shards == 1
    assert samples_in(output) == {str(n): body(n).encode() for n in range(40) if n != 3}
