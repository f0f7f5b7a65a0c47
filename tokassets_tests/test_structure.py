"""Rules of the source's shape that no linter holds."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import tokassets
from tokassets.exports.format import FORMATS
from tokassets.recipe.graph import KINDS
from tokassets.store.manifest import OBJECT_KINDS

ROOT = Path(tokassets.__file__).parent
TREES = {
    ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(file.read_text("utf-8"))
    )
    for file in ROOT.rglob("*.py")
}


def nodes_of(kind):
    return [
        (name, n) for name, tree in TREES.items() for n in ast.walk(tree) if isinstance(n, kind)
    ]


def test_no_files_import_each_other_even_lazily_or_for_types():
    imports = {module: set() for module in TREES}
    for module, node in nodes_of(ast.ImportFrom):
        for alias in node.names:
            inner = f"{node.module}.{alias.name}"
            imports[module].add(inner if inner in TREES else node.module)
    for module, node in nodes_of(ast.Import):
        imports[module].update(alias.name for alias in node.names)
    assert set(TopologicalSorter(imports).static_order()) >= set(TREES)


def test_each_type_has_a_name_of_its_own():
    names = Counter(node.name.lstrip("_") for _, node in nodes_of(ast.ClassDef))
    for tree in TREES.values():
        aliases = (node.targets[0] for node in tree.body if isinstance(node, ast.Assign))
        names.update(a.id for a in aliases if isinstance(a, ast.Name) and a.id[:2].istitle())
    assert [name for name, count in names.items() if count > 1 and name != name.upper()] == []


def test_no_code_compares_the_name_of_a_kind_of_asset():
    names = {*FORMATS, *OBJECT_KINDS, "tokens", *(getattr(k, "prefix", "") for k in KINDS)} - {""}
    found = []
    for module, node in nodes_of((ast.Compare, ast.Call, ast.Match)):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") != "startswith":
            continue
        parts = list(ast.walk(node))
        texts = {p.value.split("/")[0] for p in parts if isinstance(getattr(p, "value", 0), str)}
        of_a_kind = {"key", "prefix", "noun", "kind", "KIND", "folder", "section"}
        if texts & names and {getattr(p, "attr", getattr(p, "id", "")) for p in parts} & of_a_kind:
            found.append(f"{module}:{node.lineno}")
    assert found == []


def test_no_manifest_is_read_through_string_keys():
    found = [
        f"{module}:{node.lineno}"
        for module, node in nodes_of(ast.Subscript)
        if getattr(node.value, "attr", "") in ("details", "settings", "needs")
    ]
    assert found == []


def test_only_the_event_log_rests_on_what_is_private_in_dagster():
    private = {module for module, node in nodes_of(ast.ImportFrom) if "dagster._" in node.module}
    insides = {"event_log_storage", "run_storage", "asset_layer", "empty_subset"}
    private |= {module for module, node in nodes_of(ast.Attribute) if node.attr in insides}
    assert private == {"tokassets.assets.event_log"}
