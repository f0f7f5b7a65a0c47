"""`tokassets verify`: reads every byte of an asset or a copied export, and names what is wrong."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from functools import partial

from tokassets.base.errors import DataError, RecipeError
from tokassets.base.printable import spelled
from tokassets.base.redaction import without_credentials
from tokassets.commands.terminal import in_bytes, print_json, warn
from tokassets.compute.pool import LocalPool, Pool
from tokassets.continuation.builds import find_build
from tokassets.continuation.stage import ReadStage
from tokassets.exports.format import FORMATS
from tokassets.mixtures.fields import FieldsStage
from tokassets.recipe.graph import KINDS, Graph
from tokassets.shards.annotations import AnnotationsManifest
from tokassets.shards.damage import damaged_annotations, damaged_shards
from tokassets.shards.stage import ShardsStage
from tokassets.store.files import Store
from tokassets.store.manifest import MANIFEST, ContentTest, FileRecord, Manifest, record_of

# What Megatron, git and the Hub's client put beside an export's files.
_Test = ContentTest | None
_LEFT_BY_READERS = re.compile(r"\w+/cache/\w+_indices/.*|\.gitattributes|\.git/.*|\.cache/.*")


@dataclass(frozen=True)
class FileProblem:
    file: str
    problem: str


@dataclass
class Verification:
    files: int
    bytes: int
    problems: list[FileProblem]
    warnings: list[str] = field(default_factory=list)

    def add(self, other: "Verification") -> None:
        self.files += other.files
        self.bytes += other.bytes
        self.problems += other.problems
        self.warnings += other.warnings


def verify_key(graph: Graph, key: str, pool: Pool) -> Verification:
    """Verify an asset. An index is verified with all that its rows are read from."""
    if "@" in key:
        build = find_build(graph, key, is_whole=False)
        places = [(build.root, build.folder)]
    elif ref := (stage := graph.stage(key)).ref():
        places = [stage.root_and_folder(ref.folder)]
    else:
        raise DataError(f"{stage.key} has no complete build to verify. Run `tokassets build`.")
    result = Verification(0, 0, [])
    for root, folder in places:
        result.add(verify_folder(root, folder, pool, is_copy=False))
        if result.problems:
            break
        manifest = Manifest.load(root, folder)
        places += [(graph.store, other) for other in manifest.read_through()]
        links = {link.fingerprint: link for link in manifest.shards(root, used_only=True)}.values()
        problems = [
            FileProblem(root.location(error.name), "damaged, missing, or made again")
            for error in damaged_shards(root, pool, links)
        ]
        result.add(Verification(len(links), sum(link.size for link in links), problems))
        annotations = manifest.all_links() if isinstance(manifest, AnnotationsManifest) else []
        problems = [
            FileProblem(root.location(name), "damaged or missing")
            for name in damaged_annotations(root, pool, annotations)
        ]
        result.add(Verification(len(annotations), sum(a.size for a in annotations), problems))
    return result


def verify_folder(root: Store, folder: str, pool: Pool, *, is_copy: bool = True) -> Verification:
    root = Store(root.location(folder))
    sizes, problems = root.sizes(""), []
    try:
        manifest = Manifest.read(root, "", checked=False)
    except DataError as error:
        return Verification(0, 0, [FileProblem(root.location(MANIFEST), f"unreadable: {error}")])
    if manifest is None:
        return Verification(0, 0, [FileProblem(root.location(MANIFEST), "missing")])
    try:
        Manifest.read(root, "")
    except DataError:
        problems.append(FileProblem(MANIFEST, "altered since it was written"))
    # The settings of an altered manifest may be anything, so only its checksums are compared.
    groups: list[tuple[list[str], _Test]] = [] if problems else [*manifest.content_tests()]
    unlisted = {} if problems else manifest.unlisted_files()
    absent = [name for name, is_required in unlisted.items() if is_required and name not in sizes]
    required = {*manifest.files, *(absent if is_copy else [])}
    problems += [
        FileProblem(name, "extra: the manifest does not list it")
        for name in sorted(sizes.keys() - {MANIFEST, *required, *unlisted})
        if not (problems or _LEFT_BY_READERS.fullmatch(name))
    ]
    problems += [FileProblem(name, "missing") for name in sorted(required - sizes.keys())]
    tested = {name for names, _ in groups for name in names}
    groups += [([name], None) for name in manifest.files if name not in tested]
    tasks = []
    for names, test in groups:
        present = {name: manifest.files[name] for name in names if name in sizes}
        tasks.append((present, test if len(present) == len(names) else None))
    for of_task in pool.map(partial(_verify_files, root), tasks):
        problems += of_task
    located = [FileProblem(root.location(problem.file), problem.problem) for problem in problems]
    warnings = [f"{name} is missing; any build writes it again." for name in absent if not is_copy]
    return Verification(len(sizes), sum(sizes.values()), located, warnings)


def _verify_files(root: Store, task: tuple[dict[str, FileRecord], _Test]) -> list[FileProblem]:
    records, test = task
    problems = []
    with ExitStack() as stack:
        paths = [stack.enter_context(root.reading(name)) for name in records]
        for (name, record), path in zip(records.items(), paths, strict=True):
            if (size := path.stat().st_size) != record.bytes:
                state = "cut short" if size < record.bytes else "too long"
                problems.append(FileProblem(name, f"{state}: {size:,} of {record.bytes:,} bytes"))
            elif record_of(path) != record:
                problems.append(FileProblem(name, "its SHA-256 is not the manifest's"))
        if test and (problem := test(paths)):
            problems.append(FileProblem(problems[0].file if problems else problem[0], problem[1]))
    return problems


def print_verification(target: str, load_graph: Callable[[], Graph], as_json: bool) -> None:
    prefixes = [
        *FORMATS,
        *(getattr(kind, "prefix", None) for kind in (*KINDS, ShardsStage, FieldsStage, ReadStage)),
    ]
    is_key = target.partition("/")[0] in prefixes and not os.path.exists(f"{target}/{MANIFEST}")
    with closing(LocalPool()) as pool:
        if "://" in target or (os.path.isdir(target) and not is_key):
            root = Store(target if "://" in target else os.path.abspath(target))
            result = verify_folder(root, "", pool)
        elif is_key or not os.path.isabs(target):
            result = verify_key(load_graph(), target, pool)
        else:
            raise RecipeError(f"There is no folder {target}. Give an export's folder, or a key.")
    for warning in result.warnings:
        warn(warning)
    problems = [vars(p) | {"file": without_credentials(p.file)} for p in result.problems]
    if as_json:
        print_json(asdict(result) | {"ok": not problems, "problems": problems})
    else:
        for problem in problems:
            print(spelled(f"{problem['file']}: {problem['problem']}"))
        remedy = "Copy it again, or in a store delete these files and run `tokassets build`."
        sound = f"Sound: {result.files:,} files, {in_bytes(result.bytes)}."
        print(f"Not sound. {remedy}" if problems else sound)
    sys.exit(1 if problems else 0)
