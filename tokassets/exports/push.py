"""Pushes an export to a data set on the Hub, within the Hub's limits."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from tokassets.base.errors import DataError, reason_of
from tokassets.base.retries import retrying
from tokassets.compute.pool import grouped
from tokassets.exports.format import ExportManifest
from tokassets.store.files import Store
from tokassets.store.manifest import MANIFEST, record_of

T = TypeVar("T")

CARD = "README.md"
_MOST_COMMIT_FILES = 100
_MOST_FOLDER_FILES = 10_000
_MOST_STAGED_BYTES = 1 << 30  # in $TMPDIR, from a remote store
# Between two commits of one push, the repository holds a part of the export, or parts of two.
# `datasets` obeys this file before the card, and so finds no data.
_UNFINISHED = ".huggingface.yaml"
_NO_DATA = b"configs: [{config_name: default, data_files: tokassets-push-is-unfinished}]\n"
_STANDS = "The export itself is finished."


def push(
    ours: re.Pattern[str],
    root: Store,
    folder: str,
    manifest: ExportManifest,
    repo: str,
    private: bool,
) -> str:
    """Push an export, and return its commit. That holds no other file whose name `ours` matches."""
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    [(fullest, count)] = Counter(name.rpartition("/")[0] for name in manifest.files).most_common(1)
    if count > _MOST_FOLDER_FILES:
        raise DataError(
            f"Nothing was pushed to {repo}: the export has {count:,} files in {fullest}/, and the "
            f"Hub allows {_MOST_FOLDER_FILES:,} in a folder. Push fewer tokens or epochs to one "
            f"repository. {_STANDS}"
        )
    try:
        return _Push(root, folder, manifest, repo, private).run(ours)
    except (HfHubHTTPError, HFValidationError) as error:
        raise DataError(
            f"The Hub refused the push to {repo}: {reason_of(error)}. Check the name, and log in "
            f"with a write token (`hf auth login`, or $HF_TOKEN). {_STANDS}"
        ) from error


def _blob_id(content: bytes) -> str:
    """Return Git's name for some content."""
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()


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

    def run(self, ours: re.Pattern[str]) -> str:
        """Push in one commit if that can hold it.

        Else the card and manifest go first and come last.
        """
        from huggingface_hub import CommitOperationAdd

        there, files, last = self._ask(self._listing), self._manifest.files, [CARD, MANIFEST]
        stale = [name for name in there if ours.fullmatch(name) and name not in files]
        new = [name for name in files if name != CARD and not self._holds(there.get(name), name)]
        is_marked = _UNFINISHED in there and there[_UNFINISHED].blob_id == _blob_id(_NO_DATA)
        room = _MOST_COMMIT_FILES - len(last) - 1
        if len(stale) + len(new) > room:
            mark = [] if _UNFINISHED in there else [CommitOperationAdd(_UNFINISHED, _NO_DATA)]
            is_marked |= bool(mark)
            # Deletions come first, so that no folder is ever over the limit.
            steps = [*(name for name in last if name in there), *stale, *new]
            deleted = {*last, *stale}
            for batch in grouped(steps, [1] * len(steps), _MOST_COMMIT_FILES - 1):
                adding = [name for name in batch if name not in deleted]
                self._commit([*mark, *self._upload(adding)], [n for n in batch if n in deleted])
                mark = []
            stale = new = []
        return self._commit(
            self._upload([*new, *last]), stale + ([_UNFINISHED] if is_marked else [])
        )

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
