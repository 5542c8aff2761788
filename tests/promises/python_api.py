"""What a package's `__all__` leads to, as a description of each name."""

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
import typing

_PACKAGES = "mixwell", "mixwell_kernels"
# Python writes these for a class, or only pickle, NumPy and scikit-learn call them.
_MACHINERY = re.compile(
    r"__(init|new|post_init|repr|str|eq|hash|replace|setattr|delattr|subclasshook|annotate\w*"
    r"|getnewargs|[gs]etstate|reduce|array_\w+|sklearn_\w+)__"
)


def describe(package):
    """A class that calls return but `__all__` leaves out is listed as `package.<Name>`."""
    found, names, classes = {}, {}, []

    def follow(annotation, module):
        for kind in _classes_in(annotation, module):
            if kind not in names:
                names[kind] = f"{package.__name__}.<{kind.__name__}>"
                classes.append(kind)

    exported = {f"{package.__name__}.{name}": getattr(package, name) for name in package.__all__}
    for name, value in exported.items():
        if inspect.isclass(value):
            names[value] = name
            classes.append(value)
    for name, value in exported.items():
        found[name] = "class" if inspect.isclass(value) else signature(value) if callable(value) else "value"
        if inspect.isfunction(value):
            follow(value.__annotations__.get("return"), value.__module__)
    for kind in classes:  # it grows as we go
        for member, (description, annotation, module) in _members(kind).items():
            if kind not in exported.values() and inspect.ismethod(getattr(kind, member, None)):
                continue  # a class method of a class that users cannot name
            found[f"{names[kind]}.{member}"] = description
            follow(annotation, module)
        for base in kind.__mro__[1:]:
            if base in exported.values() or _is_foreign_base(base, kind):
                found[f"{names[kind]} is a {base.__name__}"] = "base"
        if _has_public_constructor(kind, kind in exported.values()):
            found[f"{names[kind]}()"] = signature(kind)
    return found


def signature(function, bound=False):
    """Without annotations. A default that is not a literal is written as `...`."""
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    plain = [each.replace(annotation=each.empty, default=_literal(each.default)) for each in parameters]
    return str(inspect.Signature(plain)).replace("=Ellipsis", "=...")


def accepts_every_call(old, new):
    """Whether the signature `new` only adds optional parameters, or defaults, to `old`."""
    before, after = _parameters(old), _parameters(new)
    for name, (kind, place, default) in before.items():
        if name not in after or after[name][:2] != (kind, place) or default not in (None, after[name][2]):
            return False
    added = [after[name] for name in after.keys() - before.keys()]
    captures = "*" in before and any(place is not None for _, place, _ in added)  # takes what *args took
    return not captures and all(default is not None for _, _, default in added)


def _parameters(text):
    """Each one's kind, its place if it has one, and its default, or None."""
    arguments = ast.parse(f"def f{text}: ...").body[0].args
    placed = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(placed) - len(arguments.defaults)) + arguments.defaults
    found = {}
    for place, (each, default) in enumerate(zip(placed, defaults, strict=True)):
        kind = "either" if each in arguments.args else "positional"
        found[each.arg] = kind, place, default and ast.unparse(default)
    for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found[each.arg] = "keyword", None, default and ast.unparse(default)
    for name, present in ("*", arguments.vararg), ("**", arguments.kwarg):
        if present:
            found[name] = "rest", None, "()"
    return found


def _literal(default):
    known = default is inspect.Parameter.empty or isinstance(default, str | int | float | tuple | None)
    return default if known else ...


def _is_ours(kind):
    return kind.__module__.partition(".")[0] in _PACKAGES and ".v1." not in kind.__module__


def _is_foreign_base(base, kind):
    direct = any(base in each.__bases__ for each in kind.__mro__ if _is_ours(each))
    return direct and not _is_ours(base) and base.__name__ not in ("object", "ABC", "Generic")


def _has_public_constructor(kind, exported):
    """Handles come from a connection alone. A record's constructor gives the order of its fields."""
    if dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        return True
    if not exported or issubclass(kind, BaseException):
        return False
    return "transport" not in inspect.signature(kind).parameters


def _classes_in(annotation, module):
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        parts = [vars(sys.modules[module]).get(word) for word in re.findall(r"\w+", annotation)]
    else:
        parts = typing.get_args(annotation)
    found = [kind for part in parts for kind in _classes_in(part, module)]
    return [annotation] if inspect.isclass(annotation) and _is_ours(annotation) else found


def _members(kind):
    """Each one's description, its annotation, and the module in which that is written.

    A field, a property and an attribute that a method sets are all one to a reader.
    """
    found = {}
    for owner in filter(_is_ours, reversed(kind.__mro__)):
        module = owner.__module__
        for name in _assigned_to_self(owner):
            found.setdefault(name, ("attribute", None, module))
        for name, value in vars(owner).items():
            if isinstance(value, staticmethod | classmethod) or inspect.isfunction(value):
                method = getattr(owner, name)
                text = signature(method, bound=inspect.isfunction(value))
                described = "method" if name.startswith("__") else text  # Python passes these by position
                found[name] = described, method.__annotations__.get("return"), module
            elif not name.startswith("_"):
                getter = getattr(value, "fget", None) or getattr(value, "func", None)
                found[name] = "attribute", getattr(getter, "__annotations__", {}).get("return"), module
        for name, annotation in inspect.get_annotations(owner).items():
            found[name] = "attribute", annotation, module
    return {name: member for name, member in found.items() if _is_public(name)}


def _is_public(name):
    return not name.startswith("_") or (name.endswith("__") and not _MACHINERY.fullmatch(name))


def _assigned_to_self(kind):
    for method in filter(inspect.isfunction, vars(kind).values()):
        if inspect.unwrap(method).__code__.co_filename == inspect.getfile(kind):  # not a generated one
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
                stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if stored and getattr(node.value, "id", "") == "self" and not node.attr.startswith("_"):
                    yield node.attr
