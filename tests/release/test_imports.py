"""An import stands inside a function only to keep a slow library out of a start-up."""

import ast
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
SLOW = set(
    "accelerate aiohttp alembic bitsandbytes boto3 botocore chardet compressed_tensors dagster dagster_aws datasets "  # noqa: SIM905
    "fastapi gguf httpx huggingface_hub kubernetes matplotlib numpy onnxruntime openai openpyxl pandas peft "
    "PIL profanity_check pyarrow pydantic rich scipy sklearn sqlalchemy tokenizers torch transformers trl "
    "urllib3 vllm xllamacpp".split()
)
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("modelyard", "resources", "assets", "orchestration")
    for path in (ROOT / package).rglob("*.py")
}


def imports_in(node, in_function=False):
    """Each module that is imported, with its line and whether that is inside a function."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, node.lineno, in_function) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        named = (f"{node.module}.{alias.name}" for alias in node.names)
        yield from ((name if name in FILES else node.module, node.lineno, in_function) for name in named)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        in_function = in_function or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        for child in ast.iter_child_nodes(node):
            yield from imports_in(child, in_function)


@cache
def imports_of(module):
    return list(imports_in(ast.parse(FILES[module].read_text(encoding="utf-8"))))


@cache
def slow_libraries_behind(module):
    if module not in FILES:
        return SLOW & set(module.split("."))  # safetensors.torch brings torch
    eager = (name for name, _, in_function in imports_of(module) if not in_function)
    return set().union(*map(slow_libraries_behind, eager))


def test_each_import_inside_a_function_defers_a_slow_library():
    needless = {
        f"{FILES[module].relative_to(ROOT)}:{line} {name}"
        for module in FILES
        for name, line, in_function in imports_of(module)
        if module
        != "resources.dagster_internals"  # where a name that Dagster changes must break only one function
        if in_function and slow_libraries_behind(name) <= slow_libraries_behind(module)
    }
    assert not needless, "Move these to the top of their file:\n" + "\n".join(sorted(needless))


def test_opening_a_home_needs_no_numerical_library():
    assert slow_libraries_behind("modelyard.installation.yard") <= {"pydantic", "sqlalchemy"}
