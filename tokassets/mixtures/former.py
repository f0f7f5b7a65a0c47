"""Shards of earlier stages whose files have changed since. Lists still judge their rows.

So a text stays banned when its listed row is deleted from the source, as is usual after a takedown.
"""

from collections.abc import Sequence

from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.settings import Mixture
from tokassets.reading.stream import ShardEntry
from tokassets.shards.annotations import AnnotationsManifest, ShardKey
from tokassets.store.annotations import AnnotationLink
from tokassets.store.files import Store


def listed_fields(mixture: Mixture) -> set[str]:
    """Return the fields on which its `drop` has lists."""
    rules = (rule for rule in mixture.rules() if (rule.verb, rule.bucket) == ("drop", None))
    return {rule.field for rule in rules if rule.files and not rule.is_trace}


def former_shards(
    store: Store, mixture: Mixture, builds: Sequence[MixtureManifest], present: Sequence[ShardEntry]
) -> tuple[list[ShardEntry], dict[ShardKey, dict[str, AnnotationLink]]]:
    """Return the shards of those builds that are not `present`, and the values of their fields."""
    fields, known = listed_fields(mixture), {entry.key for entry in present}
    shards, links = [], {}
    for build in builds if fields else ():
        folder = build.details.fields
        annotated = AnnotationsManifest.read(store, folder) if folder else None
        recorded = annotated.links() if annotated else {}
        for entry in build.pooled_shards(store):
            its_links = recorded.get(entry.key, {})
            if entry.key not in known and (usable := fields & its_links.keys()):
                known.add(entry.key)
                shards.append(entry)
                links[entry.key] = {name: its_links[name] for name in usable}
    return shards, links
