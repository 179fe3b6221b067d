"""Normal forms of Python source, which are equal for files that differ only in ways that cannot change behaviour."""

import ast
from collections.abc import Sequence
from functools import lru_cache

_METRIC_PROTOCOL = frozenset({"build", "BETTER", "NEEDS", "ALSO", "DIGITS"})
"""Module-level names that are read from outside, and therefore are not interchangeable."""


@lru_cache(256)
def strip_comments(source: bytes) -> str:
    """Return ``source`` without comments, docstrings and formatting."""
    return ast.unparse(_parse_without_docstrings(source))


@lru_cache(256)
def normalize_identifiers(sources: Sequence[bytes]) -> str:
    """Return ``sources``, which import each other, in a form that is also invariant under renaming.

    Functions, classes, constants and local variables are numbered in order of appearance, and type annotations are
    removed. Attributes, keyword arguments and constructor signatures are kept: they are checkpoint keys and options.
    """
    modules = [_parse_without_docstrings(source) for source in sources]
    nodes = [node for module in modules for node in ast.walk(module)]
    fixed_names = {node.arg for node in nodes if isinstance(node, ast.keyword)} | _METRIC_PROTOCOL
    defined_names = dict.fromkeys(name for module in modules for name in _list_defined_names(module))
    global_names = [name for name in defined_names if name not in fixed_names]
    renames = {name: f"<global {index}>" for index, name in enumerate(global_names)}
    imported_names = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    for module in modules:
        for function in _list_functions(module):
            _normalize_function(function, {*fixed_names, *defined_names, *imported_names})
        _rename_globals(module, renames)
    return "\0".join(ast.unparse(module) for module in modules)


def _parse_without_docstrings(source: bytes) -> ast.Module:
    module = ast.parse(source)
    for node in ast.walk(module):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_no_op(statement)]
    return module


def _is_no_op(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or isinstance(statement, ast.Pass)


def _list_defined_names(module: ast.Module) -> list[str]:
    names = []
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.append(statement.name)
        elif isinstance(statement, ast.Assign):
            names += [target.id for target in statement.targets if isinstance(target, ast.Name)]
    return names


def _list_functions(module: ast.Module) -> list[ast.FunctionDef]:
    """Return the module's functions and methods, without nested functions."""
    members = [member for statement in module.body if isinstance(statement, ast.ClassDef) for member in statement.body]
    return [statement for statement in [*module.body, *members] if isinstance(statement, ast.FunctionDef)]


def _normalize_function(function: ast.FunctionDef, fixed_names: set[str | None]) -> None:
    nodes = list(ast.walk(function))
    parameters = [node for node in nodes if isinstance(node, ast.arg)]
    if function.name == "__init__":
        fixed_names = fixed_names | {parameter.arg for parameter in parameters}
        parameters = []
    variables = [node for node in nodes if isinstance(node, ast.Name)]
    bound_names = [parameter.arg for parameter in parameters]
    bound_names += [variable.id for variable in variables if isinstance(variable.ctx, ast.Store)]
    local_names = dict.fromkeys(name for name in bound_names if name not in fixed_names)
    renames = {name: f"<local {index}>" for index, name in enumerate(local_names)}
    function.returns = None
    for parameter in parameters:
        parameter.arg = renames.get(parameter.arg, parameter.arg)
        parameter.annotation = None
    for variable in variables:
        variable.id = renames.get(variable.id, variable.id)


def _rename_globals(module: ast.Module, renames: dict[str, str]) -> None:
    class_members = {
        id(target)
        for node in ast.walk(module)
        if isinstance(node, ast.ClassDef)
        for member in node.body
        for target in [*getattr(member, "targets", ()), getattr(member, "target", None)]
    }
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            statement.name = renames.get(statement.name, statement.name)
        elif isinstance(statement, ast.ImportFrom) and statement.level:
            for alias in statement.names:
                alias.name = renames.get(alias.name, alias.name)
            statement.names.sort(key=lambda alias: alias.name)
    for node in ast.walk(module):
        if isinstance(node, ast.Name) and id(node) not in class_members:
            node.id = renames.get(node.id, node.id)
