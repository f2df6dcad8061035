"""The members of tar and zip archives, as streams. Nothing is unpacked onto the disk."""

import tarfile
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from corpusmill._read import formats
from corpusmill._read.blocks import InputFile
from corpusmill._read.passed_over import HIDDEN, reasons_to_pass_over
from corpusmill._read.streams import Stream, random_access

_MAX_PADDING = 1 << 20
_READ_SIZE = 1 << 16
_ZIP_ENCRYPTED = 1  # This is a bit among a zip member's flags.


class Member(NamedTuple):
    """A file in an archive. It has content, or else a reason why it is passed over."""

    name: str
    content: Stream | None = None  # It can be read only until the next member is asked for.
    reason: str = ""


class _StrictHeader(tarfile.TarInfo):
    """Makes a missing or broken header an error, where tarfile would take it for the end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


def tar_members(stream: Stream, file: InputFile) -> Iterator[Member]:
    """Yield the members as they are stored, since a compressed tar has no other order."""
    file_like: Any = stream
    with tarfile.open(
        fileobj=file_like, mode="r|", tarinfo=_StrictHeader, bufsize=_READ_SIZE
    ) as tar:
        while header := tar.next():
            # Without this, every header would stay in memory.
            tar.members.clear()  # type: ignore[attr-defined]
            if header.isdir():
                continue
            name = header.name.removeprefix("./")
            if formats.is_hidden(name):
                yield Member(name, reason=HIDDEN)
            elif not header.isfile():
                yield Member(name, reason="a link")
            # The later members are not known yet, so a README is taken to lie among data.
            elif reasons := reasons_to_pass_over([name], file.settings, among_data=True):
                yield Member(name, reason=reasons[name])
            elif content := tar.extractfile(header):
                yield Member(name, Stream(content))
        _check_end(tar)


def _check_end(tar: tarfile.TarFile) -> None:
    """Read on from the block of zeros where tarfile stops. A compressor's checksum comes last."""
    padding = 0
    while tar.fileobj and (rest := tar.fileobj.read(_READ_SIZE)):
        padding += len(rest)
        if rest.strip(b"\0") or padding > _MAX_PADDING:
            raise tarfile.ReadError("more follows its end, as when two archives are joined")


def zip_members(stream: Stream, file: InputFile) -> Iterator[Member]:
    """Yield the members in the order of their names, as those of a folder come."""
    with random_access(stream) as seekable, zipfile.ZipFile(seekable) as archive:
        headers = [header for header in archive.infolist() if not header.is_dir()]
        headers.sort(key=lambda header: header.filename)
        visible = [h.filename for h in headers if not formats.is_hidden(h.filename)]
        reasons = reasons_to_pass_over(visible, file.settings)
        for header in headers:
            name = header.filename
            if formats.is_hidden(name):
                yield Member(name, reason=HIDDEN)
            elif name in reasons:
                yield Member(name, reason=reasons[name])
            elif header.flag_bits & _ZIP_ENCRYPTED:
                raise file.error(f"{name} has a password; unpack the archive first.")
            else:
                with archive.open(header) as content:
                    yield Member(name, Stream(content))
