"""The asset `tokenizer/NAME`: freezes a tokenizer into the store, and admits an engine for it."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from xxhash import xxh3_128_hexdigest

from tokassets.base.errors import RecipeError, TransientError
from tokassets.base.findings import Findings
from tokassets.base.settings import locate
from tokassets.base.version import installed_version
from tokassets.compute.pool import LocalPool, Pool
from tokassets.recipe.outcome import M, Made, StoredUnit
from tokassets.recipe.pages import Metadata, code
from tokassets.recipe.stage import Context, Resolved, Stage, of_kind
from tokassets.store.files import Store
from tokassets.store.manifest import fingerprint, record_of, versions_of
from tokassets.tokenizers.controls import MISSING_TOKENS
from tokassets.tokenizers.engines.admission import (
    ENGINES,
    PARTS,
    PROBE_VERSION,
    REFERENCE,
    probe_part,
)
from tokassets.tokenizers.freezing.files import SIDE_FILES
from tokassets.tokenizers.freezing.published import FreezeRequest, FrozenFiles, load_apart
from tokassets.tokenizers.freezing.revisions import resolve_revision
from tokassets.tokenizers.frozen import Frozen, Tokenizer, TokenizerManifest, TokenizerMode
from tokassets.tokenizers.user_cache import cached, keep

_FREEZING_VERSION = 3  # raise it when the same tokenizer could freeze to other files or findings
_TOKENIZER_SUFFIXES = {".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".bpe", ".codes"}
_Loading = Callable[[], FrozenFiles]  # waits for them


@dataclass(frozen=True)
class _Seen:
    folder: Annotated[str, Field(pattern="^tokenizers/[0-9a-f]{32}$")]
    findings: Findings


@dataclass(frozen=True)
class _Verdict:
    admitted: bool
    reason: str


def request_for(settings: Tokenizer, folder: Path) -> FreezeRequest:
    """Identify what the settings name now. `folder` is the recipe's."""
    local = _local_path(settings, folder)
    commit = None if local else resolve_revision(settings.path, settings.revision)
    return FreezeRequest(settings, local, commit, _read_template(settings, folder))


def freeze(request: FreezeRequest, store: Store) -> tuple[TokenizerManifest, bool]:
    """Return the frozen tokenizer's manifest, and whether it is new."""
    known = store.recall(_seen_name(request), _Seen)
    if known and (stored := TokenizerManifest.find(store, known.folder)):
        return replace(stored, findings=known.findings), False
    manifest, files = _load(request, store)
    if stored := TokenizerManifest.find(store, manifest.folder):
        return replace(stored, findings=manifest.findings), False
    for name, content in sorted(files.items()):
        manifest.put(store, name, content)
    return manifest.commit(store), True


@contextmanager
def _loading(request: FreezeRequest) -> Iterator[_Loading]:
    """Yield the loading of a tokenizer.

    Unless the user's cache has the files, transformers starts on them at once.

    It runs in a process of its own, so that no worker carries it.
    """
    from huggingface_hub import constants

    # Names choose a file's reader and appear in findings, and loading notes a revision's commit in
    # the Hub's cache for later builds offline.
    place = str(request.local or [request.settings.revision, constants.HF_HUB_CACHE])
    asked = _request_key(request)
    key = fingerprint("loading", request=asked, place=place)
    known = cached(key, FrozenFiles)

    def finish() -> FrozenFiles:
        with process:
            loaded = known or next(results)[1]
        if _request_key(request) != asked:  # else one content would be remembered as another
            raise TransientError(f"{request.settings.path!r} changed while it was read")
        # Offline, a file that was never downloaded passes for one that the repository lacks.
        if not known and (request.local or not constants.HF_HUB_OFFLINE):
            keep(key, loaded)
        return loaded

    with ExitStack() as process:
        if not known:
            apart = process.enter_context(closing(LocalPool(1)))
            results = process.enter_context(closing(apart.start(load_apart, [request])))
        yield finish


def _load(
    request: FreezeRequest, store: Store, started: _Loading | None = None
) -> tuple[TokenizerManifest, dict[str, bytes]]:
    with nullcontext(started) if started else _loading(request) as finish:
        loaded = finish()
    mode = TokenizerMode(request.settings.special_tokens_in_text)
    hashes = {name: record_of(content).sha256 for name, content in loaded.files.items()}
    details = vars(loaded.details)
    name = fingerprint("tokenizers", files=hashes, settings=vars(mode), details=details)
    manifest = TokenizerManifest(
        fingerprint=name,
        versions=versions_of("tokenizers", "transformers"),
        settings=mode,
        findings=loaded.findings,
        details=loaded.details,
    )
    store.remember(_seen_name(request), _Seen(manifest.folder, loaded.findings))
    return manifest, loaded.files


def _seen_name(request: FreezeRequest) -> str:
    return f"seen/tokenizers/{_request_key(request)}.json"


def admit_engine(frozen: Frozen, settings: Tokenizer, pool: Pool) -> tuple[str, str]:
    """Return the fastest engine that passes the probe for this tokenizer, and the reason in
    words.
    """
    if settings.engine == "reference":
        return REFERENCE, "the recipe asks for it"
    objections = []
    for engine in [name for name in ENGINES if name != REFERENCE]:
        verdict = _verdict(frozen, engine, pool)
        if verdict.admitted:
            return engine, verdict.reason
        objections.append(verdict.reason)
    return REFERENCE, "; ".join(objections)


def _verdict_name(frozen: Frozen, engine: str) -> str:
    versions = [installed_version(ENGINES[name].package) for name in (engine, REFERENCE)]
    decides = {"engine": engine, "versions": versions, "probe": PROBE_VERSION}
    return f"seen/engines/{fingerprint('probe', text=frozen.text_key, **decides)}.json"


def _verdict(frozen: Frozen, engine: str, pool: Pool) -> _Verdict:
    seen = _verdict_name(frozen, engine)
    if known := frozen.store.recall(seen, _Verdict):
        return known
    key = fingerprint("verdict", name=seen)
    if not (verdict := cached(key, _Verdict)):
        keep(key, verdict := _probe(frozen, engine, pool))
    frozen.store.remember(seen, verdict)
    return verdict


def _probe(frozen: Frozen, engine: str, pool: Pool) -> _Verdict:
    findings = pool.map(partial(probe_part, frozen, engine), range(PARTS))
    compared = sum(finding.compared for finding in findings)
    objection = next((finding.objection for finding in findings if finding.objection), None)
    if objection is None and sum(finding.raised for finding in findings) > compared:
        objection = "fails on most of the probe"
    reason = f"{engine} {objection or f'agrees with the reference on {compared:,} probe texts'}"
    return _Verdict(objection is None, reason)


def _local_path(settings: Tokenizer, folder: Path) -> Path | None:
    location = locate(settings.path, folder)
    if "://" in location:
        raise RecipeError(
            "A tokenizer's `path` cannot be a URL. Give a Hub id, or download the tokenizer and "
            "give its folder."
        )
    return Path(location) if Path(location).exists() else None


def _read_template(settings: Tokenizer, folder: Path) -> str | None:
    if settings.chat_template is None:
        return None
    file = Path(locate(settings.chat_template, folder))
    try:
        template = file.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise RecipeError(
            f"Cannot read the `chat_template` {settings.chat_template[:80]!r} "
            f"({getattr(error, 'strerror', error)}). Give a UTF-8 Jinja file, relative to the "
            "recipe."
        ) from error
    if not template.strip():
        raise RecipeError(f"The `chat_template` {file} is empty. Fill it, or remove the setting.")
    return template


def _request_key(request: FreezeRequest) -> str:
    """Return a key that covers all that freezing reads."""
    settings, local = request.settings, request.local
    origin: Any = [settings.path, request.commit]
    if local is not None:
        if local.is_file():
            files = {"": local} | {name: local.with_name(name) for name in SIDE_FILES}
        else:
            listed = [*local.iterdir(), *local.glob("additional_chat_templates/*")]
            files = {
                str(file.relative_to(local)): file
                for file in listed
                if _TOKENIZER_SUFFIXES & set(file.suffixes)
            }
        present = {name: file for name, file in files.items() if file.is_file()}
        origin = {name: xxh3_128_hexdigest(file.read_bytes()) for name, file in present.items()}
    return fingerprint(
        "freezing",
        origin=origin,
        # As text, because a template can see the order of an argument's keys.
        settings=settings.model_dump_json(exclude={"path", "revision", "chat_template", "engine"}),
        template=request.template,
        versions=[_FREEZING_VERSION, *map(installed_version, ("tokenizers", "transformers"))],
    )


@dataclass(frozen=True)
class ResolvedTokenizer:
    """What a tokenizer's settings name now, and what it freezes to."""

    request: FreezeRequest
    folder: str
    findings: Findings
    loaded: tuple[TokenizerManifest, dict[str, bytes]] | None  # unless the store remembered it


class TokenizerStage(Stage[TokenizerManifest, ResolvedTokenizer]):
    prefix = noun = "tokenizer"
    group = "tokenizers"
    section = "tokenizers"
    manifest_type = TokenizerManifest
    rows_are = "ids"
    is_partitioned = False
    has_ledger = False
    settings: Tokenizer

    def describe(self) -> str:
        written = self.written["path"] if isinstance(self.written, dict) else self.written
        return f"Tokenizer {code(written)}, frozen in the store."

    def identity(self) -> dict[str, Any]:
        return self.settings.identity("engine")

    def request(self) -> FreezeRequest:
        settings = self.settings
        if revision := self.project.rebuild.tokenizer_revisions.get(self.name):
            settings = settings.model_copy(update={"revision": revision})
        return request_for(settings, self.project.folder)

    def start_early(self, context: Context) -> bool:
        request = self.request()
        if self.store.recall(_seen_name(request), _Seen):
            return False
        context.early_work[self.key] = request, context.resources.enter_context(_loading(request))
        return True

    def resolve(self, context: Context) -> ResolvedTokenizer:
        request, started = context.early_work.pop(self.key, None) or (self.request(), None)
        if not started and (known := self.store.recall(_seen_name(request), _Seen)):
            return ResolvedTokenizer(request, known.folder, known.findings, None)
        manifest, files = _load(request, self.store, started)
        return ResolvedTokenizer(request, manifest.folder, manifest.findings, (manifest, files))

    def fingerprint(self, resolved: ResolvedTokenizer) -> str:
        return resolved.folder.rpartition("/")[2]

    def make(
        self, context: Context, resolved: ResolvedTokenizer, partitions: Sequence[int]
    ) -> Made[TokenizerManifest]:
        manifest, files = resolved.loaded or _load(resolved.request, self.store)
        for name, content in sorted(files.items()):
            manifest.put(self.store, name, content)
        return Made(manifest)

    def units(self, manifest: TokenizerManifest) -> list[StoredUnit]:
        ids = Frozen.of(self.store, manifest).vocab_size
        return [StoredUnit(manifest.fingerprint, 0, ids, 0, manifest.size)]

    def facts(
        self, context: Context, resolved: ResolvedTokenizer, manifest: TokenizerManifest
    ) -> dict[str, str | None]:
        request = resolved.request
        engine, reason = self.admit(Frozen.of(self.store, manifest), context.pool)
        return {
            "hub": None if request.local else self.settings.path,
            "revision": request.commit,
            "name": request.local.name if request.local else self.settings.path,
            "engine": engine,
            "engine_reason": reason,
        }

    def admit(self, frozen: Frozen, pool: Pool) -> tuple[str, str]:
        """Refuse settings that the tokenizer cannot serve. Return its engine, and why."""
        for stage in of_kind(TokenizerUser, self.project.stages.values()):  # type: ignore[type-abstract]
            if stage.tokenizer is self:
                stage.check_tokenizer(frozen)
        return admit_engine(frozen, self.settings, pool)

    def findings(
        self, context: Context, resolved: ResolvedTokenizer, manifest: TokenizerManifest
    ) -> Findings:
        """Return those of this request, since several may freeze to the same files."""
        return self.that_matter(resolved.findings)

    def that_matter(self, findings: Findings) -> Findings:
        """Leave out the findings of the chat template, unless some source goes through it."""
        users = of_kind(TokenizerUser, self.project.stages.values())  # type: ignore[type-abstract]
        if any(user.renders_chats for user in users if user.tokenizer is self):
            return findings
        return Findings(findings.notes, [q for q in findings.questions if q.name != MISSING_TOKENS])

    def warnings(self, resolved: ResolvedTokenizer, manifest: TokenizerManifest) -> list[str]:
        return []  # those in an earlier release's manifest are findings now

    def evident_changes(self, context: Context, manifest: TokenizerManifest) -> list[str]:
        if self.request().commit != context.ref(self).facts.get("revision"):
            return [f"{self.settings.path} has a new revision"]
        return []

    def explain(self, resolved: ResolvedTokenizer, manifest: TokenizerManifest) -> list[str]:
        return [f"the files of tokenizer {self.name} changed"]

    def frozen(self, context: Context) -> Frozen:
        return Frozen.of(self.store, context.manifest(self))

    def engine(self, context: Context) -> str:
        admitted = context.ref(self).facts.get("engine")
        is_wanted = admitted in ENGINES and self.settings.engine == "auto"
        return str(admitted) if is_wanted else REFERENCE

    def hub_revision(self, context: Context) -> tuple[str | None, str | None]:
        """Return the Hub id and the commit that it was frozen from; None if the Hub does not have
        it.
        """
        facts = {} if self.settings.is_altered else context.ref(self).facts
        hub = facts.get("hub")
        if hub and self.project.redact(hub) != hub:  # a variable's value stays private
            hub = None
        return hub, facts.get("revision")

    def metadata(self, context: Context, manifest: TokenizerManifest) -> Metadata:
        return {"special_tokens": manifest.details.specials}


class TokenizerUser(Stage[M, Resolved]):
    """A stage whose settings a tokenizer may be unable to serve."""

    @property
    @abstractmethod
    def tokenizer(self) -> TokenizerStage: ...

    @property
    def renders_chats(self) -> bool:
        return False

    @abstractmethod
    def check_tokenizer(self, frozen: Frozen) -> None:
        """Refuse such settings. It is called as the tokenizer is frozen, before any long work."""
