"""From weights and supplies to each bucket's exact target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Context, Decimal
from fractions import Fraction
from itertools import groupby

from tokassets.base.errors import DataError
from tokassets.base.printable import some
from tokassets.mixtures.settings import MAX_PASSES, MAX_SIZE, Bucket, Mixture

_POWERS = Context(prec=12)  # decimal arithmetic gives the same digits on every machine
_MOST_NAMED = 5


@dataclass(frozen=True)
class Leaf:
    """A bucket as it is built: a declared one, or one value of its `by`."""

    name: str
    declared: str
    weight: Fraction | None = None  # from `weights`


def declared_leaves(mixture: Mixture) -> list[Leaf]:
    return [Leaf(name, name) for name in mixture.strata]


@dataclass(frozen=True)
class Reserve:
    """What one bucket can give, in the mixture's unit."""

    size: int  # in one pass
    spent: Sequence[int] = ()  # how much of each pass earlier stages have had

    def within(self, passes: int) -> int:
        return self.size * passes - sum(self.spent[:passes])

    def until(self, amount: Fraction) -> Fraction:
        """Return what is left before the whole chain has read that amount, pass after pass."""
        whole, rest = divmod(amount, self.size or 1)
        return self.within(whole) + max(Fraction(0), rest - sum(self.spent[whole : whole + 1]))

    def passes_for(self, need: int) -> int:
        """Return the fewest passes that give so much."""
        fewest = max(1, -(-need // max(1, self.size)))
        while self.size and self.within(fewest) < need:
            fewest += 1
        return fewest


@dataclass
class Targets:
    shares: list[Fraction]  # that the amounts follow
    amounts: list[int]
    notes: list[str] = field(default_factory=list)
    wished: dict[str, str] = field(default_factory=dict)  # the shares, before any was shared out


class Demand:
    """What a mixture asks of its buckets. Every list is in the order of `leaves`."""

    def __init__(self, mixture: Mixture, leaves: Sequence[Leaf]) -> None:
        self.mixture = mixture
        self.leaves = leaves
        strata = mixture.strata
        self.buckets: list[Bucket] = [strata[leaf.declared] for leaf in leaves]
        self._counts_passes = any(bucket.passes for bucket in self.buckets)

    def _weights(self, supplies: Sequence[int]) -> list[Fraction]:
        """Return the buckets' weights. Where they have `passes`, those are amounts."""
        weights = []
        for _, group in groupby(range(len(supplies)), lambda place: self.leaves[place].declared):
            places = list(group)
            bucket = self.buckets[places[0]]
            parts = [_part(bucket, self.leaves[place], supplies[place]) for place in places]
            parts = parts if any(parts) else [Fraction(1)] * len(parts)
            supply = sum(supplies[place] for place in places)
            whole = Fraction(bucket.weight or 0) or Fraction(bucket.passes or 0) * supply
            scale = whole / sum(parts)
            weights += [part * scale for part in parts]
        return weights

    def shares(self, supplies: Sequence[int]) -> list[Fraction]:
        return _normalised(self._weights(supplies))

    def apportion(self, shares: Sequence[Fraction], size: int) -> list[int]:
        """Return multiples of `align`, by largest remainder, that sum to `size` rounded up to
        one.
        """
        units = -(-size // self.mixture.align)
        exact = [share * units for share in shares]
        counts = [math.floor(amount) for amount in exact]
        by_remainder = sorted(range(len(exact)), key=lambda place: counts[place] - exact[place])
        for place in by_remainder[: units - sum(counts)]:
            counts[place] += 1
        return [count * self.mixture.align for count in counts]

    def holdout(self, supplies: Sequence[int]) -> list[int]:
        """Return the targets of a holdout that has the same weights as training."""
        shares, size = self.shares(supplies), self.mixture.holdout
        if self.mixture.when_short == "share":
            shares = _normalised([s * bool(n) for s, n in zip(shares, supplies, strict=True)])
        return self.apportion(shares, size if isinstance(size, int) else 0)

    def rooms(self, reserves: Sequence[Reserve]) -> list[int]:
        """Return the most that each bucket may give, in multiples of `align`."""
        return [
            reserve.within(bucket.most_passes) // self.mixture.align
            for reserve, bucket in zip(reserves, self.buckets, strict=True)
        ]

    def largest(self, shares: Sequence[Fraction], reserves: Sequence[Reserve]) -> int:
        """Return the largest size at which the weights hold."""
        is_shared = self.mixture.when_short == "share"
        pairs = [(n, s) for n, s in zip(self.rooms(reserves), shares, strict=True) if s]
        pairs = [(room, share) for room, share in pairs if room or not is_shared]
        total = sum(share for _, share in pairs)
        sizes = (math.floor(room * total / share) for room, share in pairs)
        return self.mixture.align * min(sizes, default=0)

    def asked(self, supplies: Sequence[int], reserves: Sequence[Reserve]) -> Targets:
        """Return the training targets, whether or not the reserves can meet them."""
        mixture, weights = self.mixture, self._weights(supplies)
        shares = _normalised(weights)
        if self._counts_passes:
            left = (r.until(w) if r.spent else w for r, w in zip(reserves, weights, strict=True))
            amounts = [amount // mixture.align * mixture.align for amount in left]
            asked = Targets(_normalised([*map(Fraction, amounts)]), amounts)
        else:
            size = mixture.size or self.largest(shares, reserves) or 1
            asked = Targets(shares, self.apportion(shares, size))
        return self._shared(asked, reserves) if mixture.when_short == "share" else asked

    def _shared(self, asked: Targets, reserves: Sequence[Reserve]) -> Targets:
        """Return targets that can be met.

        Each bucket that is short gives all that it may, and the others make up the size.
        """
        align, rooms = self.mixture.align, self.rooms(reserves)
        units = sum(asked.amounts) // align
        live = [place for place, share in enumerate(asked.shares) if share]
        is_met = all(need <= room * align for need, room in zip(asked.amounts, rooms, strict=True))
        if is_met or sum(rooms[place] for place in live) < units:
            return asked
        left, weight, short = Fraction(units), Fraction(1), set()
        for place in sorted(live, key=lambda place: rooms[place] / asked.shares[place]):
            if rooms[place] * weight < left * asked.shares[place]:
                left, weight = left - rooms[place], weight - asked.shares[place]
                short.add(place)
        shares = [
            (rooms[place] if place in short else share * left / weight) / Fraction(units)
            for place, share in enumerate(asked.shares)
        ]
        amounts = self.apportion(shares, units * align)
        named = [
            f"{self.leaves[n].name!r} gives {amounts[n]:,} of {asked.amounts[n]:,}"
            for n in sorted(short, key=lambda place: amounts[place] - asked.amounts[place])
        ]
        moved = sum(asked.amounts[place] - amounts[place] for place in short)
        note = (
            f"{moved:,} {self.mixture.unit_name} that some buckets lack went to the others, by "
            f"weight: {some(named, _MOST_NAMED)}."
        )
        wished = {leaf.name: str(s) for leaf, s in zip(self.leaves, asked.shares, strict=True)}
        return Targets(shares, amounts, [note], wished)

    def training(
        self, supplies: Sequence[int], reserves: Sequence[Reserve], hint: str = ""
    ) -> Targets:
        """Return the training targets, or refuse with the remedies.

        `hint` may explain an empty bucket.

        `supplies` decide the shares, and `reserves` what can be given.
        """
        mixture, unit = self.mixture, self.mixture.unit_name
        targets = self.asked(supplies, reserves)
        after = " after the holdout" if mixture.holdout else ""
        if mixture.simulate:
            after += " within `simulate`"
        rows = list(zip(self.leaves, self.buckets, reserves, targets.amounts, strict=True))
        for (leaf, bucket, reserve, need), share in zip(rows, targets.shares, strict=True):
            is_declared = leaf.name == leaf.declared and bucket.weight != 0
            is_wanted = share or (is_declared and mixture.when_short == "fail")
            if share and reserve.size and not (mixture.size or self._has_room(reserve, bucket)):
                raise DataError(
                    f"Earlier stages have read all of bucket {leaf.name!r}, and `max_passes` "
                    "counts along the whole chain. Raise it, remove the bucket, or set "
                    "`when_short: share`."
                )
            if not reserve.size and (is_wanted or not any(supplies)):
                raise DataError(
                    f"Bucket {leaf.name!r} has no {unit} left{after}. "
                    + (hint or "Check its sources, and the buckets before it.")
                )
            if need > reserve.within(MAX_PASSES):
                remedy = (
                    "`size`" if mixture.size else "`passes`" if bucket.passes else "`max_passes`"
                )
                raise DataError(
                    f"Not enough data: bucket {leaf.name!r} needs {need:,} {unit} and has "
                    f"{reserve.size:,}{after}, and a bucket makes at most {MAX_PASSES:,} passes. "
                    f"Lower {remedy}, or add sources."
                )
        if mixture.after and not (any(targets.amounts) and any(self.rooms(reserves))):
            setting = "passes" if self._counts_passes else "max_passes"
            raise DataError(
                f"Earlier stages have read all that `{setting}` allows, since it counts along the "
                "whole chain. Raise it, or add sources."
            )
        if not mixture.size and (total := sum(targets.amounts)) > MAX_SIZE:
            raise DataError(
                f"The weights and `max_passes` give {total:,} {unit}, and a mixture has at most "
                f"{MAX_SIZE:,}. Lower `max_passes`, or give a `size`."
            )
        within = "" if mixture.buckets else " in a bucket"
        short = [
            f"bucket {leaf.name!r} needs {need:,} {unit} and has {_left(reserve, bucket)}{after}, "
            f"so `max_passes: {reserve.passes_for(need)}`{within} would do"
            for leaf, bucket, reserve, need in rows
            if need > reserve.within(bucket.most_passes)
        ]
        if short:
            raise DataError(f"Not enough data: {self._shortage(short, targets, reserves)}.")
        return targets

    def _has_room(self, reserve: Reserve, bucket: Bucket) -> bool:
        return self.mixture.when_short == "share" or reserve.within(bucket.most_passes) > 0

    def _shortage(self, short: list[str], targets: Targets, reserves: Sequence[Reserve]) -> str:
        mixture, most = self.mixture, self.largest(targets.shares, reserves)
        more = (
            [f"and so are {len(short) - _MOST_NAMED:,} more short"]
            if len(short) > _MOST_NAMED
            else []
        )
        if mixture.when_short == "share":
            most = sum(self.rooms(reserves)) * mixture.align
        if mixture.simulate or self._counts_passes:
            smaller = f"Or lower `{'simulate' if mixture.simulate else 'passes'}`, or"
        elif most or mixture.align > 1:
            smaller = f"Or lower `size` to {most:,}, or" if most else "Or lower `align`, or"
        else:
            smaller = "Or"
        can_share = mixture.when_short == "fail" and len(short) < len(reserves)
        sharing = ", or set `when_short: share`" if can_share and len(reserves) > 2 else ""
        return f"{'; '.join(short[:_MOST_NAMED] + more)}. {smaller} add sources{sharing}"


def _left(reserve: Reserve, bucket: Bucket) -> str:
    if not any(reserve.spent):
        return f"{reserve.size:,}"
    return f"{reserve.within(bucket.most_passes):,} that earlier stages left"


def _part(bucket: Bucket, leaf: Leaf, supply: int) -> Fraction:
    """Return a leaf's weight among the buckets of the same `by`."""
    if leaf.weight is not None:
        return leaf.weight
    if bucket.alpha == 1 or not supply:
        return Fraction(supply)
    return Fraction(_POWERS.power(Decimal(supply), bucket.alpha))


def _normalised(weights: Sequence[Fraction]) -> list[Fraction]:
    total = sum(weights) or 1
    return [weight / total for weight in weights]
