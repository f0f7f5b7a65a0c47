"""Pushes an export to a data set on the Hub, within the Hub's limits."""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import orjson

from tokassets.base.errors import DataError, reason_of
from tokassets.base.findings import OpenQuestion, Question, QuestionError
from tokassets.base.printable import some
from tokassets.base.retries import retrying
from tokassets.compute.pool import grouped
from tokassets.exports.card import CARD
from tokassets.exports.format import Export, ExportManifest
from tokassets.sources.formats.base import format_of
from tokassets.store.files import Store
from tokassets.store.manifest import MANIFEST, record_of

T = TypeVar("T")

_MOST_COMMIT_FILES = 100
_MOST_FOLDER_FILES = 10_000
_MOST_STAGED_BYTES = 1 << 30  # in $TMPDIR, from a remote store
# Between two commits of one push, the repository holds a part of the export, or parts of two.
# `datasets` obeys this file before the card, and so finds no data.
_UNFINISHED = ".huggingface.yaml"
_NO_DATA = b"configs: [{config_name: default, data_files: tokassets-push-is-unfinished}]\n"
_PUSHING = "tokassets-push.json"  # lists our files meanwhile, since there is then no manifest
_MOST_LIST_BYTES = 1 << 28
_STANDS = "The export itself is finished."


def push(root: Store, folder: str, manifest: ExportManifest, settings: Export) -> str:
    """Push an export, and return its commit. It replaces only what an earlier push put there."""
    repo = str(settings.push_to)
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    [(fullest, count)] = Counter(name.rpartition("/")[0] for name in manifest.files).most_common(1)
    if count > _MOST_FOLDER_FILES:
        raise DataError(
            f"Nothing was pushed to {repo}: the export has {count:,} files in {fullest}/, and the "
            f"Hub allows {_MOST_FOLDER_FILES:,} in a folder. Push fewer tokens or epochs to one "
            f"repository. {_STANDS}"
        )
    try:
        return _Push(root, folder, manifest, repo, settings.private).run(settings)
    except (HfHubHTTPError, HFValidationError) as error:
        raise DataError(
            f"The Hub refused the push to {repo}: {reason_of(error)}. Check the name, and log in "
            f"with a write token (`hf auth login`, or $HF_TOKEN). {_STANDS}"
        ) from error


def _blob_id(content: bytes) -> str:
    """Return Git's name for some content."""
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()


def _is_data(name: str) -> bool:
    """Say whether `datasets` would read a file, where ours would then hide it or mix with it."""
    format = format_of(name)
    return format is not None and (name.startswith("data/") or not name.endswith((".json", ".txt")))


class _Push:
    """Sends only what the repository lacks, so a push that was cut short goes on from there."""

    def __init__(
        self, root: Store, folder: str, manifest: ExportManifest, repo: str, private: bool
    ) -> None:
        from huggingface_hub import HfApi

        self._root, self._folder, self._manifest = root, folder, manifest
        self._api, self._repo = HfApi(), repo
        self._repo = self._ask(self._api.create_repo, private=private, exist_ok=True).repo_id
        if private and not self._ask(self._api.repo_info).private:
            raise DataError(
                f"{repo} already exists on the Hub and is public, so nothing was pushed. Make it "
                f"private there, or set `private: false`. {_STANDS}"
            )

    def _ask(self, call: Callable[..., T], *args: Any, **options: Any) -> T:
        action = partial(call, self._repo, *args, repo_type="dataset", **options)
        return retrying(action, f"pushing to {self._repo}")

    def _listing(self, repo: str, repo_type: str) -> dict[str, Any]:
        tree = self._api.list_repo_tree(repo, recursive=True, repo_type=repo_type)
        return {entry.path: entry for entry in tree if hasattr(entry, "blob_id")}

    def _read(self, name: str) -> bytes:
        from huggingface_hub import hf_hub_download

        with tempfile.TemporaryDirectory(prefix="tokassets-") as cache:
            return Path(self._ask(hf_hub_download, name, cache_dir=cache)).read_bytes()

    def _earlier(self, there: dict[str, Any]) -> tuple[set[str], dict[str, Any]]:
        """Return the files that earlier pushes put there, and the records of the last whole one."""
        contents: dict[str, Any] = {}
        for name in there.keys() & {MANIFEST, _PUSHING}:
            with suppress(ValueError):
                is_small = there[name].size <= _MOST_LIST_BYTES
                contents[name] = orjson.loads(self._read(name)) if is_small else None
        ours, manifest = {*(contents.get(_PUSHING) or ())}, contents.get(MANIFEST)
        if isinstance(manifest, dict) and str(manifest.get("kind")).startswith("exports/"):
            return ours | {MANIFEST, *manifest["files"]}, manifest["files"]
        return ours, {}

    def _require_ours(self, there: dict[str, Any], settings: Export) -> set[str]:
        """Return the files that may be deleted. Refuse to replace others, or to join data."""
        (ours, records), files = self._earlier(there), self._manifest.files
        foreign = [
            name
            for name in sorted(there.keys() - ours - {CARD})
            if (name in files and not self._holds(there[name], name))
            or name == MANIFEST
            or (name not in files and name != _PUSHING and _is_data(name))
        ]
        if foreign:
            raise DataError(
                f"{self._repo} has {len(foreign):,} files that tokassets did not push, so nothing "
                f"was: {some(foreign)}. Push to another repository, or remove them. {_STANDS}"
            )
        if CARD in there and "replaced_card" not in settings.accept:
            is_ours = CARD in ours and CARD not in records
            if not (
                is_ours
                or vars(record_of(self._read(CARD))) in (records.get(CARD), vars(files[CARD]))
            ):
                problem = f"{self._repo} has 1 card, {CARD}, that somebody wrote or edited"
                question = Question("replaced_card", problem, "A push would replace it.")
                entry = f"export {self._manifest.settings.name!r}"
                raise QuestionError([OpenQuestion(question, entry, tuple(settings.accept))])
        return ours & there.keys()

    def run(self, settings: Export) -> str:
        """Push in one commit, or else remove the card and manifest first and add them last."""
        from huggingface_hub import CommitOperationAdd

        there, files, last = self._ask(self._listing), self._manifest.files, [CARD, MANIFEST]
        ours = self._require_ours(there, settings)
        stale = sorted(ours - {*files, *last})
        new = [name for name in files if name != CARD and not self._holds(there.get(name), name)]
        is_marked = _UNFINISHED in there and there[_UNFINISHED].blob_id == _blob_id(_NO_DATA)
        marks = [*([_UNFINISHED] if is_marked else []), *(there.keys() & {_PUSHING})]
        if len(stale) + len(new) > _MOST_COMMIT_FILES - len(last) - 2:
            adding = {_PUSHING: orjson.dumps(sorted({*ours, *files}))}
            adding |= {} if _UNFINISHED in there else {_UNFINISHED: _NO_DATA}
            marks = [*dict.fromkeys([*marks, *adding])]
            first = [CommitOperationAdd(*item) for item in adding.items()]
            # Deletions come first, so that no folder is ever over the limit.
            steps = [*(name for name in last if name in there), *stale, *new]
            deleted = {*last, *stale}
            for batch in grouped(steps, [1] * len(steps), _MOST_COMMIT_FILES - 2):
                added = self._upload([name for name in batch if name not in deleted])
                self._commit([*first, *added], [name for name in batch if name in deleted])
                first = []
            stale = new = []
        return self._commit(self._upload([*new, *last]), stale + marks)

    def _holds(self, entry: Any, name: str) -> bool:
        record = self._manifest.files[name]
        if entry is None or entry.size != record.bytes:
            return False
        if entry.lfs:
            return bool(entry.lfs.sha256 == record.sha256)
        content = self._root.read(f"{self._folder}/{name}")
        return record_of(content) == record and entry.blob_id == _blob_id(content)

    def _upload(self, names: Sequence[str]) -> list[Any]:
        """Check and send the files, a few at a time, and return the operations that add them."""
        from huggingface_hub import CommitOperationAdd

        files, operations = self._manifest.files, []
        sizes = [files[name].bytes if name in files else 0 for name in names]
        for group in grouped(names, sizes, _MOST_STAGED_BYTES):
            with ExitStack() as stack:
                paths = [
                    stack.enter_context(self._root.reading(f"{self._folder}/{name}"))
                    for name in group
                ]
                additions = [*map(CommitOperationAdd, group, paths)]
                for name, path in zip(group, paths, strict=True):
                    if name in files and record_of(path) != files[name]:
                        raise DataError(
                            f"{self._root.location(f'{self._folder}/{name}')} is damaged, so the "
                            "push was stopped. Delete it and run `tokassets build`."
                        )
                self._ask(self._api.preupload_lfs_files, additions)
                for addition, path in zip(additions, paths, strict=True):
                    if addition.path_or_fileobj:  # a small file, which is sent in the commit
                        addition.path_or_fileobj = path.read_bytes()
            operations += additions
        return operations

    def _commit(self, additions: list[Any], deleted: list[str]) -> str:
        from huggingface_hub import CommitOperationDelete

        is_repeated = False

        def attempt(repo: str, repo_type: str) -> str:
            nonlocal is_repeated
            # A commit that timed out may have been made, and the Hub deletes no file twice.
            left = self._listing(repo, repo_type) if is_repeated and deleted else deleted
            is_repeated = True
            operations = [*additions, *(CommitOperationDelete(n) for n in deleted if n in left)]
            message = f"tokassets export {self._manifest.fingerprint}"
            return self._api.create_commit(
                repo, operations, commit_message=message, repo_type=repo_type
            ).oid

        return self._ask(attempt)
