"""What the summary says has limited a run."""

from pathlib import Path

import blobflow
from blobflow._results import usual_limit


def test_a_run_that_waits_for_its_host_says_so(scratch):
    scratch.job(free=1)
    url = scratch.columns()["url"][0]
    Path("urls.txt").write_text("".join(f"{url}?copy={n}\n" for n in range(15)))
    assert blobflow.download("urls.txt", output="shards", host_rate=2).limited_by == "hosts"


def test_several_shards_have_the_limit_of_most():
    limits = [None, None, None, "disk", "dns", "dns"]
    shards = [blobflow.Summary(outcome="finished", limited_by=it) for it in limits]
    assert (usual_limit(shards), usual_limit(shards[:3])) == ("dns", None)
