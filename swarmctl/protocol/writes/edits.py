"""What each write does to a key's slots. One that is refused has changed nothing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import cast

from swarmctl.model import limits
from swarmctl.model.encoding.packing import pack
from swarmctl.model.encoding.values import check_encoded, check_text, decode, encode
from swarmctl.model.errors import Conflict, InvalidInput, LimitExceeded, NotShardable, Unavailable, WrongKind
from swarmctl.model.keys import sharding
from swarmctl.model.keys.context import UNSEEN, Context, Extent, Seen
from swarmctl.model.keys.read import Read, fold, value_once_sharded
from swarmctl.model.keys.sharding import Change
from swarmctl.model.keys.write import Write, check_step
from swarmctl.model.recording.attempt import Attempt, Outcome
from swarmctl.model.slots import kinds
from swarmctl.model.slots.bookkeeping import NO_TALLY, Marker, deleted_tally, stepped
from swarmctl.model.slots.clock import covers, join
from swarmctl.model.slots.slot import as_of
from swarmctl.protocol.keyspace import key_view, op_ids
from swarmctl.protocol.keyspace.deletes import Deletes, spelt_out
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.keyspace.generations import with_retired
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.storage import Storage
from swarmctl.protocol.writes import conditions
from swarmctl.protocol.writes.large_keys import Findings

_OWN_TAGS = {kind: {*tags, kinds.LEASE, kinds.CLEARED} for kind, tags in kinds.TAGS.items()}
_LARGEST_COMPARED = 4096
"""A `put` without a context is compared with the value that it replaces, for the advice, only when that is cheap."""
_NO_CHANGE, _CREATE = Change(""), Change("create")


def becomes_plain(store: Storage, write: Write) -> bool:
    """Whether a conditional write is to a key sharded as a counter or a log, where writes commute.

    One that makes the key holds a default besides its step, and two of those would count the default twice.
    """
    if write.op != "put" or write.change == _CREATE or not (marker := key_view.marker_of(store, write.key)):
        return False
    is_for_another_kind = write.is_patch and not (write.context and write.context.folded == marker.kind)
    return marker.active and marker.kind in sharding.COMMUTING and not is_for_another_kind


def _is_dict(encoded: bytes) -> bool:
    return encoded[0] >> 4 == 0x8 or encoded[0] in (0xDE, 0xDF)


class Edits:
    def __init__(self, env: Environment, author: Author, membership: Membership) -> None:
        self._env = env
        self._store = env.store
        self._author = author
        self._membership = membership
        self._deletes = Deletes(env, author)
        self.waited = 0.0
        """How long the next write stood in line, for the contention log."""
        self._findings: Findings | None = None
        self._by_op: dict[str, Callable[[Write, str], Iterator[None] | None]] = {
            "put": self._put,
            "put_own": self._put_own,
            "incr": self._incr,
            "add": self._add,
            "discard": self._discard,
            "set_field": self._set_field,
            "delete_field": self._delete_field,
            "append": self._append,
            "delete": self._delete,
            "shard": self._shard,
            "unshard": self._unshard,
        }

    def apply(self, write: Write, writer: str, findings: Findings | None = None) -> Iterator[None] | None:
        """What may be long is returned as steps for the caller to take. With `findings`, a large key takes none."""
        if write.op not in self._by_op:
            raise InvalidInput(f"This replica knows no write called {write.op!r}. Upgrade it with `swarmctl up`.")
        if write.context and write.context.others and not covers(self._store.progress, write.context.others.clock):
            raise Unavailable(
                f"{self._env.name} does not yet have all that the context saw of {write.key!r}, so nothing was "
                "written. Try again, or read the key here and use that context."
            )
        is_checked = write.conditional and not becomes_plain(self._store, write)
        if is_checked and not (findings.is_as_read if findings else all(conditions.holds(self._store, write, writer))):
            self._refuse(write, writer)
        if write.context and write.context.others:
            write = write._replace(context=with_retired(self._store, write.context))
        self._findings = findings
        steps = self._by_op[write.op](write, writer)
        if steps is None:
            self._record(write, writer)
        return steps and self._then_record(steps, write, writer)

    def _then_record(self, steps: Iterator[None], write: Write, writer: str) -> Iterator[None]:
        yield from steps
        self._record(write, writer)

    def _record(self, write: Write, writer: str) -> None:
        if write.op_id is not None:
            op_ids.record(self._env, self._author, writer, write)

    def _put(self, write: Write, writer: str) -> Iterator[None] | None:
        key, value = write.key, check_encoded(write.value)
        is_edit = write.conditional and write.change and write.change.shape in ("fields", "same")
        if is_edit and key_view.kind_of(self._store, key) == "map":
            self._put_sharded(write, writer, "map")
            return None
        ruled = self._env.config.shard_kind_for(key) if self._env.config.shards and write.ttl is None else None
        if ruled == "per-agent" and write.context is None:
            self._follow_rule(key, "per-agent", writer)
        marker = self._check_kind(key, "register")
        if marker and marker.active:
            if self._is_seed(write, marker.kind):
                self._author.replace(key, kinds.REGISTER, value, writer)
                self._observe(write, writer, marker.kind, change=_CREATE)
            else:
                self._put_sharded(write, writer, marker.kind)
            return None
        seen = self._seen(write, kinds.REGISTER)
        change = self._change_made(write, value) if seen else self._blind_change(key, value)
        context = write.context
        if context and context.folded:
            context = spelt_out(self._store, key, context)[0]
        shown = write.after_get
        overwrote = shown is not None and not all(
            each.is_covered_by(shown) for each in self._store.get(key, kinds.REGISTER).live
        )
        version = self._author.replace(key, kinds.REGISTER, value, writer, seen, self._expiry(write))
        self._observe(write, writer, "register", depth=version.depth, change=change, overwrote=overwrote)
        # What the value took in from an earlier sharding must not be folded into it again.
        if folded := context.folded if context else marker and marker.kind:
            return self._erase(key, context, writer, [folded])
        if ruled and write.conditional and change and sharding.suits(ruled, change):
            self._follow_rule(key, ruled, writer)  # in the same decision, so no later `update` lands on the base
        return None

    def _erase(
        self, key: str, seen: Context | Extent | None, writer: str, only: Collection[str] = kinds.KINDS
    ) -> Iterator[None]:
        if self._findings and isinstance(seen, Context):
            self._deletes.clear(key, seen, self._findings.through, writer, only)
            return iter(())
        return self._deletes.erase(key, seen, writer, only)

    def _is_seed(self, write: Write, kind: str) -> bool:
        """A delete leaves the key sharded. A value that makes it anew is its base, as that of a first one was."""
        is_whole = write.ttl is None and (write.context is None or write.if_absent)
        fits = is_whole and type(decode(cast(bytes, write.value))) in sharding.BASE_TYPES.get(kind, ())
        return fits and key_view.kind_of(self._store, write.key) is None

    def _put_sharded(self, write: Write, writer: str, kind: str) -> None:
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
            self._observe(write, writer, kind)
            return
        value = decode(encoded)
        added = sharding.translated(key, kind, write.change, value)
        if kind != "counter" and len(added) > limits.CHANGED_MEMBERS:
            raise LimitExceeded(
                f"The write would add or change {len(added):,} members of {key!r}, and the limit is "
                f"{limits.CHANGED_MEMBERS:,}. Make it in parts."
            )
        if kind == "map":
            if write.conditional and len(added) > 1 and write.change and write.change.shape != "create":
                raise NotShardable(
                    f"{key!r} is a map, whose fields are each updated by themselves, and this write changes "
                    f"{len(added)}. Change one in each `update`, or keep fields that go together in a register."
                )
            self._put_fields(
                write, writer, {name: encode(value[name]) if name in value else kinds.REMOVED for name in added}
            )
            return
        if kind == "counter":
            self._add_to_shard(key, check_step(added), writer)
        else:
            for entry in [encode(item) for item in added]:
                self._author.append(key, entry, writer)
        self._observe(write, writer, kind, change=write.change)

    def _put_fields(self, write: Write, writer: str, fields: dict[str, bytes]) -> None:
        planned = []
        for name, value in fields.items():
            slot_id = kinds.named(kinds.FIELD, check_text(name, "field", may_be_empty=True))
            seen = self._seen(write, slot_id) or UNSEEN
            self._author.check(write.key, self._store.get(write.key, slot_id), value, seen)
            planned.append((name, slot_id, value, seen))
        for name, slot_id, value, seen in planned:
            version = self._author.replace(write.key, slot_id, value, writer, seen)
            self._observe(write, writer, "map", slot=name, depth=version.depth)

    def _put_own(self, write: Write, writer: str) -> None:
        value, slot_id = check_encoded(write.value), kinds.named(kinds.ROW, writer)
        self._start(write.key, "per-agent", writer)
        self._author.replace(write.key, slot_id, value, writer, self._seen(write, slot_id), self._expiry(write))
        self._observe(write, writer, "per-agent")

    def _incr(self, write: Write, writer: str) -> None:
        step = check_step(write.value)
        self._start(write.key, "counter", writer)
        self._add_to_shard(write.key, step, writer)
        self._observe(write, writer, "counter")

    def add_up(self, increments: Sequence[tuple[Write, str]]) -> None:
        """Whole steps of one counter, each with its writer, as one write."""
        (first, _), (_, last_writer) = increments[0], increments[-1]
        self._start(first.key, "counter", last_writer)
        self._add_to_shard(first.key, sum([cast(int, write.value) for write, _ in increments]), last_writer)
        now, disturbed = self._env.time.now, self._membership.disturbed
        for write, writer in increments:
            self._env.observe(Attempt(now, write.key, writer, "write", "counter", disturbed=disturbed))

    def _add_to_shard(self, key: str, step: float, writer: str) -> None:
        slot_id = kinds.named(kinds.SHARD, self._author.actor())
        shard, has_zeros = self._store.get(key, slot_id), kinds.ZERO in self._store.tags(key)
        deleted = deleted_tally(self._store.get(key, kinds.ZERO + slot_id[1:])) if has_zeros else NO_TALLY
        if (value := stepped(shard, deleted, step)) is None:
            raise LimitExceeded(f"This replica's share of {key!r} would pass 64 bits, or 1e300. Count a larger unit.")
        self._author.write(key, slot_id, shard, value, writer)

    def _add(self, write: Write, writer: str) -> None:
        self._set_element(write, writer, check_encoded(write.value))

    def _discard(self, write: Write, writer: str) -> None:
        self._set_element(write, writer, None)

    def _set_element(self, write: Write, writer: str, value: bytes | None) -> None:
        slot_id = kinds.element_id(check_encoded(write.value))
        self._start(write.key, "set", writer)
        self._author.replace(write.key, slot_id, value, writer)
        self._observe(write, writer, "set")

    def _set_field(self, write: Write, writer: str) -> None:
        self._write_field(write, writer, check_encoded(write.value))

    def _delete_field(self, write: Write, writer: str) -> None:
        self._write_field(write, writer, None)

    def _write_field(self, write: Write, writer: str, value: bytes | None) -> None:
        slot_id = kinds.named(kinds.FIELD, check_text(write.field, "field", may_be_empty=True))
        if self._start(write.key, "map", writer) and value is None:
            value = kinds.REMOVED
        version = self._author.replace(write.key, slot_id, value, writer, self._seen(write, slot_id))
        self._observe(write, writer, "map", slot=write.field, depth=version.depth)

    def _append(self, write: Write, writer: str) -> None:
        value = check_encoded(write.value)
        self._start(write.key, "log", writer)
        self._author.append(write.key, value, writer)
        self._observe(write, writer, "log")

    def _delete(self, write: Write, writer: str) -> Iterator[None]:
        key, issued, before = write.key, self._author.issued, self._store.get(write.key, kinds.REGISTER)
        kind = key_view.kind_of(self._store, key) or "register"
        context = write.context and spelt_out(self._store, key, write.context)[0]
        for _ in self._erase(key, context or write.extent, writer):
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
        self._observe(write, writer, kind, depth=depth, change=Change("delete"))

    def _shard(self, write: Write, writer: str) -> None:
        key, kind = write.key, sharding.check_kind(write.value)
        if any(rule.forbids and rule.matches(key) for rule in self._env.config.shards):
            raise NotShardable(f"{key!r} is under `never_shard` in the inventory. Take it out there first.")
        marker = key_view.marker_of(self._store, key)
        if not (marker and marker.active and marker.kind == kind):
            found = key_view.kind_of(self._store, key)
            sharding.check_is_register(key, found, marker.kind if marker and marker.active else None)
            value_once_sharded(read := self._read(key), kind)
            if marker and marker.kind != kind and key_view.holds(self._store, key, marker.kind):
                self._absorb(read, marker.kind, writer)
        self._author.replace(key, kinds.MARKER, pack(Marker(kind, active=True)), writer)

    def _follow_rule(self, key: str, kind: str, writer: str) -> None:
        """Shard the key if the inventory says so. One whose sharding was undone stays as it is.

        A plain write may do this too. An `update` decided meanwhile read only the base, so it and the shards add up.
        """
        store = self._store
        if (
            not self._env.config.shards
            or key_view.marker_of(store, key)
            or self._env.config.shard_kind_for(key) != kind
        ):
            return
        fits = all(sharding.fits(kind, each) for each in store.get(key, kinds.REGISTER).live)
        if fits and key_view.kind_of(store, key) in (None, "register", kind):
            self._author.replace(key, kinds.MARKER, pack(Marker(kind, active=True)), writer)

    def _unshard(self, write: Write, writer: str) -> None:
        marker = key_view.marker_of(self._store, write.key)
        if not (marker and marker.active):
            raise WrongKind(f"{write.key!r} is not sharded, so there is nothing to undo.")
        if (read := self._read(write.key)).sharded == read.kind:
            self._absorb(read, marker.kind, writer)
        self._author.replace(write.key, kinds.MARKER, pack(Marker(marker.kind, active=False)), writer)

    def _absorb(self, read: Read, kind: str, writer: str) -> None:
        """Move the folded value into the register. Siblings stay, and so do base versions that were left out of it."""
        values = [encode(sibling) for sibling in read.siblings]
        if kind == "per-agent" and read.sharded:  # no row saw the others
            values = [*(row for row in map(encode, read.rows.values()) if row != values[-1]), values[-1]]
        for number, value in enumerate(values):
            slot = self._store.get(read.key, kinds.REGISTER)
            kept = slot.live if number else [each for each in slot.live if not sharding.fits(kind, each)]
            self._author.write(read.key, kinds.REGISTER, slot, value, writer, slot.depth + (not number), None, kept)
        list(self._erase(read.key, read.seen(), writer, [kind]))

    def _read(self, key: str) -> Read:
        """As a register or a sharded one. It leaves out the elements of a set that was made under the same key."""
        if self._findings is None:
            return fold(key, dict(key_view.readable(self._store, key, without=[kinds.ELEMENT])))
        if self._findings.members is None:
            raise LimitExceeded(
                f"{key!r} takes over {limits.VALUE_BYTES:,} bytes, which is more than a register holds. "
                "Leave it sharded, or delete some of it first."
            )
        rest = key_view.readable(self._store, key, without=[kinds.ENTRY, *kinds.MEMBERS])
        return fold(key, {**self._findings.to_erase, **dict(rest)}, members=self._findings.members)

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
        self._follow_rule(key, kind, writer)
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

    def _expiry(self, write: Write) -> float | None:
        return None if write.ttl is None else self._env.time.latest + write.ttl

    def _change_made(self, write: Write, value: bytes) -> Change | None:
        """A context is too small to tell which fields of a large dict changed. The dict tells, if it is still here."""
        if write.context and write.change and write.change.shape == "replace" and not write.context.folded:
            slot, seen = self._store.get(write.key, kinds.REGISTER), write.context.slots.get(kinds.REGISTER, UNSEEN)
            if seen.values == len(slot.live) == 1 and slot.clock == seen.clock and _is_dict(value):
                return sharding.change_from(sharding.basis_of(decode(slot.values[0])), value)
        return write.change

    def _refuse(self, write: Write, writer: str) -> None:
        if not write.if_absent:  # that is no retry: whoever loses is done
            kind = "per-agent" if write.op == "put_own" else key_view.kind_of(self._store, write.key) or "register"
            fields = write.change.fields if write.change and kind == "map" else ()
            self._observe(write, writer, kind, outcome="retry", slot=fields[0] if fields else "", change=write.change)
        raise Conflict(f"{write.key!r} is not as the write expects.")

    def _blind_change(self, key: str, value: bytes) -> Change:
        held = as_of(self._store.get(key, kinds.REGISTER), self._store.now).values
        if not held:
            return Change("create")
        if held[-1] == value:
            return Change("same")
        if len(value) > _LARGEST_COMPARED or len(held[-1]) > _LARGEST_COMPARED:
            return Change("replace")
        return sharding.change_from(sharding.basis_of(decode(held[-1])), value)

    def _observe(
        self,
        write: Write,
        writer: str,
        kind: str,
        *,
        outcome: Outcome = "write",
        slot: str = "",
        depth: int = 0,
        change: Change | None = None,
        overwrote: bool = False,
    ) -> None:
        shape, number, fields = change or _NO_CHANGE
        blind = write.op == "put" and write.context is None
        delta = number if shape == "delta" else 0
        wall, disturbed = self._env.time.now, self._membership.disturbed
        self._env.observe(
            Attempt(
                wall,
                write.key,
                writer,
                outcome,
                kind,
                slot,
                depth,
                write.seconds,
                shape,
                blind,
                fields,
                delta,
                disturbed,
                self.waited,
                write.after_get is not None,
                overwrote,
            )
        )
