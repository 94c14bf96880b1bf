"""The decorator behind `Cache.memoize`."""

import contextlib
import functools
import hmac
import inspect
import itertools
import os
import pickle
import weakref
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, overload

from memtrade._call_digest import digest
from memtrade_protocol.errors import InvalidInput

if TYPE_CHECKING:
    from memtrade._cache import Cache

TAG_BYTES = 32
MAX_NAME_CHARACTERS = 100

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", covariant=True)
Removed = TypeVar("Removed", covariant=True)

_MISSING = object()
_serials: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_next_serial = itertools.count(1)


class Serializer(Protocol):
    def dumps(self, value: Any, /) -> bytes | str: ...
    def loads(self, data: bytes, /) -> Any: ...


class Memoized(Protocol[Arguments, Result, Removed]):
    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result: ...
    def invalidate(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Removed:
        """Forget the result for these arguments, and say whether there was one."""

    def __get__(
        self, instance: object, owner: type | None = None
    ) -> "Memoized[..., Result, Removed]": ...


class Signer:
    """Marks results as the decorator's own.

    The cache's seal proves only that this process stored a value. It may have done so with a
    plain `set`, of a key and bytes that came from a stranger, and those must never be unpickled.
    """

    def __init__(self) -> None:
        self._secret = os.urandom(32)

    def sign(self, key: str, data: bytes) -> bytes:
        return self._tag(key, data) + data

    def verify(self, key: str, stored: bytes) -> bytes | None:
        tag, data = stored[:TAG_BYTES], stored[TAG_BYTES:]
        return data if hmac.compare_digest(tag, self._tag(key, data)) else None

    def _tag(self, key: str, data: bytes) -> bytes:
        return hmac.digest(hmac.digest(self._secret, key.encode(), "sha256"), data, "sha256")


class Memoizer:
    def __init__(
        self,
        cache: "Cache",
        signer: Signer,
        ttl_seconds: float | None,
        identify: Callable[..., object] | None,
        serializer: Serializer | None,
    ) -> None:
        self._serializer: Serializer = serializer or pickle
        if cache.protection == "none" and self._serializer.loads is pickle.loads:
            raise InvalidInput(
                'memoize will not unpickle from a cache with protection="none"; '
                'use protection="integrity", or pass serializer=json'
            )
        if ttl_seconds is not None and not ttl_seconds > 0:
            raise InvalidInput(f"ttl must be above zero, or None for no expiry, not {ttl_seconds}")
        self._cache = cache
        self._signer = signer
        self._ttl_seconds = ttl_seconds
        self._identify = identify

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[Arguments, Coroutine[Any, Any, Result]]
    ) -> Memoized[Arguments, Coroutine[Any, Any, Result], Coroutine[Any, Any, bool]]: ...
    @overload
    def __call__(
        self, function: Callable[Arguments, Result]
    ) -> Memoized[Arguments, Result, bool]: ...
    def __call__(self, function: Callable[..., Any]) -> Any:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a generator cannot be memoized; return a list instead")
        wrap = self._wrap_async if inspect.iscoroutinefunction(function) else self._wrap
        wrapper, invalidate = wrap(function, self._key_maker(function))
        functools.update_wrapper(wrapper, function)
        wrapper.invalidate = invalidate
        return wrapper

    def _wrap(self, function: Callable[..., Any], key_of: Callable[..., str]) -> tuple[Any, Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            key = key_of(*args, **kwargs)
            if (result := self._load(key)) is _MISSING:
                result = function(*args, **kwargs)
                self._store(key, self._serializer.dumps(result))
            return result

        def invalidate(*args: Any, **kwargs: Any) -> bool:
            return self._cache.delete(key_of(*args, **kwargs))

        return call, invalidate

    def _wrap_async(
        self, function: Callable[..., Any], key_of: Callable[..., str]
    ) -> tuple[Any, Any]:
        dispatcher = self._cache._dispatcher

        async def call(*args: Any, **kwargs: Any) -> Any:
            key = key_of(*args, **kwargs)
            load = functools.partial(self._decode, key)
            result = await dispatcher.fetch_one(key, load, _MISSING)
            if result is _MISSING:
                result = await function(*args, **kwargs)
                # Serialized here, before another task can change the result.
                signed = self._sign(key, self._serializer.dumps(result))
                with contextlib.suppress(InvalidInput):  # Too large to cache.
                    await dispatcher.store([(key, signed)], self._ttl_seconds, None)
            return result

        async def invalidate(*args: Any, **kwargs: Any) -> bool:
            return await dispatcher.delete([key_of(*args, **kwargs)]) == 1

        return call, invalidate

    def _key_maker(self, function: Callable[..., Any]) -> Callable[..., str]:
        name = getattr(function, "__qualname__", type(function).__name__)[:MAX_NAME_CHARACTERS]
        # Closures and lambdas share their names, so a name alone does not identify a function.
        scope = [_serial(part) for part in (function, self._serializer, self._identify)]
        signature = _signature(function)

        def key_of(*args: Any, **kwargs: Any) -> str:
            if self._identify:
                call = self._identify(*args, **kwargs)
            else:
                bound = signature.bind(*args, **kwargs)
                # Leaving defaults out makes f(1) and f(1, b=2) one call, even with sentinels.
                call = {
                    parameter: value
                    for parameter, value in bound.arguments.items()
                    if not _is_default(value, signature.parameters[parameter].default)
                }
            return f"memoize:{name}:{digest((scope, call))}"

        return key_of

    def _load(self, key: str) -> Any:
        return self._decode(key, self._cache.get(key))

    def _decode(self, key: str, stored: bytes | None) -> Any:
        data = None if stored is None else self._signer.verify(key, stored)
        return _MISSING if data is None else self._serializer.loads(data)

    def _sign(self, key: str, data: bytes | str) -> bytes:
        return self._signer.sign(key, data.encode() if isinstance(data, str) else data)

    def _store(self, key: str, data: bytes | str) -> None:
        signed = self._sign(key, data)
        with contextlib.suppress(InvalidInput):  # A result too large to cache is still a result.
            self._cache.set(key, signed, self._ttl_seconds)


def _is_default(value: object, default: object) -> bool:
    if type(default) in (str, bytes, int) and type(value) is type(default):
        return value == default
    return value is default


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        # A decorator underneath may take other arguments than the function that it wraps.
        return inspect.signature(function, follow_wrapped=False)
    except ValueError:  # Some built-in functions have none.
        return inspect.signature(lambda *args, **kwargs: None)


def _serial(thing: object) -> int:
    """A number for as long as `thing` lives. Unlike its `id`, it is never given out again."""
    if thing is None:
        return 0
    try:
        return _serials.setdefault(thing, next(_next_serial))
    except TypeError:  # It cannot be hashed or weakly referenced.
        return next(_next_serial)
