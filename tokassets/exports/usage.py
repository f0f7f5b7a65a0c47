"""The lines that point a trainer at an export, at an address that the trainer can open."""

from tokassets.exports.format import ExportManifest
from tokassets.packings.settings import Packing


def usage_of(manifest: ExportManifest, folder: str, packing: Packing | None) -> list[str]:
    """Return the lines for the export in `folder`, and then what does not suit its trainer."""
    format = manifest.format
    notes = format.packing_notes(packing) + format.mixture_notes()
    return _lines(manifest, folder) + [f"# {note}" for note in notes]


def _lines(manifest: ExportManifest, folder: str) -> list[str]:
    format = manifest.format
    scheme, is_url, _ = folder.partition("://")
    if not is_url or format.schemes is None or scheme in format.schemes:
        return format.usage(manifest, folder)
    cannot = f"# {format.trainer} cannot open {scheme}:// addresses."
    if any(format.located_names(manifest).values()):  # a copy would still name this address
        places = " or ".join(["a disk", *(f"{one}://" for one in format.schemes)])
        return [f"{cannot} Give the export a `to` on {places}, and build again."]
    copy = f"./{format.name}-{manifest.fingerprint}"
    return [f"{cannot} Copy {folder} to {copy} first.", *format.usage(manifest, copy)]
