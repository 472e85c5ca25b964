"""The photographs for `photos.py`. They belong to third parties, so Debian supplies them."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import measure
from PIL import Image, ImageOps
from workloads import OBJECTS

WALLPAPERS = [
    "Dragonfly_by_Bolly.jpg",
    "Kleiber_by_Lukas_Baubkus.jpg",
    "seeding_by_Clements_Engelhardt.jpg",
    "sunset_by_Aitzol_Berasategi.jpg",
]


@contextmanager
def unpacked(*packages: str) -> Iterator[Path]:
    with measure.scratch() as folder:
        subprocess.run(["apt-get", "download", "-qq", *packages], cwd=folder, check=True)
        for package in folder.glob("*.deb"):
            subprocess.run(["dpkg-deb", "-x", package, folder / "files"], check=True)
        yield folder / "files/usr/share"


def make_web(folder: Path) -> None:
    """The JPEGs among OpenCV's samples that are photographs, unchanged."""
    with unpacked("opencv-doc") as files:
        for name in Path(__file__).with_name("photos.list").read_text().split():
            shutil.copy(files / "doc/opencv-doc" / name, folder)


def make_camera(folder: Path) -> None:
    """Large photographs, cut to 12 megapixels and saved as a phone would: baseline, quality 95."""
    with unpacked("lomiri-wallpapers-16.04", "lomiri-wallpapers-20.04") as files:
        for name in WALLPAPERS:
            photo = Image.open(files / "backgrounds" / name).convert("RGB")
            ImageOps.fit(photo, (4000, 3000)).save(folder / name, quality=95)


def photographs(name: str) -> list[Path]:
    folder = OBJECTS / f"photos-{name}"
    if not (folder / "complete").exists():
        folder.mkdir(parents=True, exist_ok=True)
        {"web": make_web, "camera": make_camera}[name](folder)
        (folder / "complete").touch()
    return sorted(path for path in folder.iterdir() if path.name != "complete")
