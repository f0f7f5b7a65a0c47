"""The asset `candidates/NAME`: a sweep's mixtures, each of which is `sweep/NAME/N`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash

from tokassets.base.arrays import Floats
from tokassets.base.errors import DataError
from tokassets.base.findings import NOTABLE_SHARE, Findings, Question
from tokassets.base.printable import some
from tokassets.base.settings import SettingError
from tokassets.compute.disk_arrays import chunks
from tokassets.mixtures.inputs import with_lacking_annotations
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.settings import Mixture
from tokassets.mixtures.stage import MixtureStage
from tokassets.reading.text_hashes import lack_hashes
from tokassets.recipe.outcome import Made, StoredUnit
from tokassets.recipe.pages import Metadata
from tokassets.recipe.stage import AnyStage, Context, Family, Project
from tokassets.sources.lists import NamedFile
from tokassets.store.files import Store
from tokassets.store.manifest import Manifest, fingerprint
from tokassets.store.refs import Ref
from tokassets.sweeps.draws import drawn_candidates
from tokassets.sweeps.planning import Design, plan_candidates
from tokassets.sweeps.settings import MAX_BUCKETS, MAX_CANDIDATES, CandidatesFile, Sweep
from tokassets.sweeps.tables import KEYS, SEED, RunTable

SWEEP_PREFIX = "sweep"
_DIGEST_LENGTH = 12
_IDENTIFYING = ("hash_high", "hash_low", "length", "trained")  # of a document
_LEAST_ROOM = 1.001  # the sum of caps below which every candidate is the same


@dataclass(frozen=True)
class PlannedCandidate:
    folder: str  # of its mixture
    data: str  # a hash of its texts and their order, wherever their files are
    shares: list[float]  # as they were achieved
    size: int

    @property
    def digest(self) -> str:
        return self.data[:_DIGEST_LENGTH]


@dataclass(frozen=True)
class CandidatesDetails:
    buckets: list[str]
    prior: list[float]  # the shares of their supplies
    caps: list[float]  # the largest share that each can fill
    candidates: list[PlannedCandidate] = field(default_factory=list)
    file: str | None = None  # the digest of the table that gave them


@dataclass(kw_only=True)
class CandidatesManifest(Manifest):
    KIND = "candidates"

    details: CandidatesDetails

    def lineage(self) -> list[str]:
        return [candidate.folder for candidate in self.details.candidates]

    def read_through(self) -> list[str]:
        return self.lineage()

    def data_digest(self, store: Store) -> str:
        """Return each candidate's digest in turn, so that the log shows which have changed."""
        return " ".join(candidate.digest for candidate in self.details.candidates)


@dataclass(frozen=True)
class _Planned:
    base: MixtureManifest
    details: CandidatesDetails  # with no candidates yet
    designs: list[Design]
    lacking: list[Design]


class CandidateStage(MixtureStage):
    """One candidate. Its sources, markers and validation are those of the sweep's mixture."""

    prefix = SWEEP_PREFIX

    def __init__(self, family: "CandidatesStage", number: int) -> None:
        base = family.mixture
        super().__init__(family.project, f"{family.name}/{number}", base.stated, base.written)
        self._base, self.inputs = base, [family]

    @cached_property
    def settings(self) -> Mixture:
        return self._base.settings

    @cached_property
    def lenders(self) -> list[Any]:
        return self._base.lenders

    @cached_property
    def forerunners(self) -> list[Any]:
        return []


class CandidatesStage(Family[CandidatesManifest, _Planned]):
    prefix = "candidates"
    group = "candidates"
    is_helper = True
    noun = "sweep"
    manifest_type = CandidatesManifest
    member_kind = MixtureStage
    rows_are = "candidates"
    is_partitioned = False
    has_ledger = False
    settings: Sweep

    def __init__(self, project: Project, name: str, settings: Sweep) -> None:
        super().__init__(project, name, settings)
        self.members_key = f"{SWEEP_PREFIX}/{name}"
        self.stated_count = settings.candidates if isinstance(settings.candidates, int) else None

    def member(self, number: int) -> AnyStage:
        return CandidateStage(self, number)

    def member_folders(self, manifest: CandidatesManifest) -> list[str]:
        return manifest.lineage()

    @cached_property
    def mixture(self) -> MixtureStage:
        mixture = self.named(MixtureStage, self.settings.mixture, "from")
        if mixture.family:
            raise SettingError("a candidate has no supplies of its own; name a mixture", "from")
        return mixture

    @cached_property
    def inputs(self) -> list[AnyStage]:
        return [self.mixture]

    def validate(self) -> None:
        """Leave it to the sweep's own stage, which has the entry."""

    def validate_entry(self) -> None:
        base, name = self.mixture.settings, self.settings.mixture
        if base.after:
            raise SettingError(
                f"{name!r} has `after`, and a candidate cannot stand for data that is partly read; "
                f"sweep a mixture with `extends: {name}`, `after: null` and an `exclude` of the "
                "earlier stage's `train`",
                "from",
            )
        if base.simulate or any(bucket.passes for bucket in base.strata.values()):
            setting = "simulate" if base.simulate else "passes"
            remedy = "give it weights, and the `size` of the full run"
            raise SettingError(f"{name!r} has `{setting}`; {remedy}", "from")
        if self.settings.size > (base.size or self.settings.size):
            raise SettingError(f"is above the size of {name!r}, {base.size:,}; lower it", "size")
        if taken := [key for key in (*KEYS, SEED) if key in base.strata]:
            raise SettingError(
                f"`{taken[0]}` is a column of its tables; rename that bucket", "from"
            )

    def identity(self) -> dict[str, Any]:
        return self.settings.identity("train", "metrics", "minimize", "maximize", "kl")

    def describe(self) -> str:
        return (
            f"Candidates of sweep `{self.name}`.\n\nEach is an index over the shards of mixture "
            f"`{self.settings.mixture}`, with its validation. The filters run once for all."
        )

    def _file(self) -> NamedFile | None:
        given = self.settings.candidates
        if not isinstance(given, CandidatesFile):
            return None
        return NamedFile.read(given.file, self.project.folder)

    def resolve(self, context: Context) -> _Planned:
        base, size = context.manifest(self.mixture), self.settings.size
        with self.naming():
            details, rows = self._shares(base)
        designs, caps = [], np.array(details.caps)
        for number, row in enumerate(rows):
            shares = dict(zip(details.buckets, row.tolist(), strict=True))
            full = self.mixture.settings.size or self._largest(base, shares)
            decides = {"mixture": base.fingerprint, "shares": shares, "size": size, "full": full}
            name = fingerprint("candidate", caps=caps.tolist(), **decides)
            designs.append(Design(number, name, shares, full))
        distinct = {design.fingerprint: design for design in reversed(designs)}.values()
        lacking = [design for design in distinct if not self._is_whole(context, design)]
        return _Planned(base, details, designs, lacking[::-1])

    def _is_whole(self, context: Context, design: Design) -> bool:
        found = MixtureManifest.find(self.store, f"{MixtureManifest.KIND}/{design.fingerprint}")
        return found is not None and context.damaged.isdisjoint(found.made_files())

    def _rooms(self, base: MixtureManifest) -> dict[str, int]:
        """Return the most that each bucket may give, in multiples of `align`."""
        align, supply = base.settings.align, base.details.supply
        return {b.name: supply[b.name] * b.passes // align * align for b in base.settings.buckets}

    def _largest(self, base: MixtureManifest, shares: dict[str, float]) -> int:
        """Return the size that a mixture with those shares and no `size` would have."""
        rooms = self._rooms(base)
        largest = min(rooms[name] / share for name, share in shares.items() if share)
        return max(self.settings.size, int(largest))

    def _shares(self, base: MixtureManifest) -> tuple[CandidatesDetails, Floats]:
        """Return the buckets that are weighed, and a row of their shares for each candidate."""
        settings, mixture, rooms = self.settings, self.mixture.settings, self._rooms(base)
        buckets = [n for n in rooms if rooms[n] and mixture.strata[n.partition("/")[0]].weight]
        rows, file = None, self._file()
        if file:
            buckets, rows = _given_shares(table := RunTable.read(file, [*rooms]), [*rooms], buckets)
        if not 1 < len(buckets) <= MAX_BUCKETS:
            raise DataError(
                f"Mixture {settings.mixture!r} has {len(buckets):,} buckets with a weight, and a "
                f"sweep weighs from 2 to {MAX_BUCKETS:,}."
            )
        size = -(-(mixture.size or settings.size) // mixture.align) * mixture.align
        caps = np.array([min(1.0, rooms[name] / size) for name in buckets])
        supplies = np.array([base.details.supply[name] for name in buckets])
        prior = supplies / supplies.sum()
        if caps.sum() < _LEAST_ROOM:
            raise DataError(
                f"A size of {size:,} takes all that the buckets of {settings.mixture!r} have, so "
                "no weight is left to choose. Lower `size`, or raise their `max_passes`."
            )
        if rows is None:
            rows = drawn_candidates(prior, caps, self.stated_count or 0, settings.seed)
        else:
            _require_within(table, buckets, rows, caps, size)
        digest = file.digest if file else None
        return CandidatesDetails(buckets, prior.tolist(), caps.tolist(), file=digest), rows

    def fingerprint(self, resolved: _Planned) -> str:
        names = [design.fingerprint for design in resolved.designs]
        return fingerprint("candidates", candidates=names, file=resolved.details.file)

    def differences(self, resolved: _Planned, manifest: CandidatesManifest) -> list[str]:
        lacking = [f"{self.members_key}/{one.number} is not whole" for one in resolved.lacking[:1]]
        return super().differences(resolved, manifest) or lacking

    def explain(self, resolved: _Planned, manifest: CandidatesManifest) -> list[str]:
        is_edited = resolved.details.file != manifest.details.file
        return [f"the candidates of sweep {self.name} changed"] if is_edited else []

    def edited_files(self, ref: Ref) -> list[str]:
        file = self._file()
        built = CandidatesManifest.read(self.store, ref.folder) if file else None
        return (
            [f"{file.name} changed"] if file and built and built.details.file != file.digest else []
        )

    def make(
        self, context: Context, resolved: _Planned, partitions: Sequence[int]
    ) -> Made[CandidatesManifest]:
        base, details, size = resolved.base, resolved.details, self.settings.size
        if resolved.lacking:
            inputs, _ = with_lacking_annotations(context, self.mixture.resolve(context))
            if inputs.fingerprint != base.fingerprint:
                raise DataError(f"{self.mixture.key} is out of date. Run `tokassets build`.")
            caps = dict(zip(details.buckets, details.caps, strict=True))
            with self.naming():
                plan_candidates(
                    self.store, context.pool, inputs, base, size, caps, resolved.lacking
                )
        infilling = [s.settings.fim.identity() for s in self.mixture.sources if s.settings.fim]
        describe = partial(_candidate, self.store, details.buckets, infilling)
        candidates = context.pool.map(describe, [design.fingerprint for design in resolved.designs])
        manifest = CandidatesManifest(
            fingerprint=self.fingerprint(resolved), details=replace(details, candidates=candidates)
        )
        return Made(manifest, {f"{MixtureManifest.KIND}/{d.fingerprint}" for d in resolved.lacking})

    def findings(
        self, context: Context, resolved: _Planned, manifest: CandidatesManifest
    ) -> Findings:
        size, candidates = self.settings.size, manifest.details.candidates
        short = [n for n, one in enumerate(candidates) if one.size < (1 - NOTABLE_SHARE) * size]
        if not short:
            return Findings()
        said = [f"{self.name}/{number} has {candidates[number].size:,}" for number in short]
        problem = (
            f"No document is cut, so {len(short):,} candidates fall short of {size:,}, and would "
            f"be trained for less long: {some(said, 3)}"
        )
        remedy = "Raise `size`, or give the mixture `max_tokens`."
        return Findings([], [Question("missed_target", problem, remedy)])

    def units(self, manifest: CandidatesManifest) -> Iterator[StoredUnit]:
        for candidate in manifest.details.candidates:
            yield StoredUnit(candidate.folder, 0, 1, 0, 0)

    def metadata(self, context: Context, manifest: CandidatesManifest) -> Metadata:
        details = manifest.details
        return {"buckets": len(details.buckets), "size_of_each": self.settings.size}


def _candidate(
    store: Store, buckets: list[str], infilling: list[Any], name: str
) -> PlannedCandidate:
    built = MixtureManifest.load(store, f"{MixtureManifest.KIND}/{name}")
    table, texts = built.table(store), {}
    for split in built.details.splits:
        stream, hasher = built.stream(store, split), xxhash.xxh3_128()
        for chunk in chunks(len(stream)):
            documents = stream.documents(chunk.start, chunk.stop)
            documents = table.hashed(documents) if lack_hashes(documents).any() else documents
            columns = [documents[part].astype("<u8") for part in _IDENTIFYING]
            hasher.update(np.stack(columns, axis=1).tobytes())
        texts[split] = hasher.hexdigest()
    framing, tokenizer = built.settings.framing, table.tokenizer.text_key
    data = fingerprint("data", texts=texts, framing=framing, tokenizer=tokenizer, fim=infilling)
    results = built.details.splits["train"].buckets
    sizes = [results[bucket].counted_in(built.settings.unit) for bucket in buckets]
    return PlannedCandidate(built.folder, data, [size / sum(sizes) for size in sizes], sum(sizes))


def _given_shares(table: RunTable, known: list[str], usual: list[str]) -> tuple[list[str], Floats]:
    """Return the buckets that a table weighs, and its rows. It must name the `usual` ones."""
    file = table.file
    if not 0 < len(table.lines) <= MAX_CANDIDATES:
        raise file.error(f"it has {len(table.lines):,} rows; give from 1 to {MAX_CANDIDATES:,}")
    first = next(iter(table.columns))
    if lacking := [name for name in usual if name not in table.columns]:
        raise file.error(
            f"it has no column for {some([*map(repr, lacking)])}; 0 leaves a bucket out"
        )
    if unknown := [name for name in table.numeric if name not in (*known, first)]:
        raise file.error(f"{unknown[0]!r} is no bucket; they are {some(known)}")
    named = [name for name in known if name in table.columns]
    rows = table.shares(named)
    kept = [n for n, name in enumerate(named) if name in usual or rows[:, n].any()]
    return [named[place] for place in kept], rows[:, kept].round(9)


def _require_within(
    table: RunTable, buckets: list[str], rows: Floats, caps: Floats, size: int
) -> None:
    for row, place in np.argwhere(rows > caps + 1e-6)[:1].tolist():
        raise table.file.error(
            f"{buckets[place]!r} has a share of {rows[row, place]:.4g}, and can fill only "
            f"{caps[place]:.4g} of {size:,}. Lower it, or raise the bucket's `max_passes`",
            table.lines[row],
        )


def run_names(sweep: str, number: int, candidate: PlannedCandidate) -> tuple[str, str, int]:
    """Return a candidate's `KEYS`. Its `run` changes whenever its data does."""
    return f"{sweep}-{number}-{candidate.digest}", f"{sweep}/{number}", number
