"""Resolves a Hub data set's config and split to files of one commit."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from tokassets.base import errors
from tokassets.base.printable import some
from tokassets.base.redaction import without_credentials
from tokassets.base.retries import retrying
from tokassets.sources.hub_file import TIMEOUT
from tokassets.sources.listing.files import Search, SourceFile, matching, whole_piece
from tokassets.sources.listing.folders import data_files
from tokassets.sources.listing.hub_card import HubCard
from tokassets.sources.pieces import Origin
from tokassets.sources.settings import Source

T = TypeVar("T")

_NO_CROISSANT = (400, 401, 403, 404)  # statuses that asking again would not change


def hub_files(search: Search) -> tuple[list[SourceFile], Origin]:
    """Return the source's files and where they came from."""
    name, source, findings = search.name, search.source, search.findings
    api, asked = hub.HfApi(), source.hub or ""
    ask = partial(_ask, name, source)
    info: Any = ask(lambda: api.dataset_info(asked, revision=source.revision, timeout=TIMEOUT))
    if info.gated:  # its listing is public, so the refusal would come only from a worker
        ask(lambda: api.auth_check(info.id, repo_type="dataset"))
    pages = partial(api.list_repo_tree, recursive=True, revision=info.sha, repo_type="dataset")
    tree: Any = ask(lambda: list(pages(info.id)))
    entries = {entry.path: entry for entry in tree if isinstance(entry, hub.RepoFile)}
    card = vars(info.card_data) if info.card_data else {}
    root = f"hf://datasets/{info.id}@{info.sha}"
    config = split = None
    if source.files:
        paths = []
        for pattern in source.files:
            names = data_files(source, matching(pattern, sorted(entries)), pattern, findings)
            if not names:
                raise errors.DataError(
                    f"Source {name!r}: no data file of {asked} matches {pattern}. It holds "
                    f"{some(sorted(entries))}. Mend `files`."
                )
            paths += names
    else:
        layout = HubCard(name, source, root, list(entries), card)
        config, splits = layout.config, [source.split]
        if not source.given("split"):
            search.held_out.extend(set(layout.splits) - {source.split})
            splits = layout.splits if search.view == "whole" and layout.splits else splits
        paths = [path for one in splits for path in layout.files(one, findings)]
        split = "+".join(splits)
    if not paths:
        raise errors.DataError(
            f"Source {name!r}: {asked} has no data files in a format that tokassets reads. It "
            f"holds {some(sorted(entries))}. Name them with `files:` and `format:`."
        )
    files = []
    for path in sorted(set(paths)):
        entry, location = entries[path], f"{root}/{path}"
        facts = {"size": entry.size, "blob_id": entry.lfs.sha256 if entry.lfs else entry.blob_id}
        whole = whole_piece(name, source, path, location, facts)
        files.append(SourceFile(location, replace(whole, entry=None, member=path)))
    licence = card.get("license_name") or card.get("license")
    described = {
        "license": ", ".join(map(str, licence)) if isinstance(licence, list) else licence,
        "description": (getattr(info, "description", None) or "").strip(),
        "url": without_credentials(f"{api.endpoint}/datasets/{info.id}"),
        "creator": info.author,
    }
    stated = {key: value for key, value in described.items() if value}
    return files, Origin(
        hub=info.id, revision=info.sha, config=config, split=split, croissant=None, **stated
    )


def _ask(name: str, source: Source, question: Callable[[], T]) -> T:
    """Ask the Hub, and explain a refusal."""
    subject = f"Source {name!r}: {source.hub}"
    log_in = "set HF_TOKEN or run `hf auth login`"
    try:
        return retrying(question, f"listing {source.hub} on the Hub")
    except hub_errors.GatedRepoError:
        problem = f"is gated. Accept its terms on its Hub page, and {log_in}"
    except hub_errors.RevisionNotFoundError:
        problem = f"has no revision {source.revision!r}. Give a branch, a tag or a commit"
    except hub_errors.RepositoryNotFoundError:
        problem = f"is not a data set on the Hub. Check the name; if it is private, {log_in}"
    except hub_errors.HFValidationError:
        raise errors.RecipeError(f"{subject} is not a Hub id. Write it as owner/name.") from None
    except hub_errors.HfHubHTTPError as error:
        status = error.response.status_code
        problem = f"was refused by the Hub with status {status}. Check your access to it"
    raise errors.DataError(f"{subject} {problem}.")


def hub_croissant(repo: str) -> dict[str, Any] | None:
    """Return the Hub's own description, of its latest commit.

    None only if the Hub says it has none.
    """

    def ask() -> dict[str, Any] | None:
        response = hub.get_session().get(
            f"{hub.HfApi().endpoint}/api/datasets/{repo}/croissant",
            headers=hub.utils.build_hf_headers(),  # type: ignore[attr-defined]
            timeout=TIMEOUT,
        )
        if response.status_code in _NO_CROISSANT:
            return None
        hub.hf_raise_for_status(response)
        return dict(response.json())

    try:
        return retrying(ask, f"asking for the Croissant of {repo}")
    except (hub_errors.HfHubHTTPError, ValueError, TypeError) as error:
        reason = errors.reason_of(error)
        raise errors.DataError(f"The Hub gave no Croissant for {repo} ({reason}).") from None
