"""One stage as one Dagster asset."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dagster as dg

from tokassets.core.errors import TokassetsError
from tokassets.core.stage import Markdown, Metadata, Schema, Stage, Table
from tokassets.engine.runner import CheckError, Runner

# One run for all partitions needs this, and a user can do nothing about its being in beta.
warnings.filterwarnings("ignore", ".*(backfill_policy|BackfillPolicy)", dg.BetaWarning)


# The executors under which one runner serves every step, so that their tasks can overlap.
_ONE_PROCESS = ("in_process", "execute_in_process_executor")


@dataclass(frozen=True)
class Namespace:
    """What one recipe's definitions share."""

    prefix: Sequence[str]
    count: int

    @cached_property
    def partitions(self) -> dg.StaticPartitionsDefinition:
        return dg.StaticPartitionsDefinition([str(n) for n in range(self.count)])

    @property
    def range_tags(self) -> dict[str, str]:
        """Make one run cover every partition."""
        return {
            "dagster/asset_partition_range_start": "0",
            "dagster/asset_partition_range_end": str(self.count - 1),
        }

    @property
    def resource(self) -> str:
        return self.name("tokassets")

    def name(self, name: str) -> str:
        return "_".join([*self.prefix, name]).replace("-", "_")

    def key(self, key: str) -> dg.AssetKey:
        return dg.AssetKey([*self.prefix, *key.split("/")])


def define_asset(
    stage: Stage[Any], names: Namespace, failures: list[Exception] | None = None
) -> dg.AssetsDefinition:
    """Whatever stops it is also added to `failures`."""
    key = names.key(stage.key)

    def dependency(upstream: Stage[Any]) -> dg.AssetDep:
        fans_in = upstream.is_partitioned and not stage.follows_partitions
        mapping = dg.AllPartitionMapping() if fans_in else None
        return dg.AssetDep(names.key(upstream.key), partition_mapping=mapping)

    @dg.asset(
        key=key,
        description=stage.description,
        deps=[dependency(upstream) for upstream in stage.inputs],
        group_name=names.name("tokassets"),  # one, since the UI folds several out of sight
        kinds={stage.prefix},  # the graph shows only the last part of a key
        partitions_def=names.partitions if stage.is_partitioned else None,
        backfill_policy=dg.BackfillPolicy.single_run(),
        code_version=stage.digest,
        required_resource_keys={names.resource},
        check_specs=[
            dg.AssetCheckSpec(check.__name__, asset=key, description=check.__doc__, blocking=True)
            for check in stage.checks
        ],
    )
    def materialize(context: dg.AssetExecutionContext) -> Iterator[Any]:
        try:
            result = _materialize(context, stage, names)
        except Exception as error:
            failure = error
        else:
            yield result
            return
        if failures is not None:
            failures.append(failure)
        if isinstance(failure, CheckError):
            yield from _check_results(failure.problems, stage)
        if not isinstance(failure, TokassetsError):
            raise failure
        # Raised out here, so that no cause, which might hold a credential, is logged with it.
        raise dg.Failure(stage.project.redact(str(failure)), allow_retries=False)

    return materialize


def _materialize(
    context: dg.AssetExecutionContext, stage: Stage[Any], names: Namespace
) -> dg.MaterializeResult[Any]:
    runner: Runner = getattr(context.resources, names.resource)
    runner.context.say = context.log.info
    if context.job_def.executor_def.name in _ONE_PROCESS:
        selected = context.job_def.asset_layer.selected_asset_keys
        runner.expect(key for key in runner.graph.stages if names.key(key) in selected)
    partitions = None
    if stage.is_partitioned and (context.has_partition_key or context.has_partition_key_range):
        partitions = [int(partition) for partition in context.partition_keys]
    outcome = runner.build(stage.key, partitions)
    shared: Metadata = {"seconds": round(outcome.seconds, 3)}
    for warning in stage.warnings(outcome):
        context.log.warning(warning)
        shared.setdefault("warnings", []).append(warning)
    manifest, redact = outcome.manifest, stage.project.redact
    if outcome.is_complete:
        path = dg.MetadataValue.path(redact(stage.location(manifest.folder)))
        shared |= {"fingerprint": manifest.fingerprint, "path": path}
        shared |= {name: redact(fact) for name, fact in outcome.facts.items() if fact}
        shared |= stage.metadata(runner.context, manifest)
    else:
        shared["state"] = "waiting for the other partitions"
    for partition, tally in outcome.shares.items():
        own = stage.partition_metadata(outcome, tally)
        if partitions is None:
            shared |= own
        else:
            context.add_asset_metadata(_for_dagster(own), partition_key=str(partition))
    return dg.MaterializeResult(
        metadata=_for_dagster(shared),
        data_version=dg.DataVersion(manifest.fingerprint) if outcome.is_complete else None,
        check_results=_check_results({check.__name__: None for check in stage.checks}, stage),
    )


def _check_results(problems: dict[str, str | None], stage: Stage[Any]) -> list[dg.AssetCheckResult]:
    return [
        dg.AssetCheckResult(
            check_name=name,
            passed=not problem,
            description=problem and stage.project.redact(problem),
        )
        for name, problem in problems.items()
    ]


def _for_dagster(metadata: Metadata) -> Metadata:
    def convert(value: Any) -> Any:
        match value:
            case Table(rows):
                schema = dg.TableSchema([dg.TableColumn(name) for name in rows[0]])
                return dg.MetadataValue.table([dg.TableRecord(row) for row in rows], schema)
            case Markdown(text):
                return dg.MetadataValue.md(text)
            case Schema(types):
                return dg.TableSchema([dg.TableColumn(*column) for column in types.items()])
            case dict() | list():
                return dg.MetadataValue.json(value)
        return value

    return {name: convert(value) for name, value in metadata.items() if value is not None}
