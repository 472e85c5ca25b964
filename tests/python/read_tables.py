"""Prints what read_table.py does for each warehouse, one a line. Importing pypaimon is slow.

Usage: read_tables.py WAREHOUSE...
"""

import runpy
import sys
from pathlib import Path

script = str(Path(__file__).with_name("read_table.py"))
for warehouse in sys.argv[1:]:
    sys.argv = [script, warehouse]
    runpy.run_path(script)
    print()
