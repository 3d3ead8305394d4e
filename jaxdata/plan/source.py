"""One snapshot of one source, bound to its layout and to the choices that the config asks for."""

import collections
import threading
import weakref

import numpy as np

from jaxdata.errors import ConfigError, suggest
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.layouts.presets import resolve
from jaxdata.plan import pages as paging
from jaxdata.plan.choices.chance import Chance
from jaxdata.plan.choices.context import check_context, cut_excerpts, with_first_turns
from jaxdata.plan.choices.crop import Crops
from jaxdata.plan.choices.dropout import Dropout
from jaxdata.plan.choices.named_references import NamedReferences
from jaxdata.plan.choices.pieces import AudioPieces, TextPieces, pieces_of, recut
from jaxdata.plan.choices.references import DrawnReferences
from jaxdata.plan.choices.speed import Speeds
from jaxdata.plan.choices.stated_lengths import LengthsOfTransform
from jaxdata.plan.config import PipelineConfig
from jaxdata.plan.eligibility import Eligibility, RowFit
from jaxdata.plan.examples import BareExamples, EarlierTurns, PlannedExamples
from jaxdata.plan.filters import Filter
from jaxdata.plan.lineage import same_records
from jaxdata.plan.modes import MODES
from jaxdata.plan.neighbours import Sameness
from jaxdata.plan.pages import Pages, Pooling
from jaxdata.plan.pool import SourcePool
from jaxdata.plan.reads import SourceReads, reads_of
from jaxdata.plan.selection import Selection
from jaxdata.plan.sizes import Sizes
from jaxdata.rules import NEWEST, Rules
from jaxdata.store.reading.snapshot import Snapshot

_KEPT_POOLS, _KEPT_EXAMPLES = 2, 1 << 16
"""A source keeps so many pools open, or more if together they have fewer examples than this."""
_PAGES_TO_ESTIMATE = 64


class BoundSource:
    """A source that pools can be opened from. Making one reads no index, and it knows nothing of weights or epochs.

    `number` is its place in the config, and `seed_number`, which is the same by default, keys its random choices. With
    `subset_of`, it keeps to the `subset` that an earlier source has drawn. `stated_lengths` is the method `lengths` of
    a transform that changes lengths.
    """

    def __init__(
        self,
        config: PipelineConfig,
        number: int,
        snapshot: Snapshot,
        rules: Rules = NEWEST,
        subset_of: "BoundSource | None" = None,
        seed_number: int | None = None,
        stated_lengths: LengthsOfTransform | None = None,
    ) -> None:
        self.snapshot, self.config, self.number, self.rules = snapshot, config.source(number), number, rules
        self.seed_number = number if seed_number is None else seed_number
        self.block, self.is_streamed = config.shuffle.block, MODES[config.batch.mode].cuts_examples
        reference, context = self.config.reference, self.config.context
        layout = resolve(self.config.layout, snapshot, rules)
        self.layout = BoundLayout(
            layout, snapshot, reference is not None and reference.fields, self.is_streamed, rules=rules
        )
        self.capacity = _capacity(config, self.layout)
        """A row's length in the main sequence, and then in each side."""

        self.chance = Chance(config.seed, self.seed_number, rules.has("pieces_own_chance"))
        self.crops = Crops(self.config, self.layout, self.chance, rules)
        has_speeds = self.config.augment and self.config.augment.speed
        self.speeds = Speeds(self.config, self.layout, self.chance) if has_speeds else None
        slowest = dict.fromkeys(self.speeds.slots, self.speeds.slowest) if self.speeds else {}
        self.sizes = Sizes(self.layout, self.crops.limits, slowest)
        self.dropout = Dropout(self.config, self.sizes, self.chance, rules)
        self.filter = Filter(snapshot, self.config.filter, self.audio_fields, rules)
        self.drawn_references, self.named_references = None, None
        if reference and reference.is_drawn:
            self.drawn_references = DrawnReferences(reference, self.sizes, self.capacity, self.chance, rules)
        elif reference:
            self.named_references = NamedReferences(snapshot, reference, self.filter, rules)
        self.same_conversation: Sameness | None = None
        self.turns_with_loss: Filter | None = None
        """Where conversations are cut into excerpts, the test of which turns have loss."""
        if context:
            check_context(context, self.sizes)
            self.same_conversation = Sameness(snapshot, [context.by])
            self.turns_with_loss = Filter(snapshot, context.loss, self.audio_fields, rules) if context.windows else None
        fit = self._row_fit()
        self.pieces = fit.pieces
        """How records that exceed a row are cut, if they are."""
        eligibility = Eligibility(self.config, self.sizes, self.filter, self.named_references, fit, rules)
        earlier = subset_of.selection if subset_of else None
        self.selection: Selection = Selection(
            self.config, snapshot, eligibility, rules, self.chance.key("subset"), earlier
        )
        self.stated_lengths = stated_lengths
        if stated_lengths and (context or isinstance(self.pieces, TextPieces)):
            raise ConfigError("A transform that changes lengths goes with neither `context` nor texts that are cut.")
        if self.speeds and self.config.crop and self.pieces:
            raise ConfigError("`augment.speed` goes with `crop` or with cutting long audio, but not with both.")
        self._pools: collections.OrderedDict[bytes | None, SourcePool] = collections.OrderedDict()
        self._pages_like: weakref.WeakKeyDictionary[SourcePool, Pages] = weakref.WeakKeyDictionary()
        self._opening = threading.Lock()
        self._count: int | None = None
        self._estimate: int | None = None

    # What the source is like

    @property
    def splits_records(self) -> bool:
        """Whether a record that exceeds a row becomes several examples."""
        return self.pieces is not None and self.config.too_long == "split"

    @property
    def divides_records(self) -> bool:
        """Whether its examples are cut from records or joined from several, at places that follow from lengths."""
        return self.is_streamed or self.pieces is not None or self.turns_with_loss is not None

    @property
    def count(self) -> int:
        """The examples in an epoch. Unless the manifest tells, this reads the whole index, once."""
        if self._count is None:
            if self.keeps_every_record:
                self._count = self.selection.in_split
            elif self.selection.is_small:
                self._count = self.pool(None).count
            else:
                pages = self.selection.pages(None)
                batches = np.array_split(pages, -(-paging.record_count(pages) // paging.SMALL_SOURCE))
                self._count = sum(SourcePool(self, each).count for each in batches)
        return self._count

    @property
    def estimated_count(self) -> int:
        """`count`, or for a large source, an estimate of it from some evenly spread pages."""
        if self._count is not None or self.selection.is_small or self.keeps_every_record:
            return self.count
        if self._estimate is None:
            pool, scale = self.sample_pool()
            self._estimate = round(pool.count * scale)
        return max(self._estimate, 1)

    @property
    def keeps_every_record(self) -> bool:
        """Whether the manifest shows that each record of the split is one example."""
        is_cut = self.pieces and self.pieces.totals(self.sizes.greatest())[0] > self.pieces.size
        return self.selection.keeps_all and not is_cut and self.turns_with_loss is None

    @property
    def longest(self) -> int:
        """The most positions that an example can take."""
        if self.config.context or self.stated_lengths:
            return int(self.capacity[0])
        return int(self.layout.length(self.sizes.greatest()).max())

    @property
    def bytes_per_example(self) -> float:
        """About what a segment reads: its records, or of a very long one, as much as fills a row."""
        record = self.snapshot.bytes_per_record(list(self.layout.fields), int(self.capacity[0]))
        waveforms = sum(field.is_waveform for field in self.layout.fields.values())
        record += waveforms * np.dtype(np.float32).itemsize * int(self.capacity.max())  # once they are decoded
        records = 1 + any(slot.foreign for slot in self.layout.slots)
        if self.config.context:
            records += self.config.context.turns or 8
        return record * records

    @property
    def audio_fields(self) -> list[str]:
        """The fields of an example's own audio: the layout's first, and any further targets of the same form."""
        own = self.layout.audio_field
        if own is None:
            return []
        fields = self.snapshot.fields
        slots = [slot for slot in self.layout.with_role("target") if slot not in self.layout.rejected_slots]
        targets = [self.layout.slots[slot].field for slot in slots]
        forms = {name: (type(each), each.width, each.frame_rate, each.codec) for name, each in fields.items()}
        return list(dict.fromkeys([own, *(name for name in targets if forms[name] == forms[own])]))

    # Pools

    def pool(self, pages: Pages | None) -> SourcePool:
        """The examples of some pages, or with None, of the whole source. The latest pools stay open."""
        key = None if pages is None else pages.tobytes()
        with self._opening:
            if key not in self._pools:
                pools = self._pools
                while len(pools) >= _KEPT_POOLS and sum(each.count + 64 for each in pools.values()) > _KEPT_EXAMPLES:
                    pools.popitem(last=False)
                pools[key] = SourcePool(self, pages)
            self._pools.move_to_end(key)
            return self._pools[key]

    def placed_by(self, record: int) -> int:
        """The record whose page decides in which pool this one comes. It differs for a turn of an excerpt."""
        if self.same_conversation is None or self.turns_with_loss is None:
            return record
        turns, firsts = with_first_turns(np.array([record]), self.same_conversation, self.config.split)
        return int(firsts[turns == record][0])

    def sample_pool(self) -> tuple[SourcePool, float]:
        """A pool of some evenly spread pages, and how many times as many records the whole source has."""
        pages = self.selection.pages(None)
        sample = paging.spread(pages, _PAGES_TO_ESTIMATE)
        return SourcePool(self, sample), paging.record_count(pages) / paging.record_count(sample)

    def pool_around(self, records: np.ndarray, pooling: Pooling | None) -> SourcePool:
        """The pool of the pages that hold these records, or the whole source if that fits one pool."""
        if pooling is None or self.selection.in_split <= pooling.examples:
            return self.pool(None)
        return self.pool(paging.pages_holding(records, pooling.page, self.snapshot))

    def pool_like(self, other: SourcePool) -> SourcePool:
        """The pool that has what is left here of another source's pool, which may be of an ancestor of this data."""
        if other.pages is None or other.source.snapshot.fingerprint == self.snapshot.fingerprint:
            return self.pool(other.pages)
        if (pages := self._pages_like.get(other)) is None:
            records = same_records(other.members.all(), other.source.snapshot, self.snapshot)
            pages = self._pages_like[other] = paging.pages_holding(records, paging.PAGE, self.snapshot)
        return self.pool(pages)

    # Examples that another phase of the run has picked

    def same_records(self, records: np.ndarray, snapshot: Snapshot) -> np.ndarray:
        """For records of `snapshot`, the records with the same ids that take part here, or -1."""
        records = same_records(records, snapshot, self.snapshot)
        return np.where(self.selection.takes_part(records), records, -1)

    def surviving(self, bare: BareExamples, snapshot: Snapshot) -> tuple[BareExamples, np.ndarray]:
        """Those of another source's examples that are eligible here too, and their numbers among `bare`.

        The other source read `snapshot`, under a looser filter or before this dataset was derived from it. An excerpt
        of a conversation only loses the turns that are gone.
        """

        def here(records: np.ndarray) -> np.ndarray:
            records = same_records(records, snapshot, self.snapshot)
            return np.where(self.selection.eligible(records), records, -1)

        if self.turns_with_loss and bare.turns:
            turns = here(bare.all_turns())
            survivors = EarlierTurns(bare.turns.counts + 1, turns).sums(turns >= 0)
            kept = np.flatnonzero(survivors)
            turns, lasts = turns[turns >= 0], np.cumsum(survivors)[kept] - 1
            return BareExamples(turns[lasts], turns=EarlierTurns(survivors[kept] - 1, np.delete(turns, lasts))), kept
        records = here(bare.record)
        kept = np.flatnonzero(records >= 0)
        return self._own_form(bare._replace(record=records)).take(kept), kept

    def recut(self, bare: BareExamples) -> tuple[BareExamples, np.ndarray]:
        """Cuts one epoch's examples anew for this source's row. For each new one, it also names one of the old ones."""
        bare = self._own_form(bare)
        if bare.start is not None:
            return recut(bare, self.pieces.size if self.pieces else None)
        if bare.turns is None or self.config.context is None:
            return bare, np.arange(len(bare.record))
        counts = bare.turns.counts + 1
        parents = np.repeat(np.arange(len(counts)), counts)
        firsts = (np.cumsum(counts) - counts)[parents]
        excerpts = cut_excerpts(bare.all_turns(), firsts, self.sizes, self.capacity, self.config.context)
        return excerpts.pick(np.arange(len(excerpts))), parents[excerpts.firsts]

    def _own_form(self, bare: BareExamples) -> BareExamples:
        """The examples without what is chosen anew each time that they are planned."""
        if self.turns_with_loss:
            return BareExamples(bare.record, turns=bare.turns)
        return bare._replace(turns=None) if self.is_streamed or self.splits_records else BareExamples(bare.record)

    # Reading planned examples

    def reads(self, planned: PlannedExamples) -> SourceReads:
        """Which stretch of each field these examples use, and which earlier turns."""
        return reads_of(self, planned)

    def first_positions(self, planned: PlannedExamples) -> np.ndarray:
        """Where each example begins in its laid-out record. That is 0, except for the later pieces of a text."""
        if not isinstance(self.pieces, TextPieces):
            return np.zeros(planned.size, np.int64)
        bare, sizes = planned.bare, planned.sizes[:, : len(self.layout.slots)]
        return self.pieces.positions(bare, sizes, self.layout_noise(bare, planned.epoch))[0]

    def example_hashes(self, purpose: str, planned: PlannedExamples) -> np.ndarray:
        """63 random bits for each example, which are new for each purpose, epoch and piece."""
        return self.chance.bits((purpose,), planned.epoch, planned.record, planned.start)

    def dropped(self, name: str, planned: PlannedExamples) -> np.ndarray | None:
        """Which examples lose a value by dropout. None means that none can."""
        return self.dropout.dropped({name}, planned.epoch, planned.record, planned.start)

    def layout_noise(self, bare: BareExamples, epochs: np.ndarray) -> np.ndarray | None:
        """The bits from which the layout makes its own choices, if it makes any. All pieces of a text share them."""
        if not self.layout.is_random:
            return None
        return self.chance.bits(("layout",), epochs, bare.record, self.stretches_of_audio(bare).start)

    def stretches_of_audio(self, bare: BareExamples) -> BareExamples:
        """The examples with their ranges only if those count frames of audio."""
        return bare if isinstance(self.pieces, AudioPieces) else BareExamples(bare.record)

    def _row_fit(self) -> RowFit:
        too_long, fields = self.config.too_long, self.layout.fields.values()
        is_chat = self.rules.has("chats_stay_whole") and any(field.has_loss for field in fields)
        if self.is_streamed and is_chat:
            raise ConfigError(
                f"{self.snapshot} holds chats, and `mode: stream` would cut replies from prompts. Use `mode: pack`."
            )
        if self.is_streamed:
            return RowFit(None, None, "")
        if too_long not in ("split", "truncate"):
            why = "Documents and untranscribed audio can be cut with `too_long: split` or `truncate`."
        elif self.config.reference or self.config.context:
            why = "An example with a reference or a context is not cut."
        elif too_long == "split" and is_chat:
            why = "A chat is not split, since replies would lose their prompt. Give this source its own `too_long`."
        elif pieces := pieces_of(self.sizes, self.crops, self.capacity):
            return RowFit(self.capacity, pieces, "Only the audio is cut.")
        else:
            why = (
                f"`too_long: {too_long}` cuts plain text, or audio without text before it, and this layout is neither."
            )
        return RowFit(self.capacity, None, why)


def _capacity(config: PipelineConfig, layout: BoundLayout) -> np.ndarray:
    side_lengths = config.batch.side_lengths
    for side in side_lengths:
        if side not in layout.sides:
            raise ConfigError(f"batch.side_lengths: the layout has no side {side!r}. {suggest(side, layout.sides)}")
    defaults = {name: length or config.batch.length for name, length in layout.side_lengths.items()}
    return np.array([config.batch.length, *(defaults | side_lengths).values()])
