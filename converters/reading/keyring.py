"""Keeps the secrets of source URLs apart from the URLs.

A conversion names its files in ids, reports, errors and the dataset itself. So `admit` takes passwords and queries off
the URLs as the config is read, and only `unlock`, just before a request, puts them back. No other code sees them.
"""

from collections.abc import Iterable
from typing import Any

from converters.reading.patterns import braces
from jaxdata.errors import ConfigError
from jaxdata.urls import Secrets, is_http, split_secrets, with_secrets

_queries: dict[str, str] = {}
"""The query of each admitted file or folder, by its URL. A folder's also serves the files below it."""
_logins: dict[str, str] = {}
"""The login of each folder. As in a browser, one serves the files beside and below the one that it came with."""


class Admitted(tuple[Any, ...]):
    """Entries of `source` without their secrets. Unpickling it in a worker admits them there too."""

    given: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return admit, (self.given,)


def admit(entries: Iterable[Any]) -> Admitted:
    """Remembers the secrets of the entries that are URLs, and returns all entries without them."""
    given = tuple(entries)
    public = list(given)
    queries: dict[str, str] = {}
    for number, entry in enumerate(given):
        if not isinstance(entry, str) or "://" not in entry:
            continue
        public[number], secrets = split_secrets(entry)
        for url in braces(public[number]) if is_http(entry) else ():
            if queries.setdefault(url.rstrip("/"), secrets.query) != secrets.query:
                raise ConfigError(
                    f"source: two URLs of {url} differ only after the `?`. That part may be a secret and is not "
                    "stored, so they could not be told apart. Download the files, and convert those."
                )
            if secrets.login:
                _logins[url.rpartition("/")[0] if url.count("/") > 2 else url] = secrets.login
    _queries.update(queries)
    admitted = Admitted(public)
    admitted.given = given
    return admitted


def unlock(url: str) -> str:
    """The URL with the secrets that were admitted for it, unless it has its own."""
    public, own = split_secrets(url)
    return with_secrets(
        public, Secrets(own.login or _nearest(_logins, public), own.query or _nearest(_queries, public))
    )


def _nearest(known: dict[str, str], url: str) -> str:
    while "://" in url and url not in known:
        url = url.rpartition("/")[0]
    return known.get(url, "")
