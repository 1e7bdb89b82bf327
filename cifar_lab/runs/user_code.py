"""The user's code in a run: finding it, knowing it by its syntax, keeping it, and importing it.

A run imports the very bytes that it records, so neither an edit while it runs nor a module that a
notebook imported earlier can make the record untrue.
"""

import ast
import builtins
import hashlib
import importlib
import inspect
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import resolve_name, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import psutil

from cifar_lab.errors import CifarLabError
from cifar_lab.files import reading, write_atomically

SCRIPT = "__main__"
PLATFORM = ("cifar_lab", "torch", "torchvision", "torchmetrics", "lightning")
"""Every run stands on these. Their versions are recorded, and set no runs apart."""
READ_BY = " (read by "  # as in `rates.json (read by net.py)`, a name among the digests
_INPUTS = re.compile(r"(?!.*site-packages).*\.(json|ya?ml|toml|txt|[ct]sv|np[yz]|pth?|ckpt|pkl)")
_NOT_THEIRS = ("importlib._", "cifar_lab.training.run", "cifar_lab.runs.identity", __name__)
_NEVER_RUN = re.compile(r"__name__ == '__main__'|(typing\.)?TYPE_CHECKING")
_IMPORTS_BY_TEXT = re.compile(rb"\b(import_module|__import__|instantiate(?=\())\b")
_PYTHONS_FOLDERS = (Path(sysconfig.get_path("stdlib")), Path(sys.base_prefix, "DLLs"))
_PLAIN = (bool, int, float, str, bytes, type(None))


@dataclass(frozen=True)
class Source:
    file: str
    """Below the folder that it is imported from, such as `nets/blocks.py`."""
    path: Path
    content: bytes
    is_copy: bool = False

    @classmethod
    def read(cls, file: str, path: Path, is_copy: bool = False) -> "Source":
        with reading(path):
            return cls(file, path, path.read_bytes(), is_copy)

    @property
    def digest(self) -> str:
        return _digest_of_source(self.content)

    @property
    def folder(self) -> Path:
        """The user's, below which the files that it reads are watched."""
        return Path.cwd() if self.is_copy else self.path.parents[self.file.count("/")]

    def is_behind(self, module: ModuleType) -> bool:
        """Whether an imported module is certain to have come from this code."""
        loader = getattr(module, "__loader__", None)
        if isinstance(loader, _Loader):
            return (loader.source.path, loader.source.digest) == (self.path, self.digest)
        is_same_file = Path(getattr(module, "__file__", None) or "").absolute() == self.path
        is_fixed = self.path.suffix != ".py"  # a compiled module cannot be imported twice
        return is_same_file and (
            is_fixed or self.path.stat().st_ctime < psutil.Process().create_time()
        )


@dataclass(eq=False)
class Code:
    sources: dict[str, Source] = field(default_factory=dict)
    """By the name of their module."""
    libraries: dict[str, str] = field(default_factory=dict)
    """The versions of the installed packages that the targets name."""
    scripted: dict[str, str] = field(default_factory=dict)
    """The digests of targets in a script or a notebook, which have no module to keep."""
    roots: list[str] = field(default_factory=list)
    """The targets that it was found from."""
    opened: dict[str, str] = field(default_factory=dict)
    """The digests of the files that it has read in its folder, but for those that are `named`."""
    named: list[Path] = field(default_factory=list)  # by a setting, so they count already
    _imported: dict[str, ModuleType] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.sources, self.libraries, self.scripted, self.roots)

    @classmethod
    def find(cls, targets: Iterable[str], known: "Code | None" = None) -> "Code":
        """What these import paths lead to, with helpers of helpers, and without importing it.

        Modules that are `known` are taken from there.
        """
        code, kept = cls(roots=list(targets)), known.sources if known else {}
        kept_packages = {name.partition(".")[0] for name in kept}
        waiting: list[str] = []
        importlib.invalidate_caches()
        for lookup in (_spec_of, _folder_of, _holds_installed):  # files may have come or gone
            lookup.cache_clear()
        for target in (root for root in code.roots if READ_BY not in root):
            top = re.split("[.:]", target)[0]
            if top == SCRIPT:
                code.scripted[target] = _digest_of_scripted(target, waiting)
            elif top not in kept_packages and (version := _library_version(top)):
                code.libraries[top] = version
            else:
                waiting.append(target.replace(":", "."))
        seen = set()
        while waiting:
            if (name := waiting.pop()) and name not in seen:
                seen.add(name)
                waiting.append(name.rpartition(".")[0])
                if source := kept.get(name) or _users_source(name):
                    code.sources[name] = source
                    waiting += _imports(name, source, kept)
        code.opened = code.inputs_among(code.roots) | (known.opened if known else {})
        return code

    @classmethod
    def kept(cls, folder: Path, files: Iterable[str]) -> "Code":
        """As much of these files as a run's copy holds."""
        inside = (f for f in files if re.fullmatch(r"(\w+/)*\w+(\.[\w-]+)+", f))
        found = (Source.read(f, folder / f, True) for f in inside if (folder / f).is_file())
        return cls({module_of(source.file): source for source in found})

    @property
    def digests(self) -> dict[str, str]:
        modules = {source.file: source.digest for source in self.sources.values()}
        return dict(sorted((modules | self.scripted | self.opened).items()))

    def inputs_among(self, names: Iterable[str]) -> dict[str, str]:
        """The present digests of those that are files which one of its modules reads."""
        found = {}
        for name in names:
            file, _, reader = name.partition(READ_BY)
            source = self.sources.get(module_of(reader))
            if source and (path := source.folder / file).is_file():
                found[name] = _IN_USE[-1].opened.get(name) or digest_of_file(path)
        return found

    def keep(self, folder: Path) -> None:
        for source in self.sources.values():
            write_atomically(folder / source.file, source.content)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Within the block, an import of one of these modules gives this code.

        A run's copy leaves no trace afterwards, as another run's may have the same names.
        """
        outer = _IN_USE[-1].sources
        if all(n in outer and outer[n].digest == s.digest for n, s in self.sources.items()):
            yield  # importing it again would give a second class of each name
            return
        has_copies = any(source.is_copy for source in self.sources.values())
        imported = (
            (s, sys.modules[name]) for name, s in self.sources.items() if name in sys.modules
        )
        others = {}
        if has_copies or any(s.path in _READERS or not s.is_behind(m) for s, m in imported):
            others = self._exchange(self._imported)
        _watch_files()
        _IN_USE.append(self)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            _IN_USE.pop()
            if has_copies or (others and len(_IN_USE) > 1):
                self._imported = self._exchange(others)

    def find_spec(self, name: str, *_where: Any, **_how: Any) -> ModuleSpec | None:
        if source := self.sources.get(name):
            loader = _Loader(name, source, self) if source.path.suffix == ".py" else None
            return spec_from_file_location(name, source.path, loader=loader)
        for inner, source in self.sources.items():  # a package without an __init__.py
            if source.is_copy and inner.startswith(f"{name}."):
                return ModuleSpec(name, None, is_package=True)
        return None

    def note_reading(self, path: Path, callers: list[str]) -> None:
        """`callers` are the modules on the stack, the innermost first."""
        name = next((c for c in callers if c in self.sources or c.startswith(_NOT_THEIRS)), "")
        is_named = any(map(path.resolve().is_relative_to, self.named))
        if (
            (source := self.sources.get(name))
            and not is_named
            and path.is_relative_to(source.folder)
        ):
            key = f"{path.relative_to(source.folder).as_posix()}{READ_BY}{source.file})"
            self.opened |= self.inputs_among({key} - self.opened.keys())
            _READERS.add(source.path)

    def _exchange(self, modules: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
        """Put these into sys.modules in place of all from our packages, and return those."""
        packages = {name.partition(".")[0] for name in self.sources}
        names = [name for name in sys.modules if name.partition(".")[0] in packages]
        taken = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(modules)
        return taken


_IN_USE: list[Code] = [Code()]
_READERS: set[Path] = set()  # modules that may hold what a file once said, so are imported afresh


class _Loader(SourceFileLoader):
    def __init__(self, name: str, source: Source, code: Code) -> None:
        super().__init__(name, str(source.path))
        self.source, self._code = source, code

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.source.content, self.path)

    def exec_module(self, module: ModuleType) -> None:
        def import_from_the_copy(*arguments: Any, **keywords: Any) -> ModuleType:
            with self._code.in_use():
                return builtins.__import__(*arguments, **keywords)

        if self.source.is_copy:  # its functions may import long after the model was loaded
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_from_the_copy}
        super().exec_module(module)


def module_of(file: str) -> str:
    return file.partition(".")[0].removesuffix("/__init__").replace("/", ".")


def digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def digest_of_file(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


@cache
def _watch_files() -> None:
    """Once, as Python cannot remove such a hook. What a Dataset reads counts as the data."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        is_reading = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_reading and len(_IN_USE) > 1 and _INPUTS.fullmatch(file := str(arguments[0])):
            frames = traceback.walk_stack(inspect.currentframe())
            callers = [str(frame.f_globals.get("__name__")) for frame, _ in frames][1:]
            for code in _IN_USE if "cifar_lab.data.load" not in callers else ():
                code.note_reading(Path(os.path.normpath(Path(file).absolute())), callers)

    sys.addaudithook(hook)


@cache
def _spec_of(name: str) -> ModuleSpec | None:
    """Where an import would find a module now. importlib's own search imports its packages."""
    package, _, last = name.rpartition(".")
    if package:
        folders = getattr(_spec_of(package), "submodule_search_locations", None)
        return PathFinder.find_spec(last, list(folders)) if folders else None
    finders = (finder for finder in sys.meta_path if not isinstance(finder, Code))
    found = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
    return found or getattr(sys.modules.get(name), "__spec__", None)


@cache
def _folder_of(top: str) -> Path | None:
    """The one from which a package or a single module is imported, unless it is Python's own."""
    spec = _spec_of(top) if top.isidentifier() and top not in (SCRIPT, *PLATFORM) else None
    if not (spec and (spec.has_location or spec.submodule_search_locations)):
        return None
    folder = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)]))).parent
    return None if folder in _PYTHONS_FOLDERS or folder.name == "lib-dynload" else folder


@cache
def _holds_installed(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))


def _library_version(top: str) -> str | None:
    if not ((folder := _folder_of(top)) and _holds_installed(folder)):
        return None
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(top)
    names = metadata.packages_distributions().get(top, ())  # slow, so it comes second
    return ", ".join(map(metadata.version, names)) or "unknown"


def _users_source(name: str) -> Source | None:
    folder = _folder_of(name.partition(".")[0])
    spec = _spec_of(name) if folder and not _holds_installed(folder) else None
    if not (spec and spec.origin and (path := Path(spec.origin).absolute()).is_file()):
        return None
    if isinstance(spec.loader, _Loader):  # a copy that is in use
        return spec.loader.source
    packages = name.split(".")[: None if spec.submodule_search_locations else -1]
    stem = "__init__" if spec.submodule_search_locations else name.rpartition(".")[2]
    return Source.read("/".join([*packages, stem + "".join(path.suffixes)]), path)


@cache
def _parsed(content: bytes) -> ast.Module | None:
    with suppress(SyntaxError, ValueError):  # importing it will say what is wrong
        return ast.parse(content)
    return None


@cache
def _digest_of_source(content: bytes) -> str:
    tree = _parsed(content)
    return digest_of(_syntax(tree) if tree else content)


def _syntax(node: Any) -> Any:
    """Without positions and docstrings, and without the empty fields that new Pythons add."""
    if isinstance(node, list):
        is_text = (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant) for n in node)
        return [_syntax(n) for n, skip in zip(node, is_text, strict=True) if not skip]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, _syntax(value)) for name, value in ast.iter_fields(node)]
    return type(node).__name__, [(name, v) for name, v in fields if v is not None and v != []]


def _imports(name: str, source: Source, kept: Iterable[str]) -> Iterator[str]:
    """The modules that it may import."""
    package = name if source.file.endswith("/__init__.py") else name.rpartition(".")[0]
    yield from _import_statements(source.content, package)
    if _IMPORTS_BY_TEXT.search(source.content):  # only what has happened tells which
        yield from kept
        for other, module in list(sys.modules.items()):
            file = inspect.getattr_static(module, "__file__", None)
            if isinstance(file, str) and file.startswith(str(source.folder)) and not source.is_copy:
                yield other


@cache
def _import_statements(content: bytes, package: str) -> tuple[str, ...]:
    """The names in them, also in those within functions."""
    names: list[str] = []
    nodes: list[Any] = list(filter(None, [_parsed(content)]))
    while nodes:
        node = nodes.pop()
        is_guard = isinstance(node, ast.If) and _NEVER_RUN.fullmatch(ast.unparse(node.test))
        nodes += node.orelse if is_guard else ast.iter_child_nodes(node)
        if isinstance(node, ast.Import):
            names += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = resolve_name("." * node.level + (node.module or ""), package)
                names += (f"{base}.{alias.name}" for alias in node.names)
    return tuple(names)


def _digest_of_scripted(target: str, modules: list[str]) -> str:
    """By its bytecode, and all in the script that it uses. It adds to `modules` what it imports."""
    script, seen = vars(sys.modules[SCRIPT]), set()

    def described(thing: Any) -> Any:
        if isinstance(thing, _PLAIN):
            return thing
        if isinstance(thing, tuple | list | dict):
            return list(map(described, thing.items() if isinstance(thing, dict) else thing))
        if isinstance(thing, partial):
            return described([thing.func, thing.args, thing.keywords])
        if hasattr(type(thing), "tolist") and getattr(thing, "nbytes", 0) <= 1_000_000:
            return described(thing.tolist())  # an array or a tensor that is no data set
        if id(thing) in seen:
            return None
        seen.add(id(thing))
        if isinstance(thing, CodeType):
            used = [script[name] for name in thing.co_names if name in script]
            owned = [getattr(u, "__dict__", {}) for u in used if not inspect.ismodule(u)]
            used += [values.get(name) for values in owned for name in thing.co_names]  # args.rate
            return thing.co_code, thing.co_names, described([*thing.co_consts, *used])
        thing = getattr(thing, "fget", None) or inspect.unwrap(thing)
        if isinstance(thing, ModuleType) or getattr(thing, "__module__", None) != SCRIPT:
            modules.append(getattr(thing, "__module__", None) or getattr(thing, "__name__", ""))
            return getattr(thing, "__name__", type(thing).__name__)
        if inspect.isfunction(thing):
            cells = inspect.getclosurevars(thing).nonlocals
            return described([thing.__code__, thing.__defaults__, thing.__kwdefaults__, cells])
        kind = thing if isinstance(thing, type) else type(thing)
        members = [v for k, v in vars(kind).items() if callable(v) or not k.startswith("__")]
        state = getattr(thing, "__dict__", None) if callable(thing) and thing is not kind else None
        return described([*kind.__bases__, *members, state])

    if (name := re.split("[.:]", f"{target}.")[1]) not in script:
        raise CifarLabError(f"There is no {target} here. Define it first, or move it to a module.")
    return digest_of(described(script[name]))
