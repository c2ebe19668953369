"""Copies a user's model, so that running the copy leaves the original alone.

`copy.deepcopy` would rebuild a model from its config, which many models lack, and it
shares functions with all that they close over. This walk needs no config. It copies
layers, losses, metrics, containers, random generators, bound methods and closures.
Classes, modules, tensors and the frameworks' own machinery are shared.
"""

import collections
import contextlib
import copy
import dis
import enum
import functools
import io
import numbers
import queue
import socket
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend.patches import unpatched_attributes
from keras_adamtype.backend.protocol import Variable
from keras_adamtype.diagnosis.backend import keras_copying
from keras_adamtype.diagnosis.backend.active import model_ops
from keras_adamtype.failsafe import NotApplicable

# A larger array is a table or the data, and is shared read-only.
_LARGEST_COPIED_ARRAY = 2**20  # bytes
_IMMUTABLE = (
    type(None),
    str,
    bytes,
    numbers.Number,
    np.generic,
    enum.Enum,
    range,
    type,
    types.ModuleType,
    keras.KerasTensor,
)
_CONTAINERS = collections.OrderedDict, dict, list, set, collections.deque
_RANDOM_GENERATORS = np.random.Generator, np.random.RandomState
# Using a copy of one of these would have effects outside the model, or hang.
_LIVE_RESOURCES = io.IOBase, queue.Queue, socket.socket, threading.Thread
_FRAMEWORKS = {
    "jax",
    "jaxlib",
    "keras_adamtype",
    "numpy",
    "tensorflow",
    "tensorflow_text",
    "torch",
}
_STATEFUL_STANDARD_MODULES = {"argparse", "collections", "itertools", "random", "types"}
_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


class CannotCopy(NotApplicable):
    """The user's code has reached for something of which the copy has none."""


class Copier:
    """Copies objects, each one once, so that the copies refer to one another.

    Args:
        owns_variables: Whether variables are copied too. If not, they are shared, and
            the copy may only run in a `keras.StatelessScope`.
        read_only: Variables that nothing will write to. Their copies may share memory.

    Attributes:
        variables: The copies of variables, and of any other tensors that can change.
        has_user_code: Whether it has met a class or a function that is not Keras'.
        refusal: The first error that a stand-in for an uncopied object has raised.
    """

    def __init__(
        self, owns_variables: bool = False, read_only: Iterable[Variable] = ()
    ) -> None:
        self.owns_variables = owns_variables
        self.variables: list[Variable] = []
        self.has_user_code = False
        self.refusal: CannotCopy | None = None
        self._read_only = {id(variable) for variable in read_only}
        # By id. Holding the original keeps its id from being used again.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def copy(self, original: Any) -> Any:
        """Return the copy of any object, or the object itself if it can be shared."""
        if isinstance(original, _IMMUTABLE):
            return original
        if known := self._copies.get(id(original)):
            return known[1]
        return self.remember(original, self._new_copy(original))

    def remember(self, original: Any, duplicate: Any) -> Any:
        """Record a copy before its parts are filled in, as they may refer back."""
        self._copies[id(original)] = original, duplicate
        return duplicate

    def pairs(self) -> list[tuple[Any, Any]]:
        """Return each original so far, with its copy."""
        return list(self._copies.values())

    def unavailable(self, description: str) -> Any:
        """Return a stand-in that raises `CannotCopy` at any use."""
        return _Unavailable(self, description)

    def copy_instance(self, original: Any, **given: Any) -> Any:
        """Copy an object by its attributes, apart from those that are `given`."""
        duplicate = self.remember(original, object.__new__(type(original)))
        self._copy_attributes(original, duplicate, given)
        return duplicate

    def _new_copy(self, original: Any) -> Any:
        """Copy an object that has not been met before, as its type requires."""
        if isinstance(original, _Unavailable):
            return self.unavailable(original.description)
        if isinstance(original, keras.Variable):
            return self._copy_variable(original)
        if isinstance(original, keras.Optimizer):
            return keras_copying.idle_optimizer(original, self)
        if keras_copying.is_keras_object(original):
            self.has_user_code |= _package_of(type(original)) != "keras"
            return keras_copying.copy_keras_object(original, self)
        if (duplicate := model_ops.copy_foreign(original, self)) is not NotImplemented:
            return duplicate
        match original:
            case np.ndarray():
                return self._copy_array(original)
            case tuple() | frozenset():
                return self._copy_immutable_container(original)
            case dict() | list() | set() | collections.deque():
                return self._copy_container(original)
            case types.FunctionType():
                return self._copy_function(original)
            case types.MethodType(__func__=function, __self__=owner):
                return types.MethodType(self.copy(function), self.copy(owner))
            case types.BuiltinMethodType(__self__=owner, __name__=name):
                duplicate = self.copy(owner)
                return original if duplicate is owner else getattr(duplicate, name)
            case functools.partial(func=function, args=args, keywords=keywords):
                return functools.partial(
                    self.copy(function), *self.copy(args), **self.copy(keywords)
                )
            case weakref.ref():
                target = original()
                return original if target is None else weakref.ref(self.copy(target))
        return self._copy_other_object(original)

    def _copy_variable(self, original: Variable) -> Variable:
        """Copy a Keras variable if the copy `owns_variables`. Otherwise share it."""
        if not self.owns_variables:
            return original
        duplicate = model_ops.copy_variable(
            original, self, id(original) in self._read_only
        )
        self.variables.append(duplicate)
        return duplicate

    def _copy_array(self, original: np.ndarray) -> np.ndarray:
        """Copy a small NumPy array. Return a read-only view of a large one."""
        if original.nbytes <= _LARGEST_COPIED_ARRAY:
            return original.copy()
        view = original.view()
        view.flags.writeable = False
        return view

    def _copy_immutable_container(self, original: Any) -> Any:
        """Copy a tuple or a frozenset, unless all of its items are shared."""
        items = [self.copy(item) for item in original]
        if all(new is old for new, old in zip(items, original, strict=True)):
            return original
        base: Any = tuple if isinstance(original, tuple) else frozenset
        return base.__new__(type(original), items)

    def _copy_container(self, original: Any) -> Any:
        """Copy a dict, list, set or deque.

        It is filled through its base class, as Keras' subclasses track what is added.
        """
        base: Any = next(each for each in _CONTAINERS if isinstance(original, each))
        duplicate = self.remember(original, base.__new__(type(original)))
        if isinstance(original, dict):
            for key, value in list(base.items(original)):
                base.__setitem__(duplicate, self.copy(key), self.copy(value))
        else:
            limit = [original.maxlen] if base is collections.deque else []
            base.__init__(duplicate, [*map(self.copy, list(original))], *limit)
        if type(original) is not base:
            self._copy_attributes(original, duplicate, {})
        return duplicate

    def _copy_other_object(self, original: Any) -> Any:
        """Share a library's object, copy any other, or else return a stand-in."""
        kind = type(original)
        package = _package_of(kind)
        if isinstance(original, _LIVE_RESOURCES):
            return self.unavailable(f"a {kind.__name__}")
        advances_when_used = isinstance(original, (Iterator, *_RANDOM_GENERATORS))
        is_standard = package in sys.stdlib_module_names - _STATEFUL_STANDARD_MODULES
        if (package in _FRAMEWORKS or is_standard) and not advances_when_used:
            return original
        self.has_user_code |= package != "keras"
        # A finalizer of the copy could release what the original still needs.
        if not hasattr(kind, "__del__"):
            if package not in _FRAMEWORKS and _is_copyable_by_attributes(kind):
                return self.copy_instance(original)
            if kind is types.SimpleNamespace:
                return types.SimpleNamespace(**self.copy(vars(original)))
            with contextlib.suppress(Exception):
                return copy.deepcopy(original)
        return self.unavailable(f"a {kind.__name__}")

    def _copy_attributes(
        self, original: Any, duplicate: Any, given: dict[str, Any]
    ) -> None:
        """Fill in a duplicate's slots and attributes. Those `given` are not copied."""
        kind = type(original)
        for slot in _slots(kind):
            with contextlib.suppress(AttributeError):  # The slot is empty.
                slot.__set__(duplicate, self.copy(slot.__get__(original)))
        if not hasattr(original, "__dict__"):
            return
        attributes = vars(duplicate)
        for name, value in unpatched_attributes(original).items():
            attributes[name] = given[name] if name in given else self.copy(value)
        # A method may reach the model through a global variable or a closure.
        for name, method in _user_methods(kind).items():
            if name not in attributes and (copied := self.copy(method)) is not method:
                attributes[name] = copied.__get__(duplicate, kind)

    def _copy_function(self, original: types.FunctionType) -> Any:
        """Give a function its own closure, defaults, and the globals that it names."""
        package = _package_of(original)
        code = original.__code__
        if package == "keras_adamtype":
            return original
        self.has_user_code |= package != "keras"
        names = _global_names(code) if _is_user_code(code) else frozenset()
        used = {k: x for k in names if (x := original.__globals__.get(k)) is not None}
        has_closure = bool(set(code.co_freevars) - {"__class__"})
        defaults = original.__defaults__ or ()
        keyword_defaults = original.__kwdefaults__ or {}
        values = [*used.values(), *defaults, *keyword_defaults.values()]
        is_pure = all(isinstance(value, _IMMUTABLE) for value in values)
        if is_pure and not has_closure and not (names and _assigns_a_global(code)):
            return original
        cells = tuple(types.CellType() for _ in code.co_freevars)
        namespace = dict(original.__globals__) if names else original.__globals__
        duplicate = types.FunctionType(code, namespace, original.__name__, None, cells)
        self.remember(
            original, functools.update_wrapper(duplicate, original, updated=())
        )
        del duplicate.__wrapped__  # type: ignore[attr-defined]
        vars(duplicate).update(self.copy(vars(original)))
        duplicate.__defaults__ = self.copy(original.__defaults__)
        duplicate.__kwdefaults__ = self.copy(original.__kwdefaults__)
        for cell, old in zip(cells, original.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                cell.cell_contents = self._copy_outer_value(old.cell_contents)
        for name, value in used.items():
            namespace[name] = self._copy_outer_value(value)
        return duplicate

    def _copy_outer_value(self, value: Any) -> Any:
        """Copy what a function reads from an outer scope."""
        # Keras resets such a metric through the `metrics` property, which no copy can
        # replace. `fit` resets it too, so sharing it does no harm.
        if isinstance(value, keras.Metric) and id(value) not in self._copies:
            return value
        return self.copy(value)


class _Unavailable:
    """Stands in for an object that could not be copied. Most are never used."""

    def __init__(self, copier: Copier, description: str) -> None:
        self._copier, self.description = copier, description

    def _refuse(self, *_: Any, **__: Any) -> Any:
        """Raise `CannotCopy`, and record it in case Keras wraps it in another error."""
        error = CannotCopy(f"it uses {self.description}, which cannot be copied")
        self._copier.refusal = self._copier.refusal or error
        raise error

    __call__ = __enter__ = __exit__ = __iter__ = __next__ = __len__ = _refuse
    __getitem__ = __setitem__ = __contains__ = _refuse

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            # Frameworks look for such marks on every attribute of a layer.
            raise AttributeError(name)
        return self._refuse()


def _package_of(class_or_function: Any) -> str:
    """Return the top-level package that defines a class or a function."""
    return str(class_or_function.__module__).partition(".")[0]


def _is_copyable_by_attributes(kind: type) -> bool:
    """Whether copying an instance's attributes copies all of it."""
    if kind.__getstate__ is not object.__getstate__ and _package_of(kind) != "keras":
        return False
    try:
        object.__new__(kind)
    except TypeError:
        return False
    return True


def _slots(kind: type) -> list[Any]:
    """Return the descriptors of a class's `__slots__`, inherited ones included."""
    owners = [
        base
        for base in kind.__mro__
        if "__slots__" in vars(base) or base is collections.defaultdict
    ]
    members = [member for base in owners for member in vars(base).values()]
    return [x for x in members if isinstance(x, types.MemberDescriptorType)]


def _is_user_code(code: types.CodeType) -> bool:
    """Whether code lies outside the libraries, whose globals never hold a model."""
    return not code.co_filename.startswith((*_LIBRARY_FOLDERS, "<frozen"))


def _user_methods(kind: type) -> dict[str, Any]:
    """Return the methods of a class that the user wrote, traced or not, by name."""
    methods: dict[str, Any] = {}
    for owner in reversed(kind.__mro__):
        if _package_of(owner) in ("builtins", "keras", *_FRAMEWORKS):
            methods = {k: x for k, x in methods.items() if k not in vars(owner)}
            continue
        for name, method in vars(owner).items():
            function = getattr(method, "python_function", method)
            is_function = isinstance(function, types.FunctionType)
            methods.pop(name, None)
            if is_function and not name.startswith("__"):
                methods[name] = method
    return methods


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield the bytecode of a function, and of the functions defined inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


@functools.lru_cache(1024)
def _global_names(code: types.CodeType) -> frozenset[str]:
    """Return the names of the globals that a function reads or writes."""
    return frozenset(x.argval for x in _instructions(code) if "_GLOBAL" in x.opname)


@functools.lru_cache(1024)
def _assigns_a_global(code: types.CodeType) -> bool:
    return any(each.opname == "STORE_GLOBAL" for each in _instructions(code))
