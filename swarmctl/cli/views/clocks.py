"""Vector clocks, as a person reads them."""

from collections import Counter
from collections.abc import Iterable, Mapping

from swarmctl.cli.terminal.wording import natural, some
from swarmctl.model.slots.clock import replica_of


def actor_labels(actors: Iterable[str]) -> dict[str, str]:
    """In natural order. An actor goes by its replica's name, unless that replica has had another."""
    ordered = sorted(set(actors), key=lambda actor: (natural(replica_of(actor)), actor))
    lives = Counter(map(replica_of, ordered))
    return {actor: actor if lives[replica_of(actor)] > 1 else replica_of(actor) for actor in ordered}


def shortfall(clock: Mapping[str, int], latest: Mapping[str, int], labels: Mapping[str, str]) -> str:
    """The widest gaps first: "agent-3 7/9, agent-1 0/1"."""
    gaps = {actor: latest[actor] - clock.get(actor, 0) for actor in labels}
    widest = sorted((actor for actor in gaps if gaps[actor] > 0), key=lambda actor: -gaps[actor])
    return some([f"{labels[actor]} {clock.get(actor, 0)}/{latest[actor]}" for actor in widest], 3)
