"""The lines that point a trainer at an export, at an address that the trainer can open."""

import shlex
import textwrap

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


def folded(line: str) -> str:
    """Return a comment or a command in lines that fit a page, with the same meaning."""
    if line.startswith("#   "):  # code to paste
        return line
    if line.startswith("# "):
        return textwrap.fill(
            line, 80, subsequent_indent="# ", break_long_words=False, break_on_hyphens=False
        )
    if line.startswith(("--", "python ")):
        first, *words = map(shlex.quote, shlex.split(line))
        return first + "".join(f" \\\n  {w}" if w.startswith("--") else f" {w}" for w in words)
    return line
