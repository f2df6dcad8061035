"""Keeping a URL's secrets, which are its query and its login, out of files and messages."""

import re

# Outside the web, "?" may be a pattern's wildcard, and a name before "@" may be Azure's container.
_LOGIN = re.compile(r"(https?://)[^/\s]*@|(://)[^/\s:]*:[^/\s]*@")
_BEFORE_QUERY = r"(https?://[^?{stop}]*(?=\?)|://[^?{stop}]*(?=\?[\w.-]+=))"
_QUERY = re.compile(_BEFORE_QUERY.format(stop="") + r"\?(.*)", re.DOTALL)
# In a sentence, the punctuation after a URL is no part of it.
_QUERY_IN_TEXT = re.compile(_BEFORE_QUERY.format(stop=r"\s") + r"""\?\S*[^\s.,:;)'"]""")


def redacted_url(url: str) -> str:
    """Return a URL without its query and its login. Any other path stays as it is."""
    return _QUERY.sub(r"\1", _LOGIN.sub(r"\1\2", url)) if "://" in url else url


def redacted(message: str) -> str:
    """Do the same to every URL in a message, such as those that a library's error quotes."""
    return _QUERY_IN_TEXT.sub(r"\1", _LOGIN.sub(r"\1\2", message))


def query_of(url: str) -> str:
    found = _QUERY.search(url)
    return found[2] if found else ""
