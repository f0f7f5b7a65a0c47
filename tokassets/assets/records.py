"""What an instance has recorded of the assets, and the events that record a build."""

from collections.abc import Callable, Iterable
from typing import Any

import dagster as dg

from tokassets.assets.names import ANSWERED, UP_TO_DATE, Namespace
from tokassets.base.markdown import as_markdown, markdown_table
from tokassets.base.printable import spelled
from tokassets.recipe.outcome import Outcome
from tokassets.recipe.pages import Markdown, Metadata, Schema, Table
from tokassets.recipe.stage import AnyStage, Context
from tokassets.store.manifest import fingerprint

BUILD_TAG = "tokassets/build"  # the fingerprint, even of a build that lacks other partitions
WHOLE_TAG = "tokassets/partitions"  # how many there are, once all are recorded with that build
PARTIAL_TAG = "tokassets/partial"  # the fingerprint, while the store lacks some of its partitions
PAGE_TAG = "tokassets/page"  # a digest of the settings that only the page shows
_MOST_REASONS = 5
# On a laptop, a page has room for so many letters beside its keys. What is wider needs the dialog
# that Dagster opens for Markdown, which it does only from a certain length.
_INLINE_LETTERS = 31
_DIALOG_LETTERS = 1000
# These say how a build went, and not what it holds, so a page has them last.
_OF_THE_RUN = ("built", "reused", "tokens_per_second", "seconds", "path", "fingerprint")


class Recorded:
    """The last materialization of each of some assets, and its last `up_to_date`."""

    def __init__(self, instance: dg.DagsterInstance, names: Namespace, keys: Iterable[str]) -> None:
        self._names, keys = names, list(keys)
        assets = instance.get_asset_records([names.keys[key] for key in keys]) if keys else []
        self._entries = {record.asset_entry.asset_key: record.asset_entry for record in assets}
        self._instance = instance

    def last(self, key: str) -> dg.EventLogRecord | None:
        entry = self._entries.get(self._names.keys[key])
        return entry.last_materialization_record if entry else None

    def tags(self, key: str) -> dict[str, str]:
        last = self.last(key)
        event = last.asset_materialization if last else None
        return dict(event.tags or {}) if event else {}

    def has(self, key: str, build: str) -> bool:
        """Say whether every partition shows that build, and no run has failed on one since."""
        wanted = whole_tags(self._names, build)
        if not wanted.items() <= self.tags(key).items():
            return False
        last = self.last(key)
        return last is not None and (self.planned_by(key) or "") == last.run_id

    def has_page_of(self, stage: AnyStage) -> bool:
        return self.tags(stage.key).get(PAGE_TAG) == page_tags(stage).get(PAGE_TAG)

    def planned_by(self, key: str) -> str | None:
        """Return the id of the last run that materialized it, or was to."""
        entry = self._entries.get(self._names.keys[key])
        return entry.last_run_id if entry else None

    def verdict(self, key: str) -> dg.AssetCheckEvaluation | None:
        """Return the verdict that the UI shows.

        One from before the last materialization is not shown.
        """
        record = self._instance.get_latest_asset_check_evaluation_record(self._names.check(key))
        last = self.last(key)
        if record is None or not isinstance(record.evaluation, dg.AssetCheckEvaluation):
            return None
        is_before = (
            last and last.run_id != record.run_id and last.timestamp > record.create_timestamp
        )
        return None if is_before else record.evaluation

    def is_up_to_date(self, key: str, build: str) -> bool:
        verdict = self.verdict(key)
        return self.has(key, build) and verdict is not None and verdict.passed


def whole_tags(names: Namespace, build: str) -> dict[str, str]:
    return {BUILD_TAG: build, WHOLE_TAG: str(names.graph.partitions)}


def page_tags(stage: AnyStage) -> dict[str, str]:
    settings = stage.page_settings
    return {PAGE_TAG: fingerprint("page", settings=settings)[:12]} if settings else {}


def verdict_on(
    names: Namespace,
    key: str,
    state: str,
    reasons: list[str],
    remedy: str = "",
    is_grey: bool = False,
) -> dg.AssetCheckEvaluation:
    """Return the check `up_to_date`, in the words of `tokassets status`.

    Only an error colours a node of the graph. That `is_grey` if nothing was ever recorded of it.
    """
    said = "; ".join(reason.rstrip(".") for reason in reasons[:_MOST_REASONS])
    if len(reasons) > _MOST_REASONS:
        said += f"; and {len(reasons) - _MOST_REASONS:,} more"
    description = names.shown(f"{state}: {said}." if said else f"{state}.")
    metadata = {"state": state}
    if reasons:
        metadata["why"] = names.shown(said)
        update = f"Launch the job {names.update_job}, which builds only what is due."
        metadata["remedy"] = remedy or update
    return dg.AssetCheckEvaluation(
        asset_key=names.keys[key],
        check_name=UP_TO_DATE,
        passed=not reasons,
        severity=dg.AssetCheckSeverity.WARN if is_grey else dg.AssetCheckSeverity.ERROR,
        description=description,
        metadata=metadata,
    )


def metadata_by_partition(
    stage: AnyStage, context: Context, outcome: Outcome[Any], partitions: list[int]
) -> dict[int, Metadata]:
    """Return each partition's metadata. All have the totals, tables, plots and samples, since the
    UI shows whichever Dagster records last.

    The tallies of a complete `outcome` must cover every partition.
    """
    manifest = outcome.manifest

    def shown(text: str) -> str:
        return spelled(stage.project.redact(text))

    totals: Metadata = {"state": "waiting for the other partitions"}
    details: Metadata = {}
    if outcome.is_complete:
        details = stage.metadata(context, manifest)
        path = dg.MetadataValue.path(shown(stage.location(manifest.folder)))
        totals = stage.totals(outcome) | {"path": path, "fingerprint": manifest.fingerprint}
        totals |= {name: fact for name, fact in outcome.facts.items() if fact}
        totals |= {
            name: details.pop(name) for name in ("dagster/row_count", "dropped") if name in details
        }
    totals["seconds"] = round(outcome.seconds, 3)
    of_the_run = {name: totals.pop(name) for name in (*_OF_THE_RUN, "dropped") if name in totals}
    said = {
        name: Markdown("\n".join(f"- {as_markdown(shown(line))}" for line in lines))
        for name, lines in (("warnings", outcome.warnings), ("noted", outcome.findings.notes))
        if lines
    }
    shared = _for_dagster(totals | said | details | of_the_run, shown)
    return {
        partition: shared
        | _for_dagster(stage.partition_metadata(outcome.tallies[partition]), shown)
        for partition in partitions
    }


def materializations(
    names: Namespace, stage: AnyStage, metadata: dict[int, Metadata], tags: dict[str, str]
) -> list[dg.AssetMaterialization]:
    return [
        dg.AssetMaterialization(
            names.keys[stage.key],
            metadata=entries,
            partition=str(partition) if stage.is_partitioned else None,
            tags=tags,
        )
        for partition, entries in metadata.items()
    ]


def events_of_build(
    names: Namespace, stage: AnyStage, context: Context, outcome: Outcome[Any]
) -> list[dg.AssetMaterialization | dg.AssetCheckEvaluation]:
    """Return what records a served build outside its asset's own step, but for `up_to_date`.

    No build is served unless it has passed its checks.
    """
    key, build = names.keys[stage.key], outcome.manifest.fingerprint
    metadata = metadata_by_partition(stage, context, outcome, [*outcome.tallies])
    tags = whole_tags(names, build) | page_tags(stage)
    checks = [*(check.__name__ for check in stage.checks), ANSWERED]
    return [
        *materializations(names, stage, metadata, tags),
        *(dg.AssetCheckEvaluation(key, name, passed=True) for name in checks),
    ]


def _for_dagster(metadata: Metadata, shown: Callable[[str], str]) -> Metadata:
    def convert(value: Any) -> Any:
        match value:
            case Table(rows) if _width(rows) > _INLINE_LETTERS:
                cells = ([*map(str, row.values())] for row in _with_texts(rows, shown))
                return convert(Markdown(markdown_table([*rows[0]], cells)))
            case Table(rows):
                schema = dg.TableSchema([dg.TableColumn(name) for name in rows[0]])
                return dg.MetadataValue.table(
                    [*map(dg.TableRecord, _with_texts(rows, shown))], schema
                )
            case Markdown(text):
                return dg.MetadataValue.md(text.ljust(_DIALOG_LETTERS))
            case Schema(types):
                return dg.TableSchema([dg.TableColumn(*column) for column in types.items()])
            case dict() | list():
                return dg.MetadataValue.json(_with_texts(value, shown))
        return _with_texts(value, shown)

    return {name: convert(value) for name, value in metadata.items() if value is not None}


def _width(rows: list[dict[str, Any]]) -> int:
    return sum(2 + max(len(name) - 1, *(len(str(row[name])) for row in rows)) for name in rows[0])


def _with_texts(value: Any, shown: Callable[[str], str]) -> Any:
    """Return a JSON value with `shown` applied to each text in it."""
    if isinstance(value, dict):
        return {_with_texts(key, shown): _with_texts(item, shown) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_texts(item, shown) for item in value]
    return shown(value) if isinstance(value, str) else value
