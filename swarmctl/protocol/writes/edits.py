"""What each write does to a key's slots. One that is refused has changed nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import cast

from swarmctl.model import limits
from swarmctl.model.encoding.values import check_encoded, check_text, decode, encode
from swarmctl.model.errors import InvalidInput, LimitExceeded, NotShardable, Unavailable, WrongKind
from swarmctl.model.keys import sharding
from swarmctl.model.keys.context import UNSEEN, Context, Seen
from swarmctl.model.keys.sharding import CREATE, DELETE, Change
from swarmctl.model.keys.write import Write, check_step
from swarmctl.model.recording.usage import check_ignores_total
from swarmctl.model.slots import kinds
from swarmctl.model.slots.bookkeeping import NO_TALLY, Marker, deleted_tally, stepped
from swarmctl.model.slots.clock import covers, join
from swarmctl.protocol.keyspace import key_view, op_ids
from swarmctl.protocol.keyspace.deletes import Deletes, spelt_out
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.keyspace.generations import with_retired
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.runtime.environment import EditEnvironment
from swarmctl.protocol.writes.blind import blind_change
from swarmctl.protocol.writes.edit import Edit, Observer
from swarmctl.protocol.writes.sharded import Sharder

_OWN_TAGS = {kind: {*tags, kinds.LEASE, kinds.CLEARED} for kind, tags in kinds.TAGS.items()}
_OF_WHOLE_KEYS = frozenset(("put", "delete"))
_OF_ONE_SLOT = frozenset(("put_own", "incr", "add", "discard", "set_field", "delete_field", "append"))


def _is_simple(op: str, context: Context) -> bool:
    return op != "delete" and not (context.others or context.folded)


def _is_dict(encoded: bytes) -> bool:
    return encoded[0] >> 4 == 0x8 or encoded[0] in (0xDE, 0xDF)


class Edits:
    def __init__(self, env: EditEnvironment, author: Author, membership: Membership) -> None:
        self._env = env
        self._store = env.store
        self._author = author
        self._deletes = Deletes(env, author)
        self._sharder = Sharder(env, author, self._deletes)
        self.observer = Observer(env, membership)
        self._by_op: dict[str, Callable[[Edit], Iterator[None] | None]] = {
            "put": self._put,
            "put_own": self._put_own,
            "incr": self._incr,
            "add": self._add,
            "discard": self._discard,
            "set_field": self._set_field,
            "delete_field": self._delete_field,
            "append": self._append,
            "delete": self._delete,
            "shard": self._sharder.shard,
            "unshard": self._sharder.unshard,
        }

    def is_short(self, write: Write) -> bool:
        """Whether it is a plain write with no `op_id` that `apply` makes at once, with a dot, or else refuses."""
        op, context = write.op, write.context
        if write.op_id is not None or write.conditional or write.extent or (context and not _is_simple(op, context)):
            return False
        return self._store.tags(write.key) <= kinds.PLAIN_REGISTER if op in _OF_WHOLE_KEYS else op in _OF_ONE_SLOT

    def apply(self, edit: Edit) -> Iterator[None] | None:
        """What may be long is returned as steps for the caller to take."""
        write = edit.write
        if write.op not in self._by_op:
            raise InvalidInput(f"This replica knows no write called {write.op!r}. Upgrade it with `swarmctl up`.")
        if write.context and write.context.others:
            if not covers(self._store.progress, write.context.others.clock):
                raise Unavailable(
                    f"{self._env.name} does not yet have all that the context saw of {write.key!r}, so nothing was "
                    "written. Try again, or read the key here and use that context."
                )
            edit = edit._replace(write=write._replace(context=with_retired(self._store, write.context)))
        steps = self._by_op[write.op](edit)
        if write.op_id is None:
            return steps
        if steps is None:
            self._record(edit, write.op_id)
        return steps and self._then_record(steps, edit, write.op_id)

    def _then_record(self, steps: Iterator[None], edit: Edit, op_id: str) -> Iterator[None]:
        yield from steps
        self._record(edit, op_id)

    def _record(self, edit: Edit, op_id: str) -> None:
        name = op_ids.name_of(edit.writer, edit.write.key, op_id)
        op_ids.record(self._env, self._author, edit.writer, name, op_ids.FirstCall(edit.call))

    def _put(self, edit: Edit) -> Iterator[None] | None:
        write, writer = edit.write, edit.writer
        key, value = write.key, check_encoded(write.value)
        is_edit = write.conditional and write.change and write.change.shape in ("fields", "same")
        if is_edit and key_view.kind_of(self._store, key) == "map":
            self._put_sharded(edit, "map")
            return None
        ruled = self._env.config.shard_kind_for(key) if self._env.config.shards and write.ttl is None else None
        if ruled == "per-agent" and write.context is None:
            self._sharder.follow_rule(key, "per-agent", writer)
        marker = self._check_kind(key, "register")
        if marker and marker.active:
            if self._is_seed(write, marker.kind):
                self._author.replace(key, kinds.REGISTER, value, writer)
                self.observer.write(edit, marker.kind, change=CREATE)
            else:
                self._put_sharded(edit, marker.kind)
            return None
        context = write.context
        seen = self._seen(write, kinds.REGISTER) if context else None
        before = self._store.get(key, kinds.REGISTER)
        change = self._change_made(write, value) if seen else blind_change(before, value, self._store.now)
        if context and context.folded:
            context = spelt_out(self._store, key, context)[0]
        shown = write.after_get
        overwrote = shown is not None and not all(each.is_covered_by(shown) for each in before.live)
        version = self._author.replace(key, kinds.REGISTER, value, writer, seen, self._expiry(edit))
        self.observer.write(edit, "register", depth=version.depth, change=change, overwrote=overwrote)
        # What the value took in from an earlier sharding must not be folded into it again.
        if folded := context.folded if context else marker and marker.kind:
            return self._deletes.erase(key, context, writer, [folded], edit.findings and edit.findings.through)
        if (
            ruled
            and write.conditional
            and not edit.in_transaction
            and change
            and sharding.suits(ruled, change, write.usage)
        ):
            self._sharder.follow_rule(
                key, ruled, writer
            )  # in the same decision, so no later `update` lands on the base
        return None

    def _is_seed(self, write: Write, kind: str) -> bool:
        """A delete leaves the key sharded. A value that makes it anew is its base, as that of a first one was."""
        is_whole = write.ttl is None and (write.context is None or write.if_absent)
        fits = is_whole and type(decode(cast(bytes, write.value))) in sharding.BASE_TYPES.get(kind, ())
        return fits and key_view.kind_of(self._store, write.key) is None

    def _put_sharded(self, edit: Edit, kind: str) -> None:
        write, writer = edit.write, edit.writer
        key, encoded = write.key, check_encoded(write.value)
        if write.ttl is not None:
            raise NotShardable(f"{key!r} is sharded as {kind}, or is a map, and only a whole value can have a `ttl`.")
        if (change := self._change_made(write, encoded)) is not write.change:
            write = write._replace(change=change)
        if write.conditional and kind == "per-agent":
            raise NotShardable(
                f"{key!r} is sharded as {kind}, where this write could not be atomic. Write it with a plain `put`, "
                "or undo the sharding first: `swarmctl shard KEY --undo`."
            )
        if kind == "per-agent":
            self._author.replace(key, kinds.named(kinds.ROW, writer), encoded, writer)
            self.observer.write(edit, kind)
            return
        value = decode(encoded)
        check_ignores_total(key, kind, write.usage)  # its client may have read the key before it was sharded
        added = sharding.translated(key, kind, write.change, value)
        if kind != "counter" and len(added) > limits.CHANGED_MEMBERS:
            raise LimitExceeded(
                f"The write would add or change {len(added):,} members of {key!r}, and the limit is "
                f"{limits.CHANGED_MEMBERS:,}. Make it in parts."
            )
        if kind == "map":
            is_checked_by_field = write.conditional and not edit.in_transaction
            if is_checked_by_field and len(added) > 1 and write.change and write.change.shape != "create":
                raise NotShardable(
                    f"{key!r} is a map, whose fields are each updated by themselves, and this write changes "
                    f"{len(added)}. Change one in each `update`, or use `transact`."
                )
            self._put_fields(edit, {name: encode(value[name]) if name in value else kinds.REMOVED for name in added})
            return
        if kind == "counter":
            self._add_to_shard(key, check_step(added), writer)
        else:
            for entry in [encode(item) for item in added]:
                self._author.append(key, entry, writer)
        self.observer.write(edit, kind, change=write.change)

    def _put_fields(self, edit: Edit, fields: dict[str, bytes]) -> None:
        write, writer = edit.write, edit.writer
        planned = []
        for name, value in fields.items():
            slot_id = kinds.named(kinds.FIELD, check_text(name, "field", may_be_empty=True))
            seen = self._seen(write, slot_id) or UNSEEN
            self._author.check(write.key, self._store.get(write.key, slot_id), value, seen)
            planned.append((name, slot_id, value, seen))
        for name, slot_id, value, seen in planned:
            version = self._author.replace(write.key, slot_id, value, writer, seen)
            self.observer.write(edit, "map", slot=name, depth=version.depth)

    def _put_own(self, edit: Edit) -> None:
        write, writer = edit.write, edit.writer
        value, slot_id = check_encoded(write.value), kinds.named(kinds.ROW, writer)
        self._start(write.key, "per-agent", writer)
        self._author.replace(write.key, slot_id, value, writer, self._seen(write, slot_id), self._expiry(edit))
        self.observer.write(edit, "per-agent")

    def _incr(self, edit: Edit) -> None:
        write, writer = edit.write, edit.writer
        step = check_step(write.value)
        self._start(write.key, "counter", writer)
        self._add_to_shard(write.key, step, writer)
        self.observer.write(edit, "counter")

    def add_up(self, increments: Sequence[tuple[Write, str]]) -> None:
        """Whole steps of one counter, each with its writer, as one write."""
        (first, _), (_, last_writer) = increments[0], increments[-1]
        self._start(first.key, "counter", last_writer)
        self._add_to_shard(first.key, sum([cast(int, write.value) for write, _ in increments]), last_writer)
        for write, writer in increments:
            self.observer.increment(write.key, writer)

    def _add_to_shard(self, key: str, step: float, writer: str) -> None:
        slot_id = kinds.named(kinds.SHARD, self._author.actor())
        shard, has_zeros = self._store.get(key, slot_id), kinds.ZERO in self._store.tags(key)
        deleted = deleted_tally(self._store.get(key, kinds.ZERO + slot_id[1:])) if has_zeros else NO_TALLY
        if (value := stepped(shard, deleted, step)) is None:
            raise LimitExceeded(f"This replica's share of {key!r} would pass 64 bits, or 1e300. Count a larger unit.")
        self._author.write(key, slot_id, shard, value, writer)

    def _add(self, edit: Edit) -> None:
        self._set_element(edit, check_encoded(edit.write.value))

    def _discard(self, edit: Edit) -> None:
        self._set_element(edit, None)

    def _set_element(self, edit: Edit, value: bytes | None) -> None:
        write, writer = edit.write, edit.writer
        slot_id = kinds.element_id(check_encoded(write.value))
        self._start(write.key, "set", writer)
        self._author.replace(write.key, slot_id, value, writer)
        self.observer.write(edit, "set")

    def _set_field(self, edit: Edit) -> None:
        self._write_field(edit, check_encoded(edit.write.value))

    def _delete_field(self, edit: Edit) -> None:
        self._write_field(edit, None)

    def _write_field(self, edit: Edit, value: bytes | None) -> None:
        write, writer = edit.write, edit.writer
        slot_id = kinds.named(kinds.FIELD, check_text(write.field, "field", may_be_empty=True))
        if self._start(write.key, "map", writer) and value is None:
            value = kinds.REMOVED
        version = self._author.replace(write.key, slot_id, value, writer, self._seen(write, slot_id))
        self.observer.write(edit, "map", slot=write.field, depth=version.depth)

    def _append(self, edit: Edit) -> None:
        write, writer = edit.write, edit.writer
        value = check_encoded(write.value)
        self._start(write.key, "log", writer)
        self._author.append(write.key, value, writer)
        self.observer.write(edit, "log")

    def _delete(self, edit: Edit) -> Iterator[None] | None:
        write = edit.write
        if write.context or write.extent or not self._store.tags(write.key) <= kinds.PLAIN_REGISTER:
            return self._delete_in_steps(edit)
        tombstone = self._author.replace(write.key, kinds.REGISTER, None, edit.writer)
        self.observer.write(edit, "register", depth=tombstone.depth, change=DELETE)
        return None

    def _delete_in_steps(self, edit: Edit) -> Iterator[None]:
        write, writer = edit.write, edit.writer
        key, issued, before = write.key, self._author.issued, self._store.get(write.key, kinds.REGISTER)
        kind = key_view.kind_of(self._store, key) or "register"
        context = write.context and spelt_out(self._store, key, write.context)[0]
        through = edit.findings and edit.findings.through
        for _ in self._deletes.erase(key, context or write.extent, writer, through=through):
            paused_at = self._author.issued
            yield
            issued += self._author.issued - paused_at  # other writes came in
        if self._author.issued == issued:
            # A tombstone of its own, so that "committed" never rests on another replica's pending one.
            seen = write.context.slots.get(kinds.REGISTER, UNSEEN) if write.context else None
            self._author.replace(key, kinds.REGISTER, None, writer, seen)
        after, depth = self._store.get(key, kinds.REGISTER), 0
        if kind == "register" and after.clock != before.clock:
            depth = max([version.depth for version in after.versions if version.value is None], default=0)
        self.observer.write(edit, kind, depth=depth, change=DELETE)

    def _check_kind(self, key: str, kind: str) -> Marker | None:
        tags = self._store.tags(key)
        if tags <= _OWN_TAGS[kind]:
            return None
        marker = key_view.marker_of(self._store, key)
        if marker and marker.active:
            found = None if kind in ("register", marker.kind) else marker.kind
        elif marker and (key_view.holds(self._store, key, "register") or key_view.holds(self._store, key, marker.kind)):
            found = None if kind == "register" else "register"
        elif key_view.holds(self._store, key, kind):
            found = None
        else:
            found = key_view.kind_of(self._store, key)
        if found:
            raise WrongKind(
                f"{key!r} is a {found}, and this write is for a {kind}. "
                f"Write it with {kinds.WRITTEN_BY[found]}, or delete it first, or use another key."
            )
        return marker

    def _start(self, key: str, kind: str, writer: str) -> bool:
        """Admit a write of any kind but register. Returns whether the key is a register sharded as that kind."""
        self._sharder.follow_rule(key, kind, writer)
        marker = self._check_kind(key, kind)
        if marker and not marker.active:  # the key was deleted after an undo, and now starts afresh
            self._author.replace(key, kinds.MARKER, None, writer)
        return bool(marker and marker.active)

    def _seen(self, write: Write, slot_id: bytes) -> Seen | None:
        """What the write's context saw of the slot."""
        if write.context is None:
            return None
        seen = write.context.of_slot(slot_id, slot := self._store.get(write.key, slot_id))
        if write.conditional:  # all that it did not see has expired or was cleared, and would else stay as a sibling
            return seen._replace(clock=join(seen.clock, slot.clock), depth=max(seen.depth, slot.depth))
        return seen

    def _expiry(self, edit: Edit) -> float | None:
        return edit.expires if edit.write.ttl is None else self._env.time.latest + edit.write.ttl

    def _change_made(self, write: Write, value: bytes) -> Change | None:
        """A context is too small to tell which fields of a large dict changed. The dict tells, if it is still here."""
        if write.context and write.change and write.change.shape == "replace" and not write.context.folded:
            slot, seen = self._store.get(write.key, kinds.REGISTER), write.context.slots.get(kinds.REGISTER, UNSEEN)
            if seen.values == len(slot.live) == 1 and slot.clock == seen.clock and _is_dict(value):
                return sharding.change_from(sharding.basis_of(decode(slot.values[0])), value)
        return write.change
