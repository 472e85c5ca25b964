"""`blobflow.Loader`"""

import gc
import io
import json
import os
import signal
import socket
import subprocess
import sys
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
from PIL import Image
from support import PATIENCE, body, commands_in, picture, wait_until

import blobflow

TABLE = {"warehouse": "lake", "table": "t"}
EXPIRE = {"retain": "0s", "keep": 1}


def fill(scratch, rows, name="urls.csv", **options):
    job = scratch.job(free=rows, missing=2, name=name)
    blobflow.ingest(**job, null_on_missing=True, **options)


def ids(batches):
    return [[int(n) for n in batch["id"]] for batch in batches]


def flat(batches):
    return [n for batch in batches for n in batch]


def ranks(count, **options):
    options = TABLE | {"shuffle": True, "world_size": count} | options
    return [blobflow.Loader(rank=rank, **options) for rank in range(count)]


def holds():
    return list(Path("lake").glob("default.db/t/blobflow/.loaders/*"))


@pytest.mark.parametrize("kind", ["append", "keyed", "folder"])
def test_each_row_with_a_blob_comes_once_and_every_rank_gets_as_many_batches(scratch, kind):
    fill(scratch, 49, primary_key="id" if kind == "keyed" else None)
    place = TABLE
    if kind == "folder":
        blobflow.export("out", **TABLE, format="webdataset", shard_samples=10)
        place = {"folder": "out", "warehouse": None, "table": None}
    loaders = ranks(3, batch_size=4, select=["id"], **place)
    assert [len(loader) for loader in loaders] == [5, 5, 5]
    epochs = []
    for _ in range(2):
        batches = [list(loader) for loader in loaders]
        assert [len(own) for own in batches] == [5, 5, 5]
        for batch in flat(batches):
            assert batch.keys() == {"id", "blob"} and 1 <= len(batch["id"]) <= 4
            assert batch["blob"] == [body(n).encode() for n in batch["id"]]
        epochs.append(flat(ids(flat(batches))))
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == list(range(49))
    loaders[0].set_epoch(0)
    counted = [flat(ids(islice(loaders[0], 5))) for _ in range(2)]
    assert counted == [epoch[:17] for epoch in epochs]
    whole = ranks(3, batch_size=4, drop_last=True, limit=numpy.int64(40), **place)[2]
    assert [len(batch["id"]) for batch in whole] == [4] * len(whole) == [4] * 3


def test_a_state_resumes_at_the_very_batch_in_its_snapshot_and_reads_no_earlier_row(scratch):
    fill(scratch, 40)
    (loader,) = ranks(1, batch_size=4, seed=5)
    loader.set_epoch(3)
    whole = ids(loader)
    loader.set_epoch(3)
    taken = ids(islice(loader, 4))
    state = json.loads(json.dumps(loader.state_dict()))
    del loader
    gc.collect()

    fill(scratch, 5, name="more.csv")
    assert blobflow.expire(**TABLE, **EXPIRE).held_by[0].kind == "reader"
    for file in Path("lake").rglob("*.blob"):
        content = file.read_bytes()
        for n in flat(taken):
            content = content.replace(body(n).encode(), body(n).upper().encode())
        file.write_bytes(content)

    (same,) = ranks(1, batch_size=4)
    same.load_state_dict(state)
    same.set_epoch(3)
    assert ids([next(iter(same))]) == whole[4:5]
    assert ids(same) == whole[4:] and same.epoch == 4
    others = ranks(3, batch_size=5)
    for other in others:
        other.load_state_dict(state)
    batches = [ids(other) for other in others]
    assert [len(own) for own in batches] == [2, 2, 2]
    assert flat(flat(zip(*batches, strict=True))) == flat(whole[4:])
    with pytest.raises(blobflow.IngestError, match="CRC"):
        list(same)
    with pytest.raises(ValueError, match="where=None"):
        ranks(1, where="id > 1")[0].load_state_dict(state)
    same.close()
    with pytest.raises(ValueError, match="closed"):
        list(same)
    assert not holds()


def test_it_holds_one_snapshot_for_its_life_and_a_takedown_moves_no_other_row(scratch):
    fill(scratch, 20)
    (loader,) = ranks(1, batch_size=4)
    first = ids(loader)
    fill(scratch, 3, name="more.csv")
    blobflow.compact(**TABLE, blobs=True)
    blobflow.erase(**TABLE, column="id", values=["7"])
    blobflow.expire(**TABLE, **EXPIRE)
    loader.set_epoch(0)
    assert ids(loader) == [[n for n in batch if n != 7] for batch in first]
    del loader
    assert not holds()


def test_pixels_are_those_of_pillow_and_a_bad_image_is_counted_and_named(scratch, caplog):
    ramp = numpy.mgrid[:120, :180].astype("uint8")
    image = Image.fromarray(numpy.dstack([ramp[0] * 2, ramp[1], ramp[0]]))

    def saved(kind, mode):
        image.convert(mode).save(file := io.BytesIO(), kind, quality=95)
        return file.getvalue()

    bodies = [saved("jpeg", "RGB"), saved("png", "RGBA"), saved("jpeg", "L"), b"<html>"]
    scratch.origin.body = lambda n: bodies[int(n) % 4]
    fill(scratch, 4)
    options = {"resize": 40, "pixels": True, "select": "id", "shuffle": False}
    loaders = ranks(2, batch_size=1, **options)
    batches = [list(loader) for loader in loaders]
    assert [len(own) for own in batches] == [2, 2]
    found = {
        int(n): it
        for batch in flat(batches)
        for n, it in zip(batch["id"], batch["blob"], strict=True)
    }
    assert found.keys() == {0, 1, 2}
    for n, pixels in found.items():
        wanted = Image.open(io.BytesIO(bodies[n])).convert("RGB")
        wanted = wanted.resize((40, 40), Image.Resampling.BILINEAR, (30, 0, 150, 120))
        assert numpy.abs(pixels - numpy.asarray(wanted, int)).max() <= 4
    assert all(
        it["blob"].shape[1:] == (40, 40, 3) and it["blob"].flags.writeable for it in flat(batches)
    )
    (failure,) = flat(loader.failures for loader in loaders)
    assert failure.startswith("_ROW_ID=") and "not_image" in failure and failure in caplog.text
    assert blobflow.get(**TABLE, column="_ROW_ID", value=failure[8]) == b"<html>"

    (batch,) = ranks(1, resize_mode="shortest", **options)[0]
    assert [pixels.shape for pixels in batch["blob"]] == [(40, 60, 3)] * 3
    (crops,) = ranks(1, random_crop=True, random_flip=True, **options)
    epochs = [next(iter(list(crops)))["blob"] for _ in range(2)]
    crops.set_epoch(0)
    assert (next(iter(crops))["blob"] == epochs[0]).all() and (epochs[0] != epochs[1]).any()
    with pytest.raises(blobflow.IngestError, match=r"all of the first 1 rows failed.*not_image"):
        list(ranks(1, where="id = 3", **options)[0])


def test_large_bodies_and_collections(scratch):
    scratch.origin.body = lambda n: picture(n) + bytes(int(n) << 20)
    url = scratch.origin.url
    rows = [
        {"id": n, "urls": [f"{url}/free/{n}", f"{url}/missing/0", f"{url}/free/0"]}
        for n in range(4)
    ]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    blobflow.ingest("rows.jsonl", **TABLE, fetch={"urls": "frames"}, null_on_missing=True)
    (batch,) = blobflow.Loader(**TABLE)
    served = scratch.origin.body
    assert batch["frames"] == [[served(n), None, served(0)] for n in batch["id"]]
    (batch,) = blobflow.Loader(**TABLE, pixels=True, resize=900, select=["id"])
    for n, (first, dead, last) in zip(batch["id"], batch["frames"], strict=True):
        assert (first[0, 0, 0], dead, last.shape) == (int(n) * 10, None, (900, 900, 3))


def test_no_process_outlives_a_loop_and_a_killed_one_is_an_error(scratch):
    scratch.origin.body = lambda _: bytes(1 << 20)
    fill(scratch, 40)
    loader, descriptors = blobflow.Loader(**TABLE, batch_size=1), os.listdir("/proc/self/fd")
    for _ in loader:
        assert commands_in(scratch.folder)
        break
    with pytest.raises(KeyError):
        for batch in loader:
            batch["nothing"]
    assert not commands_in(scratch.folder)
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)
    with pytest.raises(blobflow.IngestError, match="signal 9"):
        for _ in loader:
            for pid in commands_in(scratch.folder):
                os.kill(pid, signal.SIGKILL)

    loop = f"for _ in blobflow.Loader(**{TABLE}, batch_size=1): print(); signal.pause()"
    with scratch.script("import blobflow\n" + loop) as parent:
        parent.stdout.readline()
        assert commands_in(scratch.folder)
        parent.kill()
    wait_until(lambda: not commands_in(scratch.folder))


def test_mistakes_are_raised_at_once_and_hold_nothing(scratch, monkeypatch):
    fill(scratch, 3)
    for options, remedy in [
        ({"select": ["captoin"]}, "the table lacks it"),
        ({"where": "id >"}, "as in SQL"),
        ({"pixels": True}, "resize"),
        ({"table": "other"}, "other"),
    ]:
        with pytest.raises(blobflow.IngestError, match=remedy):
            blobflow.Loader(**TABLE | options)
    with pytest.raises(ValueError, match="2 of 2"):
        blobflow.Loader(**TABLE, rank=2, world_size=2)
    for options, remedy in [({"batchsize": 3}, "mean 'batch_size'"), ({"shuffle": 42}, "as seed")]:
        with pytest.raises(TypeError, match=remedy):
            blobflow.Loader(**TABLE, **options)
    with monkeypatch.context() as patch, pytest.raises(TypeError, match="each worker"):
        patch.setitem(sys.modules, "torch.utils.data", SimpleNamespace(get_worker_info=object))
        iter(blobflow.Loader(**TABLE))
    gc.collect()
    assert not holds()
    assert list(blobflow.Loader(**TABLE, where="id > 9")) == []
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert [list(batch) for batch in blobflow.Loader(**TABLE, select=[])] == [["blob"]]
    assert [len(batch["id"]) for batch in blobflow.Loader(**TABLE)] == [1]


def test_ranks_agree_on_a_snapshot_also_if_their_group_comes_later(scratch, monkeypatch):
    sent, group = [], SimpleNamespace(is_available=lambda: True, get_world_size=lambda: 2)

    def become(rank, is_initialized=True):
        def broadcast(objects, src):
            if rank == src:
                sent[:] = objects
            objects[:] = sent

        vars(group).update(get_rank=lambda: rank, broadcast_object_list=broadcast)
        group.is_initialized = lambda: is_initialized

    monkeypatch.setitem(sys.modules, "torch.distributed", group)
    fill(scratch, 10)
    for is_early in (False, True):
        wanted, loaders, seen = blobflow.status(**TABLE).columns[0].objects, [], []
        for rank in (0, 1):
            become(rank, not is_early)
            loaders.append(blobflow.Loader(**TABLE, rank=rank, world_size=2, select="_ROW_ID"))
            fill(scratch, 11 + rank + 2 * is_early, name=f"{is_early}{rank}.csv")
        for rank, loader in enumerate(loaders):
            become(rank)
            seen += flat(batch["_ROW_ID"] for batch in loader)
            loader.close()
        assert len(seen) == len(set(seen)) == wanted and not holds()


def test_a_table_in_a_bucket(scratch, bucket):
    blobflow.ingest(**scratch.job(free=30) | {"warehouse": bucket})
    with_blocks = {"warehouse": bucket, "table": "t", "shuffle": True, "shuffle_block": 4}
    (batch,) = blobflow.Loader(**with_blocks)
    assert sorted(batch["blob"]) == sorted(body(n).encode() for n in range(30))


@pytest.mark.skipif("BLOBFLOW_TORCH" not in os.environ, reason="it names a Python with PyTorch")
def test_training_on_two_ranks_ends_with_the_same_weights_after_a_kill(scratch):
    def noise(n):
        pixels = numpy.random.default_rng(int(n)).integers(0, 256, (40, 48, 3), "uint8")
        Image.fromarray(pixels).save(file := io.BytesIO(), "jpeg")
        return file.getvalue()

    scratch.origin.body = noise
    fill(scratch, 1281)
    program = Path(os.environ["BLOBFLOW_DOCS"], "../examples/train.py")

    def start(checkpoint):
        with socket.create_server(("127.0.0.1", 0)) as free:
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        group |= {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        command = [os.environ["BLOBFLOW_TORCH"], program, "lake", "t", "--checkpoint", checkpoint]
        settings = {"stdout": subprocess.PIPE, "text": True}
        return [
            subprocess.Popen(command, env=os.environ | group | {"RANK": it}, **settings)
            for it in "01"
        ]

    def lines_of(processes):
        outputs = [process.communicate(timeout=PATIENCE)[0] for process in processes]
        assert [process.returncode for process in processes] == [0, 0]
        return outputs[0].splitlines()

    whole, killed = lines_of(start("whole.pt")), start("killed.pt")
    assert killed[0].stdout.readline().startswith("epoch 0")
    for process in killed:
        process.kill()
        process.communicate()
    fill(scratch, 9, name="more.csv")
    blobflow.expire(**TABLE, **EXPIRE)
    rest = lines_of(start("killed.pt"))
    assert 1 < len(rest) < len(whole) and rest[-1] == whole[-1]
    assert not holds()
