"""The typed keywords are the command's flags."""

import inspect
import re
import subprocess
import sys

import pytest

import blobflow
from blobflow._command import _RESERVED, _THREE_WAY, _executable

# Arguments of the functions that are no flags.
PYTHON_ONLY = {"folder", "inputs", "progress_bar", "on_progress", "stop"}


# Only Python can run `compute`, whose help is not for users.
COMMANDS = [name for name in blobflow.__all__ if name.islower() and name != "compute"]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_flag_is_a_keyword(command):
    text = subprocess.check_output([_executable(), command, "--help"], text=True)
    found = re.findall(
        r"^(?:  -\w, |      )--([\w-]+)(\[=<BOOL>\])?", text.split("\nExample")[0], re.M
    )
    flags = {name.replace("-", "_"): bool(takes_false) for name, takes_false in found}
    keywords = set(inspect.signature(getattr(blobflow, command)).parameters) - PYTHON_ONLY
    if command == "export":
        keywords.remove("output")
    if command == "scan":
        keywords.add("output_format")
    assert keywords == flags.keys() - _RESERVED, "bring python/blobflow/_options.py up to date"
    assert {name for name in flags if flags[name]} == _THREE_WAY & keywords


def test_a_type_checker_knows_the_keywords(tmp_path):
    (tmp_path / "user.py").write_text(
        "import blobflow\n"
        "blobflow.ingest(['http://a/b'], warehouse='w', table='t', timeout='3s', memory=1 << 30)\n"
        "blobflow.download('a.csv', output='o', concurency=4)\n"
        "blobflow.export('o', warehouse='w', table='t', format='zip')\n"
    )
    mypy = [sys.executable, "-m", "mypy", "--follow-imports=silent", "user.py"]
    found = subprocess.run(mypy, cwd=tmp_path, capture_output=True, text=True).stdout
    assert re.findall(r"user.py:(\d): error", found) == ["3", "4"], found
    assert 'did you mean "concurrency"' in found
