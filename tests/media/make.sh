#!/usr/bin/env bash
# Makes the small files in this folder, from ffmpeg's test patterns. It needs ffmpeg, qpdf and Pillow.
set -euo pipefail
cd "$(dirname "$0")"
make() { ffmpeg -loglevel error -y "$@"; }
video=(-f lavfi -i testsrc=d=2:s=48x32:r=2) audio=(-f lavfi -i sine=d=2:r=8000)
h264=(-c:v libx264 -pix_fmt yuv420p -bsf:v filter_units=remove_types=6)
mkdir -p video audio pdf avif

make "${video[@]}" "${h264[@]}" video/index-last.mp4
make -i video/index-last.mp4 -c copy -movflags faststart video/index-first.mp4
make -display_rotation 90 -i video/index-last.mp4 -c copy video/turned.mp4
make "${video[@]}" "${h264[@]}" -g 2 -movflags frag_keyframe+empty_moov+dash+global_sidx+skip_trailer video/fragments.mp4
make "${video[@]}" -c:v libx265 -x265-params log-level=none -pix_fmt yuv420p video/hevc.mp4
make "${video[@]}" -c:v libaom-av1 -pix_fmt yuv420p video/av1.mp4
make "${video[@]}" -c:v mjpeg -q:v 31 video/mjpeg.mov
make "${video[@]}" -c:v libvpx-vp9 video/vp9.webm
make "${video[@]}" -c:v libvpx -f webm - >video/live.webm

for type in mp3 m4a ogg opus; do make "${audio[@]}" -b:a 8k audio/tone.$type; done
make -f lavfi -i 'aevalsrc=floor(t*8)/16:d=2:s=8000' -sample_fmt s16 -metadata_header_padding 0 audio/steps.flac

python - <<'PYTHON'
from PIL import Image

Image.new("1", (8, 8)).save("pdf/plain.pdf", save_all=True, append_images=[Image.new("1", (8, 8))] * 2)
# Red above blue.
image = Image.new("RGB", (32, 16), "blue")
image.paste("red", (0, 0, 32, 8))
turn = Image.Exif()
turn[274] = 6
image.save("avif/plain.avif")
image.save("avif/turned.avif", exif=turn)
image.save("avif/moving.avif", save_all=True, append_images=[image.rotate(180)])
image.putalpha(128)
image.save("avif/alpha.avif")
image.convert("RGB").save("avif/source.png")
PYTHON
make -i avif/source.png -c:v libaom-av1 -pix_fmt yuv444p10le avif/deep.avif
rm avif/source.png
qpdf --linearize --object-streams=generate pdf/plain.pdf pdf/linear.pdf
qpdf --encrypt user owner 256 -- pdf/plain.pdf pdf/locked.pdf
