"""The members of tar and zip archives, as streams. Nothing is unpacked onto the disk."""

import tarfile
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from corpusmill._read import formats
from corpusmill._read.streams import Stream, random_access

_MOST_PADDING = 1 << 20
PassOver = Callable[[str, str], None]


class _StrictHeader(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        """tarfile takes a missing or broken header for the archive's end."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


def tar_members(stream: Stream, format: str, pass_over: PassOver) -> Iterator[tuple[str, Stream]]:
    """In the order stored, since a compressed tar cannot be read in any other."""
    source: Any = stream
    with tarfile.open(fileobj=source, mode="r|", tarinfo=_StrictHeader, bufsize=1 << 16) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # else every header stays in memory
            name = member.name.removeprefix("./")
            if member.isdir():
                continue
            why = formats.passed_over([name], format, among_data=True).get(name)
            why = (
                formats.HIDDEN if formats.is_hidden(name) else why if member.isfile() else "a link"
            )
            if why:
                pass_over(name, why)
            elif content := tar.extractfile(member):
                yield name, Stream(content)
        # tarfile ends at the first block of zeros. The compressor's checksum also comes last.
        padding = 0
        while tar.fileobj and (rest := tar.fileobj.read(1 << 16)):
            padding += len(rest)
            if rest.strip(b"\0") or padding > _MOST_PADDING:
                raise tarfile.ReadError("more follows its end, as when two archives are joined")


def zip_members(stream: Stream, format: str, pass_over: PassOver) -> Iterator[tuple[str, Stream]]:
    with random_access(stream) as source, zipfile.ZipFile(source) as archive:
        members = sorted(
            (m for m in archive.infolist() if not m.is_dir()), key=lambda m: m.filename
        )
        visible = [m.filename for m in members if not formats.is_hidden(m.filename)]
        why = formats.passed_over(visible, format)
        for member in members:
            if formats.is_hidden(name := member.filename) or name in why:
                pass_over(name, why.get(name, formats.HIDDEN))
            elif member.flag_bits & 1:
                raise zipfile.BadZipFile(f"{name} has a password; unpack the archive first")
            else:
                with archive.open(member) as content:
                    yield name, Stream(content)
