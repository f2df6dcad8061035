"""Reading an image that a row names. No other file of the user's is ever served."""

import re
from pathlib import Path

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import read_bytes

_MAX_BYTES = 64 << 20
# A format is known by its first bytes. SVG is not served, since it can hold a script.
_MAGIC = {
    "png": rb"\x89PNG\r\n",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "bmp": rb"BM....\0\0\0\0",
    "avif": rb"....ftypavif",
}


def read_image(folder: str | None, name: str) -> tuple[str, bytes]:
    """Return the content type and the bytes of an image, which must lie inside the folder."""
    root = Path(folder or ".").expanduser().resolve()
    path = (root / name.replace("\0", "")).resolve()
    if not path.is_relative_to(root):
        raise CorpusmillError(f"{name} lies outside the image folder {root}, so it is not shown.")
    if not path.is_file():
        raise CorpusmillError(f"{name} is not in {root}. Name the images' folder with --image-dir.")
    data = read_bytes(path, 0, _MAX_BYTES + 1)
    kind = next((kind for kind, magic in _MAGIC.items() if re.match(magic, data, re.DOTALL)), None)
    if kind is None or len(data) > _MAX_BYTES:
        raise CorpusmillError(f"{name} is not shown: only {', '.join(_MAGIC)} are, up to 64 MB.")
    return f"image/{kind}", data
