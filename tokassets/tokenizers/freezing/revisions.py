"""Finds the commit that a revision of a Hub model names."""

import re
from pathlib import Path

from tokassets.base.errors import RecipeError, TokassetsError
from tokassets.base.retries import asked_wait, is_transient, retrying

_COMMIT = re.compile(r"[0-9a-f]{40}")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TIMEOUT = 10  # seconds


def resolve_revision(repo: str, revision: str) -> str:
    """Return the commit that `revision` names now, or last named if the Hub cannot be reached."""
    if not _HUB_ID.fullmatch(repo) or repo.endswith(".json"):
        raise RecipeError(
            f"There is no file or folder {repo!r}, and it is not a Hub id such as "
            "`openai-community/gpt2`. Paths are relative to the recipe."
        )
    if _COMMIT.fullmatch(revision):
        return revision

    from huggingface_hub import HfApi, constants, errors

    def ask() -> str:
        try:
            info = HfApi().model_info(repo, revision=revision, expand=["sha"], timeout=_TIMEOUT)
        except Exception as error:
            if (
                is_transient(error)
                and not asked_wait(error)
                and (commit := _cached_commit(repo, revision))
            ):
                return commit
            raise
        return str(info.sha)

    if constants.HF_HUB_OFFLINE:
        if commit := _cached_commit(repo, revision):
            return commit
        raise TokassetsError(
            f"{repo!r} at {revision!r} is neither a local path nor in the Hugging Face cache, and "
            "HF_HUB_OFFLINE is set. Unset it for one build, or give a local folder."
        )
    try:
        return retrying(ask, f"asking the Hub about {repo!r}")
    except errors.GatedRepoError as error:
        raise gated(repo) from error
    except errors.RevisionNotFoundError as error:
        raise RecipeError(
            f"{repo!r} has no revision {revision!r}. Give a branch, a tag or a whole commit hash."
        ) from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise RecipeError(
            f"There is no file or folder {repo!r}, and the Hub shows no such repository at "
            f"revision {revision!r}. Check the spelling (paths are relative to the recipe); for a "
            "private repository, run `hf auth login`."
        ) from error


def gated(repo: str) -> RecipeError:
    """Return the error for a repository whose terms the user has yet to accept."""
    return RecipeError(
        f"{repo!r} is gated. Accept its terms at https://huggingface.co/{repo}, then run "
        "`hf auth login` or set HF_TOKEN."
    )


def _cached_commit(repo: str, revision: str) -> str | None:
    from huggingface_hub import constants

    ref = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "refs", revision)
    commit = ref.read_text().strip() if ref.is_file() else ""
    return commit if _COMMIT.fullmatch(commit) else None
