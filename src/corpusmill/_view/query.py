"""What the page asks for."""

from corpusmill._base.errors import CorpusmillError


class Query(dict[str, str]):
    def number(self, name: str, count: int, first: int = 0) -> int:
        """One of `count` things that are numbered from `first`."""
        given = self.get(name) or str(first)
        given = str(first + count - 1) if given == "last" else given
        if not count:
            raise CorpusmillError(f"There is no {name} to show.")
        if (
            not (given.isascii() and given.isdecimal() and len(given) < 20)
            or not 0 <= int(given) - first < count
        ):
            raise CorpusmillError(
                f"There is no {name} {given[:40]}. Choose from {first} to {first + count - 1:,}."
            )
        return int(given)
