"""Croissant 1.1 for an export: its files, its records, and where its tokens came from."""

from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any

from tokassets.exports.format import ExportManifest
from tokassets.exports.resolved import SourceCredit

CROISSANT = "croissant.json"
_TERMS = (
    "arrayShape citeAs column containedIn equivalentProperty extract field fileObject fileProperty "
    "fileSet format includes isArray isLiveDataset jsonPath key md5 parentField path recordSet "
    "references regex repeated replace samplingRate separator source subField transform"
)
_CONTEXT = {
    "@language": "en",
    "@vocab": "https://schema.org/",
    "sc": "https://schema.org/",
    "cr": "http://mlcommons.org/croissant/",
    "rai": "http://mlcommons.org/croissant/RAI/",
    "dct": "http://purl.org/dc/terms/",
    "prov": "http://www.w3.org/ns/prov#",
    "conformsTo": "dct:conformsTo",
    "data": {"@id": "cr:data", "@type": "@json"},
    "examples": {"@id": "cr:examples", "@type": "@json"},
    "dataType": {"@id": "cr:dataType", "@type": "@vocab"},
} | {term: f"cr:{term}" for term in _TERMS.split()}


def source_croissant_name(source: str) -> str:
    return f"sources/{source}.croissant.json"


def describe(manifest: ExportManifest) -> dict[str, Any]:
    """Return an export's Croissant.

    A licence is given only where the recipe or the source states one.
    """
    settings = manifest.settings
    licenses = [source.licenses for source in settings.sources.values()]
    document: dict[str, Any] = {
        "@context": _CONTEXT,
        "@type": "sc:Dataset",
        "conformsTo": "http://mlcommons.org/croissant/1.1",
        "name": settings.name,
        "description": settings.summary,
        "url": f"urn:tokassets:{manifest.fingerprint}",
        "identifier": manifest.fingerprint,
        "creator": {"@type": "sc:Organization", "name": "tokassets"},
        "datePublished": datetime.now(UTC).date().isoformat(),
        "distribution": [_file(name, manifest) for name in manifest.files],
        "recordSet": [_sources_table(settings.sources)],
        "prov:wasDerivedFrom": [_source(*item) for item in settings.sources.items()],
        "prov:wasGeneratedBy": {
            "@type": "prov:Activity",
            "name": "Tokenizing, mixing and exporting",
            "prov:wasAssociatedWith": {
                "@type": "prov:SoftwareAgent",
                "name": "tokassets",
                "softwareVersion": manifest.versions["tokassets"],
            },
            "prov:used": _stated(
                {"@type": "prov:Entity", "name": settings.tokenizer.name},
                version=settings.tokenizer.revision,
                identifier=settings.tokenizer.content,
            ),
        },
    }
    if checked := settings.mixture.decontaminated:
        document["rai:dataPreprocessingProtocol"] = checked.statements()
    if all(licenses):  # a list that left a source out would pass for the terms of the whole
        document["license"] = sorted({name for stated in licenses for name in stated})
    for file_set, record_set in manifest.format.croissant_records(manifest):
        document["distribution"].append(file_set)
        document["recordSet"].insert(-1, record_set)
    return document


def _stated(node: dict[str, Any], **properties: Any) -> dict[str, Any]:
    return node | {name: value for name, value in properties.items() if value}


def _file(name: str, manifest: ExportManifest) -> dict[str, Any]:
    types = {".json": "application/json", ".md": "text/markdown"} | manifest.format.media_types
    return {
        "@type": "cr:FileObject",
        "@id": name,
        "name": name,
        "contentUrl": name,
        "contentSize": f"{manifest.files[name].bytes} B",
        "encodingFormat": types.get(PurePosixPath(name).suffix, "application/octet-stream"),
        "sha256": manifest.files[name].sha256,
    }


def _source(name: str, source: SourceCredit) -> dict[str, Any]:
    # Not an sc:Dataset: a Croissant file may hold only one.
    share = {"@type": "sc:PropertyValue", "name": "share", "value": source.share}
    return _stated(
        {"@type": "prov:Entity", "name": name, "additionalProperty": share},
        identifier=source.hub,
        version=source.revision or source.content,
        license=source.license,
        description=source.description,
        url=source.url,
        creator=source.creator,
        subjectOf=source_croissant_name(name) if source.has_croissant else None,
    )


def _sources_table(sources: dict[str, SourceCredit]) -> dict[str, Any]:
    types = {"name": "sc:Text", "tokens": "sc:Integer", "share": "sc:Float"}
    return {
        "@type": "cr:RecordSet",
        "@id": "sources",
        "name": "sources",
        "description": "What each source gives to the mixture's training split.",
        "field": [
            {"@type": "cr:Field", "@id": f"sources/{name}", "name": name, "dataType": kind}
            for name, kind in types.items()
        ],
        "data": [
            {"sources/name": name, "sources/tokens": s.tokens, "sources/share": s.share}
            for name, s in sources.items()
        ],
    }
