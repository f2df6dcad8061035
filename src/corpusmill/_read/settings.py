"""The settings that decide which records a file gives."""

from typing import TYPE_CHECKING, Annotated, Literal

from corpusmill._base.settings import Settings, about
from corpusmill._base.units import parse_size
from corpusmill._read.formats import FORMATS

if TYPE_CHECKING:  # A type checker cannot follow a `Literal` that is computed.
    FormatOption = str
else:
    FormatOption = Literal["auto", *FORMATS]


class ReadSettings(Settings, frozen=True, kw_only=True):
    """Reading files."""

    format: Annotated[FormatOption, about("For files whose names do not tell it.")] = "auto"
    encoding: Annotated[
        str | None, about("For files that are not Unicode, such as windows-1254.")
    ] = None
    document_per: Annotated[
        Literal["auto", "file", "paragraph", "line"],
        about(
            "In text files. auto: a file up to 1 MB, else paragraphs or lines joined to about 12 "
            "kB."
        ),
    ] = "auto"
    separator: Annotated[
        str | None, about("Ends each document in a text file; \\n is a new line.")
    ] = None
    delimiter: Annotated[
        str | None, about("The character between CSV cells. Detected by default.")
    ] = None
    quoting: Annotated[
        Literal["auto", "doubled", "backslash", "none"],
        about("How a quoted cell escapes quotes. With none, quotes are text."),
    ] = "auto"
    no_header: Annotated[
        bool, about("The CSV has no header, so its columns are 0, 1, 2 and so on.")
    ] = False
    hf_split: Annotated[str, about("The split of hf:// data sets.")] = "train"
    hf_config: Annotated[str | None, about("Their configuration.")] = None
    hf_revision: Annotated[str | None, about("Their revision.")] = None
    # Manifests store it as it was written, so it stays text.
    max_record_size: Annotated[str | int, about("A larger limit needs more --memory.")] = "16MB"

    @property
    def record_limit(self) -> int:
        """The size of the largest record, in bytes."""
        return parse_size(self.max_record_size, "--max-record-size")

    @property
    def reads_raw(self) -> bool:
        """Whether pages and documents are read in folders and archives."""
        return True

    @property
    def later_formats(self) -> tuple[str, ...]:
        """These formats were not known when the run began, and so are passed over."""
        return ()

    @property
    def passes_over_indices(self) -> bool:
        """Whether a dump's index is left out. With --format txt it is read."""
        return self.format != "txt"

    @property
    def reads_cells_as_shown(self) -> bool:
        """Whether a workbook is read as it is shown, without its hidden rows and columns."""
        return True

    @property
    def refuses_doubt(self) -> bool:
        """Whether an input is refused where a guess might leave some of its text out."""
        return True

    @property
    def joins_long_text(self) -> bool:
        """Whether the paragraphs or lines of a long text are joined into documents."""
        return True
