"""`tokassets report`: the profile of some tokens, what a run was trained on, or a sweep."""

from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tokassets.base.errors import RecipeError
from tokassets.base.printable import some, spelled
from tokassets.commands.progress import showing_progress
from tokassets.commands.terminal import print_json, tabulate
from tokassets.compute.pool import Pool
from tokassets.continuation.builds import Build, find_build
from tokassets.continuation.megatron_cache import MegatronCache
from tokassets.continuation.recording import Reach
from tokassets.continuation.serving import current_build
from tokassets.mixtures.after import After
from tokassets.recipe.graph import Graph
from tokassets.reports.browser import Browser
from tokassets.reports.page import GENERATOR, PagePart, html_page, markdown_page
from tokassets.reports.profile import profile_figures, profile_of, profile_page
from tokassets.reports.run import run_figures
from tokassets.reports.summary import summary_of_run
from tokassets.reports.sweep import sweep_figures, sweep_page
from tokassets.shards.manifest import ShardsManifest
from tokassets.sweeps import pages
from tokassets.sweeps.manifest import SweepManifest

_DEFAULT_FILE = "report.html"
_WRITERS = {".html": html_page, ".htm": html_page, ".md": markdown_page, ".markdown": markdown_page}
_HEAD_BYTES = 200


@dataclass(frozen=True)
class ReportOptions:
    by: list[str]
    out: Path | None
    with_lines: bool
    last: dict[str, Any]  # how far the first key was read, in the words of `after`

    @property
    def are_for_a_profile(self) -> bool:
        return not self.with_lines and all(value is None for value in self.last.values())


def _end_of(graph: Graph, build: Build, last: dict[str, Any]) -> tuple[Build, Reach, int | None]:
    build.with_rows()
    try:
        after = After.model_validate({"build": build.name, **last})
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise RecipeError(
            f"Of --rows, --step, --samples, --global-batch and --cache: {problem}."
        ) from None
    if not after.cache:
        return build, Reach(after.rows), None
    name, count = f"{build.key}@{build.manifest.fingerprint}", after.sample_count or 0
    cache = MegatronCache(
        graph, build.name if "@" in build.name else name, Path(after.cache), "train"
    )
    cache.require_samples(count, after.step, after.global_batch or 1)
    return build, Reach(None, cache, count), after.global_batch


def _file_to_write(out: Path | None) -> Path:
    if out is not None and out.suffix.lower() not in _WRITERS:
        raise RecipeError(f"--out is {out}. Give a file that ends in .html or .md.")
    if out is None and (usual := Path(_DEFAULT_FILE)).exists():
        with usual.open("rb") as file:
            if GENERATOR.encode() not in file.read(_HEAD_BYTES):
                raise RecipeError(f"{usual} is not a report of tokassets. Name a file with --out.")
    return out or Path(_DEFAULT_FILE)


def _write_page(file: Path, title: str, parts: list[PagePart]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(_WRITERS[file.suffix.lower()](title, parts), "utf-8")


def write_report(
    graph: Graph, keys: list[str], options: ReportOptions, workers: int | None, as_json: bool
) -> None:
    file = None if as_json and options.out is None else _file_to_write(options.out)
    builds = [find_build(graph, key, is_whole=False) for key in keys]
    of_tokens = [isinstance(build.manifest, ShardsManifest) for build in builds]
    if any(isinstance(build.manifest, SweepManifest) for build in builds):
        if len(builds) > 1 or options.by or not options.are_for_a_profile:
            raise RecipeError("The report of a sweep takes its one key, and --out or --json.")
        _report_sweep(current_build(graph, keys[0]), file, as_json)
        return
    if any(of_tokens) and not (all(of_tokens) and options.are_for_a_profile):
        raise RecipeError("A profile takes only keys such as tokens/gpt2/web, with --by and --out.")
    with closing(graph.open_pool(workers)) as pool:
        report = _report_profiles if all(of_tokens) else _report_run
        report(graph, pool, builds, options, file, as_json)
    if not as_json:
        print(f"\nWrote {spelled(str(file))}.")


def _report_sweep(build: Build, file: Path | None, as_json: bool) -> None:
    details, name = build.manifest.details, build.key.partition("/")[2]
    if file:
        _write_page(file, f"Weights from {build.name}", sweep_page(name, details))
    if as_json:
        print_json(sweep_figures(details))
        return
    if evidence := details.evidence:
        for rows in (pages.weight_rows(details, evidence), pages.metric_rows(evidence)):
            header = [name.capitalize() for name in rows[0]]
            tabulate(header, ([*row.values()] for row in rows), right=header[1:])
            print()
        print("Those metrics are the fit's predictions. The measured ones are in metrics.csv.")
        print(spelled(pages.verdict(name, evidence)))
    print(f"\nWrote {spelled(str(file))}.")


def _report_profiles(
    graph: Graph,
    pool: Pool,
    builds: list[Build],
    options: ReportOptions,
    file: Path | None,
    as_json: bool,
) -> None:
    profiles = [profile_of(Browser.of_build(graph, pool, one), one, options.by) for one in builds]
    if file:
        _write_page(
            file, f"Profile of {some([one.name for one in builds])}", profile_page(profiles)
        )
    if as_json:
        print_json(profile_figures(profiles))
    else:
        rows = ([one.key, f"{one.documents:,}", f"{one.tokens:,}"] for one in profiles)
        tabulate(["Key", "Documents", "Tokens"], rows, right=["Documents", "Tokens"])


def _report_run(
    graph: Graph,
    pool: Pool,
    builds: list[Build],
    options: ReportOptions,
    file: Path | None,
    as_json: bool,
) -> None:
    ends = [_end_of(graph, build, {} if n else options.last) for n, build in enumerate(builds)]
    with showing_progress():
        run = run_figures(graph, pool, ends, options.by, options.with_lines)
    if file:
        title = f"Training content of {some([build.name for build in builds])}"
        _write_page(file, title, summary_of_run(run))
    if as_json:
        print_json({name: value for name, value in asdict(run).items() if value is not None})
        return
    rows = [[one["name"], f"{one['documents']:,}", f"{one['tokens']:,}"] for one in run.stages]
    rows.append(["The run", f"{run.documents:,}", f"{run.tokens:,}"])
    tabulate(["Stage", "Documents", "Tokens"], rows, right=["Documents", "Tokens"])
    if run.lines:
        print()
        lines = ([one["field"], one["line"], f"{one['documents']:,}"] for one in run.lines)
        tabulate(["List on", "Line", "Documents read"], lines, right=["Documents read"])
    elif run.lines is not None:
        print("\nNo line of a takedown list names a document that is known to have been read.")
