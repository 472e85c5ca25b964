"""Writes FOLDER/0 to FOLDER/11: images in several formats, of which number N is 40 + N wide."""

import sys
from pathlib import Path

from PIL import Image

folder = Path(sys.argv[1])
folder.mkdir()
for n in range(12):
    kind = {7: "PNG", 8: "WEBP", 9: "GIF"}.get(n, "JPEG")
    Image.new("RGB", (40 + n, 30), "teal").save(folder / str(n), kind)
