"""The parameters of a request from the page."""

from corpusmill._base.errors import CorpusmillError


class Query(dict[str, str]):
    """A parsed query string."""

    def number(self, name: str, count: int, first: int = 0) -> int:
        """Return a parameter that picks one of `count` items, which are numbered from `first`.

        It may be "last". If it is missing, it picks the first.
        """
        if not count:
            raise CorpusmillError(f"There is no {name} to show.")
        last = first + count - 1
        given = self.get(name) or str(first)
        if given == "last":
            return last
        is_number = given.isascii() and given.isdecimal() and len(given) < 20
        if not is_number or not first <= int(given) <= last:
            raise CorpusmillError(
                f"There is no {name} {given[:40]}. Choose from {first} to {last:,}."
            )
        return int(given)
