"""The tests run beside the `dev` extra, which would hide an import that no user's install supplies."""

import ast
import sys
import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.release.test_wheel import PACKAGES, ROOT

NEEDS_AN_EXTRA = {
    "modelyard/checkpoints/merging.py": "qlora",
    "modelyard/checkpoints/conversion.py": "compress",
    "modelyard/backends/kubernetes/api.py": "cluster",
    "orchestration/factory.py": "cluster",
}


def supplied_by(requirements):
    """The distributions that installing these brings, by the metadata of those that are installed."""
    seen, waiting = set(), [(Requirement(text), "") for text in requirements]
    while waiting:
        requirement, under = waiting.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": under}):
            continue
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                waiting += [(Requirement(text), extra) for text in metadata.requires(name) or []]
    return {name for name, _ in seen}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_import_is_supplied_by_a_declared_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    always = supplied_by(project["dependencies"])
    more = {
        file: supplied_by(project["optional-dependencies"][extra]) for file, extra in NEEDS_AN_EXTRA.items()
    }
    providers, missing = metadata.packages_distributions(), []
    for path in (path for name in PACKAGES for path in (ROOT / name).rglob("*.py")):
        file = path.relative_to(ROOT).as_posix()
        for module in set(imports_of(path)) - {*sys.stdlib_module_names, *PACKAGES}:
            if not set(map(canonicalize_name, providers.get(module, []))) & (always | more.get(file, set())):
                missing.append(f"{file}: {module}")
    assert missing == []
