"""Names a call by its arguments: the same for equal ones, and different for any others."""

import dataclasses
import enum
import hashlib
import io
import pickle
import types

_NAMED_BY_IMPORT = (enum.Enum, type, types.FunctionType, types.NoneType)


def digest(arguments: object) -> str:
    try:
        return hashlib.sha256(_encode(arguments)).hexdigest()
    except RecursionError:
        raise _unusable(arguments, "contains itself") from None


def _encode(value: object) -> bytes:
    """The type and the length come first, so 1 is not True and ("a", "b") is not ("ab",)."""
    kind = type(value)
    content = _content(value)
    return b"%s.%s:%d:%s" % (
        kind.__module__.encode(),
        kind.__qualname__.encode(),
        len(content),
        content,
    )


def _content(value: object) -> bytes:
    # Exact types only: a subclass may carry state of its own, which pickle sees.
    if type(value) is str:
        return value.encode(errors="surrogatepass")
    if type(value) is bytes:
        return value
    if type(value) is int:
        return b"%x" % value
    if type(value) is tuple or type(value) is list:
        return b"".join(map(_encode, value))
    if type(value) is set or type(value) is frozenset:
        return b"".join(sorted(map(_encode, value)))
    if type(value) is dict:
        return b"".join(sorted(map(_encode, value.items())))
    if type(value).__eq__ is object.__eq__ and not isinstance(value, _NAMED_BY_IMPORT):
        raise _unusable(value, "is compared by identity")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _encode(fields | getattr(value, "__dict__", {}))
    return _pickled(value)


def _pickled(value: object) -> bytes:
    """These bytes are only hashed, never loaded."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, protocol=5)
    pickler.fast = True  # Without its memo, the output does not depend on which parts are shared.
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
        raise _unusable(value, "cannot be pickled") from error
    return buffer.getvalue()


def _unusable(value: object, reason: str) -> TypeError:
    return TypeError(
        f"an argument of type {type(value).__qualname__} {reason}, so it cannot name a cached "
        "call; give memoize a key= function that returns what identifies the call"
    )
