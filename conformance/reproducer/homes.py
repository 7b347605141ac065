"""Where a piece of the user's code lives, and how a fresh process gets at it."""

import ast
import importlib.metadata
import json
import re
import sys
import sysconfig
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from urllib.parse import urlparse
from urllib.request import url2pathname

_CHECKERS = ("conformance", "pytest")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# Statements that bind no name, but that definitions may depend on.
_SETUP = re.compile(
    r"sys\.path|os\.environ|torch\.(library|backends|set_default|ops\.load)"
    r"|[\w.]+\.(register_\w+|define|impl)\("
)


@lru_cache(maxsize=16)
def parsed(source: str | bytes) -> ast.Module:
    return ast.parse(source)


@cache
def _installed_roots() -> set[Path]:
    roots = {Path(sysconfig.get_path(each)).resolve() for each in ("stdlib", "platstdlib")}
    return roots | {Path(each).resolve() for each in sys.path if each.endswith("-packages")}


@cache
def _own_checkout() -> Path | None:
    """Where an editable install of this distribution keeps its catalogue."""
    for distribution in importlib.metadata.distributions(name="gradconform"):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            return Path(url2pathname(urlparse(origin["url"]).path)).resolve()
    return None


def is_installed(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    if not file:
        return module.__name__ in sys.builtin_module_names or "." in module.__name__
    return any(Path(file).resolve().is_relative_to(root) for root in _installed_roots())


def shown_path(path: Path) -> str:
    """Relative where it can be, so that a script works in any checkout."""
    here = Path.cwd().resolve()
    return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()


@dataclass
class Home:
    name: str  # to import it by
    root: Path | None = None  # what `sys.path` must hold
    file: Path | None = None  # set when importing it would run a script, or need the checker

    @classmethod
    def of(cls, module: ModuleType) -> "Home | None":
        name = module.__name__
        if name != "__main__" and is_installed(module):
            return cls(name)
        file = Path(vars(module).get("__file__") or "").resolve()
        if not file.is_file():
            return None
        parts = [*file.parent.parts, file.name.partition(".")[0]]
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        spec = vars(module).get("__spec__")
        words = (spec.name if spec and name == "__main__" else name).split(".")
        if parts[-len(words) :] != words or not all(each.isidentifier() for each in words):
            words = parts[-1:]
        home = cls(".".join(words), Path(*parts[: -len(words)]))
        if file.suffix == ".py" and (
            name == "__main__" or not words[-1].isidentifier() or _imports_checker(file)
        ):
            home.file = file
        elif words[0] == "reference_impls" and home.root == _own_checkout():
            home.root = None
        return home


def _imports_checker(file: Path) -> bool:
    """The catalogue imports declarations, which run no check."""
    if "reference_impls" in file.parts:
        return False
    return any(_checker_names(node) for node in _statements(parsed(file.read_bytes())))


def _statements(node: ast.AST) -> list[ast.AST]:
    """What runs when a module is imported, without the insides of its definitions."""
    inner = [] if isinstance(node, _DEFINITIONS) else list(ast.iter_child_nodes(node))
    return [node, *(each for child in inner for each in _statements(child))]


def _checker_names(node: ast.AST) -> set[str]:
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return set()
    return {
        (each.asname or each.name).partition(".")[0]
        for each in node.names
        if (getattr(node, "module", None) or each.name).partition(".")[0] in _CHECKERS
    }


def _bound(statement: ast.stmt) -> set[str]:
    """The names that a statement binds or alters."""
    names = set()
    for node in _statements(statement):
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            while isinstance(node, ast.Attribute | ast.Subscript):
                node = node.value
            names |= {node.id} if isinstance(node, ast.Name) else set()
    return names


def _used(statement: ast.stmt) -> set[str]:
    """The global names that a statement reads, now or when it is called."""
    code = compile(ast.Module([statement], []), "", "exec", dont_inherit=True)
    pending, names = [code], set()
    while pending:
        code = pending.pop()
        names |= set(code.co_names)
        pending += [each for each in code.co_consts if hasattr(each, "co_names")]
    return names & {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}


def openings(file: Path, name: str | None) -> list[str] | None:
    """How the statements start that `name` needs, besides imports and definitions.

    None if it cannot be had without running a check or the file's main part.
    """
    body = parsed(file.read_bytes()).body
    texts = [ast.unparse(each) for each in body]
    checkers = {
        word for each in body for node in _statements(each) for word in _checker_names(node)
    }
    binds = [_bound(each) for each in body]
    kept = {index for index, text in enumerate(texts) if _SETUP.match(text)}
    kept |= {i for i, each in enumerate(body) if "torch.library" in texts[i] and not name}
    needed = {name} if name else set()
    visited: set[int] = set()
    if name and not any(name in each for each in binds):
        return None
    while pending := ({i for i, each in enumerate(binds) if each & needed} | kept) - visited:
        visited |= pending
        for index in pending:
            is_main = isinstance(body[index], ast.If) and "__main__" in texts[index].split("\n")[0]
            if is_main or _used(body[index]) & checkers:
                return None
            needed |= _used(body[index])
    plain = (*_DEFINITIONS, ast.Import, ast.ImportFrom)
    others = [text for index, text in enumerate(texts) if index not in visited]
    starts = []
    for text in (texts[i] for i in sorted(visited) if not isinstance(body[i], plain)):
        start = re.match(r".*?(=|\(|$)", text, re.MULTILINE)[0]  # type: ignore[index]
        starts.append(text if any(each.startswith(start) for each in others) else start)
    return list(dict.fromkeys(starts))
