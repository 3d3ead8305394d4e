"""What a config asks of its parent: the fields to make or drop, and where groups and splits come from."""

import dataclasses
from typing import Any

from converters.config import Config
from converters.derive.join import JoinedTable
from converters.derive.parent import is_tokenised, stored_specs
from converters.derive.splits import SplitChange, split_change
from converters.derive.stored_columns import GROUP, StoredColumns
from converters.exports.field_keys import keys_from_values
from converters.fields.kinds import field_spec
from converters.fields.spec import Keys
from converters.reading import roles
from converters.reading.rows import SPLIT
from converters.recipes.kinds import LeftOut
from converters.recipes.request import from_columns, is_from_audio, merged
from jaxdata.errors import ConfigError, suggest
from jaxdata.fields import StringField, TimingsField
from jaxdata.store.format.tokenizer import load_tokenizer
from jaxdata.store.reading.snapshot import Snapshot


@dataclasses.dataclass
class DerivationRequest:
    """A derivation's config, with the keys of each field completed."""

    fields: dict[str, Keys]
    """The fields that are made in this job, whether new or in place of stored ones."""
    dropped: list[str]
    group: str | None
    split: str | dict[str, float] | None
    notes: list[str]
    raw_text: bool = True
    own_tokenizers: set[str] = dataclasses.field(default_factory=set)
    """The fields for which the config names a tokenizer. The others get one of the parent's."""
    splits: SplitChange = dataclasses.field(default_factory=SplitChange)

    def makes(self, name: str, parent: Snapshot) -> bool:
        """Whether a filter on this name tests values that the job is yet to make."""
        return name in self.fields or (name == "group" and name not in parent.fields and self.group != GROUP)


class RequestBuilder:
    """Completes a config from the parent's fields and the joined table's columns."""

    def __init__(self, config: Config, parent: Snapshot, table: JoinedTable | None) -> None:
        self._config, self._parent, self._specs, self._table = config, parent, stored_specs(parent.manifest), table
        self._stored = StoredColumns(parent)

    def request(self) -> DerivationRequest:
        config, given = self._config, self._given_fields()
        dropped = [name for name, keys in given.items() if keys is None]
        for name in dropped:
            if name not in self._parent.fields and not self._is_joined(name):
                raise ConfigError(f"fields.{name}: {self._parent} has no such field. {suggest(name, self._specs)}")
        request = DerivationRequest(
            {name: self._completed(name, keys) for name, keys in given.items() if keys is not None},
            dropped,
            config.group if "group" in config.model_fields_set else GROUP,
            config.split if "split" in config.model_fields_set else SPLIT,
            notes=[],
        )
        if self._table is not None:
            self._add_joined_columns(self._table, request)
        # A config may repeat how a stored field was made, and so change nothing.
        request.fields = {name: keys for name, keys in request.fields.items() if keys is not self._specs.get(name)}
        request.own_tokenizers = {name for name, keys in given.items() if keys and "tokenizer" in keys}
        request.raw_text = keeps_raw_text(config, self._parent)
        request.splits = split_change(self._parent.manifest, request.split)
        request.notes += [
            f"The examples of {name} stay in it. A share of 0 would release them." for name in request.splits.kept
        ]
        self._refuse_stale_alignments(request)
        return request

    def _given_fields(self) -> dict[str, Keys | None]:
        """The config's fields, with those that its top-level `tokenizer` and `codec` stand for."""
        config, given = self._config, dict(self._config.fields)
        if config.codec is not None:
            given.setdefault("codes", {})
            given["codes"] = given["codes"] if given["codes"] is None else {"codec": config.codec} | given["codes"]
        if config.tokenizer is not None:
            fields = self._specs | {name: keys for name, keys in given.items() if keys and "kind" in keys}
            names = [name for name, keys in fields.items() if is_tokenised(keys)]
            if isinstance(self._parent.fields.get("text"), StringField) and "text" not in names:
                names.append("text")
            if not names and (column := roles.find(roles.TEXT, self._table.columns if self._table else ())):
                names = ["text"]
                if (keys := given.get("text", {})) is not None:
                    given["text"] = {"kind": "text"} | ({} if "template" in keys else {"from": column}) | keys
            if not names:
                raise ConfigError(
                    f"tokenizer: {self._parent} has no text field. To tokenise a string field, name it, as in "
                    "fields.NAME=text. A field of tokens has no text to tokenise again."
                )
            for name in names:
                if (keys := given.get(name, {})) is not None:
                    given[name] = {"tokenizer": config.tokenizer} | keys
        return given

    def _completed(self, name: str, keys: Keys) -> Keys:
        """The keys that the user gave, over those of the stored field or the column that they start from."""
        stored = self._specs.get(name, {})
        as_made = self._parent.manifest.conversion.spec(name) or stored
        is_restated = (
            stored and _restates(keys, as_made) and "function" not in keys and not self._reads_table(name, stored)
        )
        if is_restated and not self._names_another_tokenizer(name, keys):
            return stored
        if is_from_audio(keys):
            kind = stored.get("kind", "latents" if name == "latents" else "codes")
            return {"kind": kind, "from": self._audio_column(name, keys)} | keys
        source = keys.get("from", name)
        if is_tokenised(stored):
            base = self._text_keys(name, keys)
        elif "function" in keys:
            base = {key: stored[key] for key in ("kind", "optional") if key in stored}
        elif stored and source == name and not (self._parent.fields[name].holds_frames and self._is_joined(name)):
            base = self._own_keys(name, keys)
        elif self._table is not None and isinstance(source, str) and self._is_joined(source):
            inferred = self._table.infer(source)
            base = {} if isinstance(inferred, LeftOut) else inferred
            if "codebook_size" in base and "codebook_size" in stored:
                base["codebook_size"] = stored["codebook_size"]
        elif isinstance(source, str) and source in self._parent.fields:
            base = self._own_keys(source, keys)
        else:
            base = {"kind": "text"} if "template" in keys else {}
        if not base and "kind" not in keys:
            raise ConfigError(f"fields.{name}: it has no `kind`, and is not stored. {suggest(name, self._specs)}")
        completed: Keys = merged({name: base} if base else {}, {name: keys})[name]
        if "function" in keys:
            completed = self._implied_by_arguments(name, completed) | completed
        if is_tokenised(completed) and "tokenizer" not in completed and "text" in self._specs:
            completed |= {key: value for key, value in self._specs["text"].items() if key == "tokenizer"}
        return completed

    def _implied_by_arguments(self, name: str, keys: Keys) -> Keys:
        """A function gets stored audio at its field's rate, and a null among its arguments gives a null."""
        fields = [self._parent.fields[each] for each in self._columns_of(name, keys) if each in self._parent.fields]
        rates = [field.sample_rate for field in fields if field.is_waveform]
        implied: Keys = {"sample_rate": rates[0]} if rates else {}
        return implied | ({"optional": True} if any(field.optional for field in fields) else {})

    def _text_keys(self, name: str, keys: Keys) -> Keys:
        stored = self._specs[name]
        if not is_tokenised(stored | keys):
            return stored
        if "{" not in stored.get("chat_template", "{") and "chat_template" not in keys:
            raise ConfigError(
                f"fields.{name}: its template was the file {stored['chat_template']!r:.200}, which is not in the "
                "dataset. State `chat_template` again."
            )
        if not self._names_another_tokenizer(name, keys):
            return stored
        for key in ("eos", "tags"):
            if isinstance(stored.get(key), int | dict) and key not in keys:
                raise ConfigError(
                    f"fields.{name}: its `{key}` ({stored[key]!r:.80}) holds ids of the old tokenizer. "
                    f"State `{key}` again for the new one."
                )
        return stored

    def _own_keys(self, name: str, keys: Keys) -> Keys:
        """The keys for a field that is made from the stored values of the field `name`."""
        field = self._parent.fields[name]
        if field.holds_tokens and not is_tokenised(self._specs[name]) and not self._is_joined(name):
            retokenised = "tokenizer" in keys and field.tokenizer and keys["tokenizer"] != field.tokenizer.name
            if retokenised or field.has_loss:
                raise ConfigError(
                    f"fields.{name}: {self._parent} got these tokens ready made, so they cannot be made again. "
                    "Supply new tokens or the text with `join`."
                )
        return keys_from_values(field)

    def _audio_column(self, name: str, keys: Keys) -> Any:
        if "from" in keys and (keys["from"] in self._stored or self._is_joined(keys["from"])):
            return keys["from"]
        stored = [each for each, field in self._parent.fields.items() if field.is_waveform]
        if len(stored) == 1 or "audio" in stored or self._is_joined("audio"):
            return stored[0] if len(stored) == 1 else "audio"
        if stored:
            raise ConfigError(f"{self._parent} has audio in {', '.join(stored)}. Pick one: fields.{name}.from=FIELD.")
        raise ConfigError(
            f"fields.{name}: {self._parent} stores no audio to encode. Convert the original source again with "
            "`overwrite: true`, which keeps the other encoded fields. A field of `kind: audio` there keeps the audio."
        )

    def _add_joined_columns(self, table: JoinedTable, request: DerivationRequest) -> None:
        """If the config names some of the table's columns, it gets just those. If it names none, it gets all."""
        columns = {name: self._joined_columns(name, keys) for name, keys in request.fields.items()}
        labels = {label for label in (request.group, request.split) if isinstance(label, str) and table.has(label)}
        read = labels.union(*columns.values())
        # A top-level `tokenizer` names no column, although it makes fields that read some.
        names_some = labels or any(columns.get(name) for name in self._config.fields)
        takes_all = not names_some if self._config.infer is None else self._config.infer
        left_out = []
        for column in table.columns:
            if column in read or column in request.dropped:
                continue
            inferred = table.infer(column)
            if column in request.fields or not (takes_all or column in self._config.filter):
                left_out.append(column)
            elif column in ("group", "split") and column not in self._parent.fields:
                if column not in self._config.model_fields_set:
                    setattr(request, column, column)
            elif isinstance(inferred, LeftOut) and column not in self._specs:
                if inferred.stops:
                    raise ConfigError(f"join: cannot take the column {column} of {table}: {inferred.why}.")
                if not any(column in self._columns_of(name, keys) for name, keys in self._specs.items()):
                    request.notes.append(f"{column} of {table} is left out: {inferred.why}.")
            else:
                request.fields[column] = self._completed(column, {})
        self._remake_corrected_text(set(table.columns).difference(left_out, request.dropped), request)
        if left_out:
            request.notes.append(f"Not named under `fields`, and so left out of {table}: {', '.join(left_out)}.")

    def _remake_corrected_text(self, taken: set[str], request: DerivationRequest) -> None:
        """A joined column takes effect in each text field that reads it or is named like it, or else it is refused."""
        for name, stored in self._specs.items():
            if not is_tokenised(stored) or name in request.dropped:
                continue
            keys = request.fields.get(name, stored)
            if taken.intersection(self._joined_columns(name, keys)):
                request.fields[name] = dict(self._text_keys(name, {}) if keys is stored else keys)
            elif name in taken:
                columns = ", ".join(self._columns_of(name, keys))
                raise ConfigError(
                    f"join: {self._table} has a column {name!r}, but that field is made from the columns {columns}. "
                    f"Give the column one of these names, or make the field from it alone: fields.{name}.from={name}."
                )

    def _names_another_tokenizer(self, name: str, keys: Keys) -> bool:
        """By its contents, since files may have changed under one name, or be the same under two."""
        info = self._parent.fields[name].tokenizer
        return "tokenizer" in keys and (info is None or load_tokenizer(keys["tokenizer"])[1].identity != info.identity)

    def _refuse_stale_alignments(self, request: DerivationRequest) -> None:
        """Timings and arrays with `per` count the tokens or frames of other fields."""
        fields = self._parent.fields
        sequences = [name for name, field in fields.items() if field.holds_tokens or field.holds_frames]
        for name, field in fields.items():
            if name in request.dropped or name in request.fields:
                continue
            for other in sequences if isinstance(field, TimingsField) else filter(None, [field.per]):
                if other in request.fields or (other in request.dropped and other == field.per):
                    raise ConfigError(
                        f"fields.{name} counts the {fields[other].unit} of {other}, and would be wrong once that is "
                        f"made again or dropped. Make it again too, or drop it with fields.{name}=null."
                    )

    def _is_joined(self, column: Any) -> bool:
        return self._table is not None and isinstance(column, str) and self._table.has(column)

    def _reads_table(self, name: str, keys: Keys) -> bool:
        return self._table is not None and (self._is_joined(name) or bool(self._joined_columns(name, keys)))

    def _joined_columns(self, name: str, keys: Keys) -> list[str]:
        """The table's columns that a field reads."""
        joined = [joined_name(column, self._table, self._stored, [name]) for column in self._columns_of(name, keys)]
        return [column for column in joined if column is not None]

    @staticmethod
    def _columns_of(name: str, keys: Keys) -> list[str]:
        if is_tokenised(keys) and "tokenizer" in keys:
            return list(field_spec(name, keys).reads(name))
        return from_columns(name, keys)


def keeps_raw_text(config: Config, parent: Snapshot) -> bool:
    """As the config says, or else as the parent does."""
    if "raw_text" in config.model_fields_set:
        return config.raw_text
    return bool(parent.manifest.conversion.config.get("raw_text", True))


def joined_name(column: str, table: JoinedTable | None, stored: StoredColumns, fields: list[str]) -> str | None:
    """The table's column that stands for a column, if any. One named like a text field replaces that field's text."""
    if table is None:
        return None
    candidates = [column, *(name for name in fields if stored.only_column(name) == column)]
    return next((name for name in candidates if table.has(name)), None)


def _restates(keys: Keys, stored: Keys) -> bool:
    return all(stored.get(key) == value for key, value in keys.items())
