"""Resizes in Daft, with no padding or quality. Usage: photos_daft.py LIST OUTPUT BATCH_ROWS"""

import sys

import daft
from daft.functions import decode_image, download, encode_image, resize

urls, output, batch_rows = sys.argv[1:]
rows = daft.read_parquet(urls).into_batches(int(batch_rows))
images = decode_image(download(rows["url"], max_connections=16), mode="RGB")
rows.with_column("blob", encode_image(resize(images, 256, 256), "JPEG")).write_parquet(output)
