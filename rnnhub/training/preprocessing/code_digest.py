"""The part of a data cache key that identifies the code: the modules that preprocessing imports, and no others."""

import ast
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

from rnnhub.utils.cache import compute_digest

_ROOT_DIRECTORY = Path(__file__).parents[3]


@functools.cache
def compute_code_digest(modules: frozenset[str]) -> str:
    """Hash the source of `modules` and of all rnnhub modules that they import, directly or indirectly."""
    return compute_digest(*(path.read_bytes() for path in sorted(find_source_files(modules))))


def find_source_files(modules: Iterable[str]) -> set[Path]:
    """Return the rnnhub source files that importing `modules`, or calling their functions, can import."""
    pending, visited, paths = set(modules), set[str](), set[Path]()
    while pending:
        visited.add(module := pending.pop())
        if path := _find_module_file(module):
            paths.add(path)
            pending |= {module.rpartition(".")[0], *_list_imports(path)} - visited
    return paths


def _find_module_file(module: str) -> Path | None:
    if module.partition(".")[0] != "rnnhub":
        return None
    stem = _ROOT_DIRECTORY.joinpath(*module.split("."))
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


@functools.cache
def _list_imports(path: Path) -> list[str]:
    return list(_iter_imports(ast.parse(path.read_bytes())))


def _iter_imports(node: ast.AST) -> Iterator[str]:
    """Yield every imported name that may be a module, except those imported only for type checking."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names))
    elif not isinstance(node, ast.expr):
        is_type_checking = isinstance(node, ast.If) and getattr(node.test, "id", None) == "TYPE_CHECKING"
        for child in node.orelse if is_type_checking else ast.iter_child_nodes(node):  # type: ignore[attr-defined]
            yield from _iter_imports(child)
