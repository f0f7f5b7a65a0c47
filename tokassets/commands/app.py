"""The commands and their options."""

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokassets.base.errors import TokassetsError
from tokassets.base.printable import message_of, spelled
from tokassets.base.version import VERSION

if TYPE_CHECKING:
    from tokassets.recipe.graph import Graph

app = typer.Typer(
    help="Raw corpora to tokenized shards, exact mixtures, packed blocks and Megatron indexes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

RecipeOption = Annotated[
    Path | None,
    typer.Option("--recipe", "-r", help="By default $TOKASSETS_RECIPE, else ./tokassets.yaml."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
WorkersOption = Annotated[int | None, typer.Option(min=1, help="Local processes, over `compute`.")]
KeyArgument = Annotated[str, typer.Argument(help="Such as megatron/train, or megatron/train@run1.")]
SplitOption = Annotated[str, typer.Option(help="train, validation, or validation_BUCKET.")]
EpochOption = Annotated[int, typer.Option(min=0, help="Counted from 0, as in set_epoch.")]

_MAX_BATCH = 2**18
_MAX_SAMPLES = 1_000_000


def _graph(recipe: Path | None) -> "Graph":
    from tokassets.commands.terminal import redact
    from tokassets.recipe.graph import Graph

    graph = Graph(recipe)
    redact.variables.update(graph.redact.variables)
    return graph


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tokassets {VERSION}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, is_eager=True, help="Print it.")


@app.callback()
def _options(version: Annotated[bool, _VERSION] = False) -> None:
    pass


@app.command()
def init(
    paths: Annotated[list[str] | None, typer.Argument(help="Files, folders or globs.")] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A Hub id, a folder or a tokenizer.json; by default GPT-2.")
    ] = None,
    text: Annotated[str | None, typer.Option(help="The field that holds the text.")] = None,
    chat: Annotated[
        list[str] | None,
        typer.Option(help="The field that holds the turns; twice, for a prompt and its reply."),
    ] = None,
    demo: Annotated[bool, typer.Option("--demo", help="Use Python's standard library.")] = False,
    recipe: RecipeOption = None,
) -> None:
    """Write a commented recipe that builds, and show the first document of each source."""
    from tokassets.commands.init import write_recipe
    from tokassets.sources.shapes import Choice

    write_recipe(paths or [], tokenizer, Choice(text, tuple(chat or ())), demo, recipe)


@app.command()
def build(
    keys: Annotated[list[str] | None, typer.Argument(help="By default every asset.")] = None,
    like: Annotated[
        str | None,
        typer.Option(help="Use only the input files of KEY@NAME, or of a copied export."),
    ] = None,
    workers: WorkersOption = None,
    recipe: RecipeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Build assets and their upstream, as a Dagster run of all partitions."""
    from gc import disable

    disable()  # importing makes many lasting objects, and no garbage
    from tokassets.commands.build import run_build

    run_build(_graph(recipe), keys or [], workers, as_json, like)


@app.command()
def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="On 127.0.0.1.")] = 3000,
    recipe: RecipeOption = None,
) -> None:
    """Start the Dagster UI and daemon, on the instance that `build` records to."""
    from tokassets.commands.ui import serve

    serve(_graph(recipe).file, port)


@app.command()
def path(
    key: KeyArgument,
    run: Annotated[
        str | None, typer.Option(help="Pin it by this name, and give that build from then on.")
    ] = None,
    recipe: RecipeOption = None,
) -> None:
    """Print the folder of an asset's present build. One that is behind is refused."""
    folder = _graph(recipe).path(key, run)
    print(spelled(folder) if sys.stdout.isatty() else folder)  # a script needs the very path


@app.command()
def log(key: KeyArgument, recipe: RecipeOption = None, as_json: JsonOption = False) -> None:
    """List an asset's builds, newest first, each with its cause and its pins."""
    from tokassets.commands.log import print_log

    print_log(_graph(recipe), key, as_json)


@app.command()
def status(recipe: RecipeOption = None, as_json: JsonOption = False) -> None:
    """Say of every asset whether it is fresh, stale, partial or missing, and why."""
    from tokassets.commands.status import print_status

    print_status(_graph(recipe), as_json)


@app.command()
def plan(recipe: RecipeOption = None, as_json: JsonOption = False) -> None:
    """Estimate supply, size and time from a small sample, before any long work."""
    from tokassets.commands.plan.report import print_plan

    print_plan(_graph(recipe), as_json)


@app.command()
def show(
    key: KeyArgument,
    row: Annotated[int, typer.Argument(min=0, help="From 0.")],
    split: SplitOption = "train",
    epoch: EpochOption = 0,
    recipe: RecipeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Decode a document or a block, with its boundaries, markers and trained tokens."""
    from tokassets.commands.show import print_row

    print_row(_graph(recipe), key, row, split, epoch, as_json)


@app.command()
def trace(
    key: KeyArgument,
    row: Annotated[int | None, typer.Argument(min=0, help="From 0.")] = None,
    position: Annotated[int | None, typer.Option(min=0, help="Only this token's span.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Also read the original rows.")] = False,
    split: SplitOption = "train",
    epoch: EpochOption = 0,
    step: Annotated[int | None, typer.Option(min=0, help="A Megatron step, from 0.")] = None,
    samples: Annotated[
        int | None, typer.Option(min=0, help="In place of --step: the samples consumed before it.")
    ] = None,
    global_batch: Annotated[
        int | None, typer.Option(min=1, max=_MAX_BATCH, help="Samples a step.")
    ] = None,
    cache: Annotated[Path | None, typer.Option(help="Megatron's --data-cache-path.")] = None,
    recipe: RecipeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Name the source, file and row of every token of a row, or of a Megatron training step."""
    from tokassets.commands.trace import print_step, print_trace, stream_of
    from tokassets.continuation.megatron_cache import MegatronCache

    is_one_step = (step is None) != (samples is None) and (global_batch or step is None)
    if row is not None and (step, samples, global_batch, cache) == (None, None, None, None):
        graph = _graph(recipe)
        print_trace(graph, stream_of(graph, key, split, epoch), row, position, raw, as_json)
    elif row is None and position is None and is_one_step and cache:
        graph, batch = _graph(recipe), global_batch or 1
        first = (samples or 0) if step is None else step * batch
        read = MegatronCache(graph, key, cache, split)
        read.require_samples(first + batch, step, batch)
        print_step(graph, read.samples(first, batch), raw, as_json)
    else:
        raise typer.BadParameter(
            "give either ROW, or --step with --global-batch and --cache, or --samples with --cache"
        )


@app.command()
def sample(
    key: Annotated[str, typer.Argument(help="Such as tokens/gpt2/web, or mixture/all.")],
    where: Annotated[
        str | None, typer.Option(metavar="YAML", help="Conditions, as `keep` takes them.")
    ] = None,
    bucket: Annotated[str | None, typer.Option(help="Only this bucket of a mixture.")] = None,
    dropped: Annotated[
        str | None, typer.Option(metavar="REASON", help="What this line of the ledger left out.")
    ] = None,
    most: Annotated[int, typer.Option("-n", min=1, max=_MAX_SAMPLES, help="How many.")] = 10,
    split: SplitOption = "train",
    seed: Annotated[int, typer.Option(min=0, max=2**63, help="Another gives others.")] = 0,
    workers: WorkersOption = None,
    recipe: RecipeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show documents at random: by a condition, of a bucket, or that were left out."""
    from tokassets.commands.sample import SampleOptions, print_samples

    options = SampleOptions(where, bucket, dropped, split, most, seed)
    print_samples(_graph(recipe), key, options, workers, as_json)


@app.command()
def pin(
    key: Annotated[str | None, typer.Argument(help="With none, the pins are listed.")] = None,
    name: Annotated[str | None, typer.Argument(help="Such as run1.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Let `gc` take that build.")] = False,
    recipe: RecipeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Name an asset's present build, as KEY@NAME. `gc` keeps it, and all that traces it."""
    from tokassets.commands.pin import run_pin

    run_pin(_graph(recipe), key, name, remove, as_json)


@app.command()
def diff(
    a: Annotated[str, typer.Argument(help="KEY, KEY@NAME, or the folder of an export.")],
    b: Annotated[str, typer.Argument(help="Likewise.")],
    recipe: RecipeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare two builds: their settings, input files, shares and documents."""
    from tokassets.commands.diff import print_diff

    print_diff(_graph(recipe), a, b, as_json)


@app.command()
def find(
    key: KeyArgument,
    text: Annotated[str, typer.Argument(help="Case, spacing and punctuation do not matter.")],
    exact: Annotated[bool, typer.Option("--exact", help="Look for its very ids.")] = False,
    split: SplitOption = "train",
    epoch: EpochOption = 0,
    global_batch: Annotated[int | None, typer.Option(min=1, help="Samples a step.")] = None,
    cache: Annotated[Path | None, typer.Option(help="Megatron's --data-cache-path.")] = None,
    workers: WorkersOption = None,
    recipe: RecipeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find a text in tokens, a mixture, a packing or an export, and the steps that read it."""
    from tokassets.commands.find import TrainingRun, print_findings

    if (cache is None) != (global_batch is None):
        raise typer.BadParameter("give both --cache and --global-batch, or neither")
    run = TrainingRun(cache, global_batch) if cache and global_batch else None
    options = {"exact": exact, "split": split, "epoch": epoch, "run": run}
    print_findings(_graph(recipe), key, text, workers, as_json, **options)


@app.command()
def overlaps(key: KeyArgument, recipe: RecipeOption = None, as_json: JsonOption = False) -> None:
    """Show what `decontaminate` left out of a mixture, with the passages that matched."""
    from tokassets.commands.overlaps import print_overlaps

    print_overlaps(_graph(recipe), key, as_json)


@app.command()
def report(
    keys: Annotated[
        list[str],
        typer.Argument(help="A source's tokens; or where a run ends, and any post-training."),
    ],
    by: Annotated[list[str] | None, typer.Option(help="Give the tokens by this field too.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="A .html or .md file; by default report.html.")
    ] = None,
    lines: Annotated[
        bool, typer.Option("--lines", help="Print what was read for each line of a takedown list.")
    ] = False,
    rows: Annotated[
        int | None, typer.Option(min=0, help="The first key ended after so many.")
    ] = None,
    step: Annotated[
        int | None, typer.Option(min=0, help="Or after so many Megatron steps.")
    ] = None,
    samples: Annotated[int | None, typer.Option(min=0, help="Or after so many samples.")] = None,
    global_batch: Annotated[int | None, typer.Option(min=1, help="Samples a step.")] = None,
    cache: Annotated[Path | None, typer.Option(help="Megatron's --data-cache-path.")] = None,
    workers: WorkersOption = None,
    recipe: RecipeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write one page: the profile of a source's tokens, or what a whole run was trained on."""
    from tokassets.commands.report import ReportOptions, write_report

    last = {"rows": rows, "step": step, "samples": samples, "global_batch": global_batch}
    options = ReportOptions(by or [], out, lines, last | {"cache": cache and str(cache)})
    write_report(_graph(recipe), keys, options, workers, as_json)


@app.command()
def verify(
    target: Annotated[str, typer.Argument(help="An asset key, or the folder of an export.")],
    recipe: RecipeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Read every byte of an asset, or of a copied export, and check it."""
    from tokassets.commands.verify import print_verification

    print_verification(target, lambda: _graph(recipe), as_json)


@app.command()
def gc(
    yes: Annotated[bool, typer.Option("--yes", help="Delete what it lists.")] = False,
    exports: Annotated[
        bool, typer.Option("--exports", help="Also outdated exports, models and evaluations.")
    ] = False,
    older_than: Annotated[
        float,
        typer.Option(min=0, metavar="DAYS", help="Keep what was current or read within this time."),
    ] = 14,
    recipe: RecipeOption = None,
    as_json: JsonOption = False,
) -> None:
    """List, or delete, what no recipe that uses the store still needs."""
    from tokassets.commands.gc import print_garbage

    print_garbage(_graph(recipe), yes, exports, older_than, as_json)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="tokassets")
    except (TokassetsError, OSError) as error:
        from tokassets.commands.terminal import redact

        message = message_of(error, redact)
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, TokassetsError) else 1)
