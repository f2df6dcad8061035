"""The one kind of file that is served: a picture that a row names, inside the images' folder."""

import re
from pathlib import Path

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import read_bytes

_LARGEST = 64 << 20
# By content. SVG is not among them, since it can hold a script.
_KINDS = {
    "png": rb"\x89PNG\r\n",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "bmp": rb"BM....\0\0\0\0",
    "avif": rb"....ftypavif",
}


def read_image(folder: str | None, name: str) -> tuple[str, bytes]:
    root = Path(folder or ".").expanduser().resolve()
    path = (root / name.replace("\0", "")).resolve()
    if not path.is_relative_to(root):
        raise CorpusmillError(f"{name} lies outside the image folder {root}, so it is not shown.")
    if not path.is_file():
        raise CorpusmillError(f"{name} is not in {root}. Name the images' folder with --image-dir.")
    data = read_bytes(path, 0, _LARGEST + 1)
    kind = next((kind for kind, magic in _KINDS.items() if re.match(magic, data, re.DOTALL)), None)
    if kind is None or len(data) > _LARGEST:
        raise CorpusmillError(f"{name} is not shown: only {', '.join(_KINDS)} are, up to 64 MB.")
    return f"image/{kind}", data
