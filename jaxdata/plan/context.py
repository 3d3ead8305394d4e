"""Conversations: the earlier turns that an example sees, and the windows into which whole conversations are cut."""

from collections.abc import Iterator

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.jit import kernel
from jaxdata.plan.config import Context
from jaxdata.plan.examples import EarlierTurns, Picks
from jaxdata.plan.filters import column_kind, name_keys, present
from jaxdata.plan.members import Members
from jaxdata.plan.sizes import Sizes
from jaxdata.store.format.manifest import digest
from jaxdata.store.format.records import ranges
from jaxdata.store.index import cache


class Conversations:
    """Lists a source's turns conversation by conversation, each in its order. A turn's place there is its rank."""

    def __init__(self, config: Context, sizes: Sizes, members: Members, length: int) -> None:
        self._config, self._sizes, self._members, self._length = config, sizes, members, length
        self._snapshot = sizes.layout.snapshot
        self._check()
        self._identity = digest([members.identity, config.by, config.order])
        table = cache.kept(f"turns-{self._identity}", 5 * members.size, np.int64, self._build)
        self._records, self._ranks, self._first_of_conversation, self._first_of_moment, self._positions_before = (
            np.split(table, members.size * np.arange(1, 5))
        )

    def earlier_turns(self, records: np.ndarray, lengths: np.ndarray) -> EarlierTurns:
        """For examples of these lengths, the latest earlier turns that fit into the rest of the row."""
        ranks = self._ranks[self._members.places(records)]
        end = self._first_of_moment[ranks]
        room = self._length - lengths
        first_that_fits = np.searchsorted(self._positions_before, self._positions_before[end] - room)
        first = np.clip(first_that_fits, self._first_of_conversation[ranks], end)
        if self._config.turns is not None:
            first = np.maximum(first, end - self._config.turns)
        return EarlierTurns(end - first, self._records[ranges(first, end - first)])

    def windows(self) -> "ConversationWindows":
        def cut() -> Iterator[np.ndarray]:
            own_lengths = [self._sizes.lengths(self._sizes.own(chunk))[:, 0] for chunk in self._chunks()]
            most_turns = self._config.turns or len(self._records)
            tables = (self._first_of_conversation, self._positions_before, np.concatenate(own_lengths))
            yield np.flatnonzero(_begins_window(*tables, self._length, most_turns))
            yield np.array([len(self._records)])

        key = f"windows-{self._identity}-{self._length}-{self._config.turns}"
        return ConversationWindows(self._records, cache.kept(key, len(self._records), np.int64, cut))

    def _chunks(self, records: np.ndarray | None = None) -> list[np.ndarray]:
        records = self._records if records is None else records
        return np.array_split(records, len(records) // (1 << 18) + 1)

    def _build(self) -> Iterator[np.ndarray]:
        records = np.concatenate(list(self._members.chunks()))
        conversations, times, known = self._conversations_and_times(records)
        order = np.lexsort((times, conversations, ~known))
        records, conversations, times = records[order], conversations[order], times[order]
        ranks = np.arange(len(records))
        yield records
        yield np.argsort(order)
        # A turn without a conversation or a time stands alone. Turns of one time do not precede each other.
        begins_conversation = np.append(True, conversations[1:] != conversations[:-1]) | ~known[order]
        begins_moment = begins_conversation | np.append(True, times[1:] != times[:-1])
        yield np.maximum.accumulate(ranks * begins_conversation)
        yield np.maximum.accumulate(ranks * begins_moment)
        layout = self._sizes.layout
        lengths = [layout.turn_lengths(self._sizes.own(chunk)) for chunk in self._chunks(records)]
        yield np.append(0, np.cumsum(np.concatenate(lengths)))

    def _conversations_and_times(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Also whether a record has both."""
        snapshot, by, order = self._snapshot, self._config.by, self._config.order
        kind = column_kind(snapshot, by)
        conversations = snapshot.column(by, "value")[records] if kind == "number" else name_keys(snapshot, by, records)
        known = conversations != 0 if kind == "group" else present(snapshot, by, records)
        if order is None:
            return conversations, records, known
        return conversations, snapshot.column(order, "value")[records], known & present(snapshot, order, records)

    def _check(self) -> None:
        snapshot, config = self._snapshot, self._config
        if not self._sizes.layout.has_turns:
            raise ConfigError("`context` needs a layout with a `repeat` part, such as `csm`.")
        kind = column_kind(snapshot, config.by)
        if kind not in ("string", "category", "number", "group"):
            raise ConfigError(
                f"context.by: expected `group`, or a string, category or number field, and {config.by!r} of "
                f"{snapshot} is {kind}."
            )
        if kind == "group" and "group" not in snapshot.index.columns:
            raise ConfigError(f"`context: {{by: group}}` needs groups. Convert {snapshot} with `group: COLUMN`.")
        if config.order and (kind := snapshot.field(config.order).kind) != "number":
            raise ConfigError(f"context.order: expected a number field, and {config.order!r} of {snapshot} is {kind}.")


class ConversationWindows:
    """Numbers the windows of all conversations. Each turn is in one."""

    def __init__(self, records: np.ndarray, edges: np.ndarray) -> None:
        self._records, self._edges = records, edges
        self.count = len(edges) - 1

    def pick(self, places: np.ndarray) -> Picks:
        first, last = self._edges[places], self._edges[places + 1] - 1
        turns = EarlierTurns(last - first, self._records[ranges(first, last - first)])
        return Picks(self._records[last], np.zeros_like(places), turns)


@kernel
def _begins_window(
    first_of_conversation: np.ndarray, positions_before: np.ndarray, own_lengths: np.ndarray, length: int, turns: int
) -> np.ndarray:
    """A window takes the turns of its conversation for as long as they fit."""
    begins = np.zeros(len(own_lengths), np.bool_)
    first = 0
    for rank in range(len(own_lengths)):
        needed = positions_before[rank] - positions_before[first] + own_lengths[rank]
        if first_of_conversation[rank] == rank or needed > length or rank - first >= turns:
            begins[rank] = True
            first = rank
    return begins
