"""The classes that a package exports, and the records that their methods and fields give back.

Annotations are not recorded, since each version of Python prints them in its own way.
"""

import dataclasses
import inspect
import typing
from inspect import Parameter

from pydantic import BaseModel

from tests.compatibility.surface import Surface

SPECIAL_METHODS = {
    f"__{name}__"
    for group in ("enter exit aenter aexit iter aiter", "len bool contains getitem setitem delitem")
    for name in [*group.split(), "buffer", "call"]
}
# The rest come from a method, so their constructors are private.
BUILT_BY_USERS = {"Client", "AsyncClient"}


def describe_sdk(exports: dict[str, type]) -> Surface:
    surface = Surface()
    waiting = list(exports.items())
    while waiting:
        name, kind = waiting.pop()
        if (name,) in surface:
            continue
        bases = [it.__name__ for it in kind.__mro__[1:] if issubclass(it, Exception)]
        surface.add(name, traits=[f"is {base}" for base in bases])
        for annotation in _add_members(surface, name, kind, exports):
            waiting += [(it.__name__, it) for it in _parts(annotation) if _is_record(it)]
    return surface


def _add_members(surface, name, kind, names):
    """Yields the annotations of what they give back."""
    for field, annotation in _fields(kind, names).items():
        surface.add(name, field, traits=["attribute"])
        yield annotation
    own = [it for it in reversed(kind.__mro__) if _package(it) == _package(kind)]
    for member, value in {key: it for base in own for key, it in vars(base).items()}.items():
        is_built = member == "__init__" and (name in BUILT_BY_USERS or issubclass(kind, Exception))
        if member.startswith("_") and member not in SPECIAL_METHODS and not is_built:
            continue
        if isinstance(value, property):
            surface.add(name, member, traits=["attribute"])
            yield _hints(value.fget, names).get("return")
        elif inspect.isfunction(value):
            hints = _hints(value, names)
            manner = "async" if inspect.iscoroutinefunction(value) else "method"
            surface.add(name, member, traits=[manner])
            if member not in SPECIAL_METHODS:  # Only Python calls those.
                _add_parameters(surface, (name, member), value, hints, names)
            yield hints.get("return")


def _add_parameters(surface, place, method, hints, names):
    for position, it in list(enumerate(inspect.signature(method).parameters.values()))[1:]:
        hint = hints.get(it.name)
        if it.kind is Parameter.VAR_KEYWORD and typing.get_origin(hint) is typing.Unpack:
            [options] = typing.get_args(hint)
            for option, kind in _hints(options, names).items():
                is_required = option in options.__required_keys__
                traits = ["by name", *_choices(kind)]
                surface.add(*place, option, traits=traits, is_required=is_required)
        elif it.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            surface.add(*place, "*" if it.kind is Parameter.VAR_POSITIONAL else "**")
        else:
            traits = _choices(hint)
            traits += ["by name"] * (it.kind is not Parameter.POSITIONAL_ONLY)
            traits += [f"position {position}"] * (it.kind is not Parameter.KEYWORD_ONLY)
            surface.add(*place, it.name, traits=traits, is_required=it.default is it.empty)


def _fields(kind, names):
    if issubclass(kind, Exception):
        fields = dict.fromkeys(vars(kind("a message")))
    elif issubclass(kind, BaseModel):
        fields = {name: field.annotation for name, field in kind.model_fields.items()}
    else:
        fields = _hints(kind, names)
    return {name: it for name, it in fields.items() if not name.startswith("_")}


def _hints(annotated, names):
    """Some names are imported only for type checkers. Those that are not exported are private."""
    try:
        return typing.get_type_hints(annotated, localns=names)
    except NameError as error:
        return _hints(annotated, {**names, error.name: object})


def _parts(annotation):
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)


def _choices(annotation):
    literals = [it for it in _parts(annotation) if typing.get_origin(it) is typing.Literal]
    return [repr(value) for literal in literals for value in typing.get_args(literal)]


def _is_record(kind):
    if typing.get_origin(kind) or not isinstance(kind, type):
        return False
    return issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


def _package(kind):
    return kind.__module__.partition(".")[0]
