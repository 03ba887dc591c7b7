"""Members of an environment's class that jaxrl would silently ignore."""

import difflib
import dis
import functools
import gc
import inspect
import itertools
import re
import sys
import weakref
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import jax
import numpy as np

from jaxrl.core.introspection.user_code import (
    get_instructions,
    is_builtin_class,
    is_installed_file,
    is_user_file,
)

# What other libraries call each member, after `_AFFIXES` are removed.
_SYNONYMS = {
    "discount": "gamma discount_factor discount_rate",
    "horizon": "time_horizon planning_horizon",
    "average": "average_reward",
    "max_steps": "max_episode_steps max_episode_length max_timesteps step_limit",
    "legal": "legal_actions valid valid_actions allowed allowed_actions feasible feasible_actions "
    "admissible available_actions action_mask legal_mask illegal",
    "post_decision": "post_decision_state afterstate",
    "observe": "obs observation",
    "terminal": "terminal_states terminated done absorbing",
    "final_values": "terminal_values terminal_reward final_reward salvage_value",
    "reward": "",
}
_AFFIXES = re.compile(r"^(is|get)_|_(fn|function)$")
_REMEDIES = {
    "terminal": "To end an episode, return terminated=True from outcomes or step",
    "final_values": "Pass it as an argument: solve(env, final_values=env.{name})",
    "reward": "Return the reward from outcomes or step",
}
_DERIVABLE_MEMBERS = ("discount", "horizon", "max_steps", "actions", "action_space")
# Data attributes of jaxrl's results, which callers read from objects other than the environment.
_RESULT_ATTRIBUTES = ("terminal", "terminated", "reward", "done")
# The instance attribute that lists the parameters passed by the user.
_EXPLICIT_NAMES = "_explicit_names"
_UNREAD_MEMBERS = weakref.WeakKeyDictionary[type, dict[tuple[str, str], str]]()
_DEPENDENCIES: weakref.WeakKeyDictionary[type, dict[str, set[str]]] = weakref.WeakKeyDictionary()


def record_class_body(cls: type) -> None:
    """Record which names each assignment in the class statement reads. Call during its creation."""
    bodies = (
        constant
        for frame in _iterate_frames()
        for constant in reversed(frame.f_code.co_consts)
        if isinstance(constant, CodeType)
        and constant.co_name == cls.__name__
        and constant.co_firstlineno <= frame.f_lineno
    )
    if is_builtin_class(cls) or (body := next(bodies, None)) is None:
        return
    dependencies: dict[str, set[str]] = {}
    names: set[str] = set()
    for instruction in get_instructions(body):
        if instruction.opname == "LOAD_NAME":
            names |= {instruction.argval, *dependencies.get(instruction.argval, ())}
        elif instruction.opname == "STORE_NAME":
            dependencies[instruction.argval] = names
            names = set()
    _DEPENDENCIES[cls] = dependencies


def track_explicit_members(cls: Any) -> None:
    """Make instances record their constructor's keywords, if a default derives from a parameter."""
    bodies = (_DEPENDENCIES.get(base, {}) for base in cls.__mro__)
    names = {
        name for body in bodies for member in _DERIVABLE_MEMBERS for name in body.get(member, ())
    }
    if not names & cls.__dataclass_fields__.keys():
        return
    initialise = cls.__init__

    @functools.wraps(initialise)
    def initialise_and_record(self: object, **params: object) -> None:
        initialise(self, **params)
        vars(self)[_EXPLICIT_NAMES] = frozenset(params)

    cls.__init__ = initialise_and_record


def copy_explicit_members(source: object, target: object, changed: Iterable[str]) -> None:
    """Correct the record of `target = source.replace(...)`, whose constructor got every field."""
    if _EXPLICIT_NAMES in vars(target):
        vars(target)[_EXPLICIT_NAMES] = frozenset(
            (*vars(source).get(_EXPLICIT_NAMES, ()), *changed)
        )


def require_members_read(env: Any, unused: Collection[str] = ()) -> None:
    """Raise an error if a member resembles one of jaxrl's but is never read, or is outdated.

    Members in `unused` may be outdated and, in the case of "final_values", unread.
    """
    cls = type(env)
    if is_builtin_class(cls):
        return
    _require_no_unread_members(cls, unused)
    # A copy that JAX unflattened has no record, so any of its fields may have been passed.
    explicit = vars(env).get(_EXPLICIT_NAMES, cls.__dataclass_fields__)
    for member in _DERIVABLE_MEMBERS:
        if member in unused or member in explicit:
            continue
        owner = next((base for base in cls.__mro__ if member in vars(base)), cls)
        for name in _DEPENDENCIES.get(owner, {}).get(member, ()):
            is_parameter = name in cls.__dataclass_fields__ and name in vars(owner)
            if is_parameter and _is_outdated(env, owner, member, name):
                remedy = "Make it a property"
                if member in cls.__dataclass_fields__:
                    remedy = f"Pass {member}=... to {cls.__name__} too"
                raise ValueError(
                    f"{owner.__name__}.{member} was computed once, from the default of {name}, so "
                    f"it ignores {name}={getattr(env, name)!r}. {remedy}."
                )


def _is_outdated(env: Any, owner: type, member: str, parameter: str) -> bool:
    values = getattr(env, member), getattr(env, parameter)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        return False
    defaults = getattr(owner, member), getattr(owner, parameter)
    # A parameter may have been rounded to float32 on its way to a device.
    is_real = all(isinstance(x, float | jax.Array | np.number) for x in (values[1], defaults[1]))
    is_default = np.allclose if is_real else np.array_equal
    tolerances = (1e-7, 0) if is_real else ()
    return values[0] == defaults[0] and not is_default(values[1], defaults[1], *tolerances)


def _require_no_unread_members(env_class: type, unused: Collection[str]) -> None:
    if (unread := _UNREAD_MEMBERS.get(env_class)) is None:
        unread = _find_unread_members(env_class)
        _UNREAD_MEMBERS[env_class] = unread
    for (owner, name), member in list(unread.items()):
        # A name like `final_values` is valid if another call passes it as that argument.
        if member == "final_values" and member in unused:
            continue
        if not _is_read_by_caller(env_class, name):
            remedy = _REMEDIES.get(member, f"Rename it to {member}").format(name=name)
            raise TypeError(
                f"{owner}.{name} is never read, so it has no effect. {remedy}. "
                "If it serves another purpose, start its name with an underscore."
            )
        unread.pop((owner, name), None)


def _find_unread_members(env_class: type) -> dict[tuple[str, str], str]:
    """Map the class name and name of each attribute that no method reads to the similar member."""
    classes = env_class.__mro__[:-1]
    user_classes = [cls for cls in classes if not is_builtin_class(cls)]
    known = {name for cls in classes if cls not in user_classes for name in vars(cls)}
    unread = {}
    for index, cls in enumerate(user_classes):
        for name in sorted(vars(cls).keys() - known - {"average"}):
            member = _find_similar_member(name)
            member = "legal_actions" if member == "legal" and member not in known else member
            # It is not a misspelling if this class or a subclass also defines the correct name.
            is_defined = member not in _REMEDIES and any(
                member in vars(subclass) for subclass in user_classes[: index + 1]
            )
            if member is not None and not is_defined and name not in _find_read_names(user_classes):
                unread[cls.__name__, name] = member
    return unread


def _is_read_by_caller(env_class: type, name: str) -> bool:
    """Whether a calling frame reads the attribute `name` of what may be the environment."""
    for frame in _iterate_frames():
        filename = frame.f_code.co_filename
        if not is_user_file(filename) or is_installed_file(filename):
            continue
        variables = {**frame.f_globals, **frame.f_locals}
        top_level_count = len(get_instructions(frame.f_code))
        instructions = _iterate_instructions(frame.f_code, include_classes=False)
        for index, (previous, load) in enumerate(itertools.pairwise(instructions), 1):
            if load.opname != "LOAD_ATTR" or load.argval != name:
                continue
            receiver = variables.get(_get_loaded_variable(previous))
            if isinstance(receiver, env_class) or (
                isinstance(receiver, type) and receiver in env_class.__mro__
            ):
                return True
            # A nested function's variable may only share its name with one of the frame's.
            is_resolved = receiver is not None and (
                index < top_level_count or previous.opname == "LOAD_GLOBAL"
            )
            # A variable that holds another environment may be reassigned to this one.
            is_other_object = is_resolved and not hasattr(type(receiver), "action_space")
            is_method_call = bool((load.arg or 0) & 1)
            if not is_other_object and (is_method_call or name not in _RESULT_ATTRIBUTES):
                return True
    return False


def _get_loaded_variable(instruction: dis.Instruction) -> str:
    """Return the name of the variable that `instruction` pushes last, or an empty string."""
    if not re.search("LOAD_(FAST|DEREF|GLOBAL|NAME)", instruction.opname):
        return ""
    names = instruction.argval
    return str(names[-1] if isinstance(names, tuple) else names)


@functools.cache
def _find_similar_member(name: str) -> str | None:
    members = {word: key for key, words in _SYNONYMS.items() for word in (key, *words.split())}
    stem = _AFFIXES.sub("", name.lower())
    # Short names are close to too many unrelated words.
    matches = difflib.get_close_matches(stem, members, 1, 0.88 if len(stem) > 5 else 1)
    return members[matches[0]] if matches and not name.startswith("_") else None


def _find_read_names(classes: list[type]) -> set[str]:
    """The attributes read by the classes, and by the functions that they use."""
    names: set[str] = set()
    for cls in classes:
        names.update(*_DEPENDENCIES.get(cls, {}).values())
    # Generated methods, such as a dataclass's `__init__`, name every field.
    pending = [value for cls in classes for name, value in vars(cls).items() if name != "__init__"]
    visited = {}
    while pending:
        value = pending.pop()
        if id(value) in visited:
            continue
        visited[id(value)] = value
        if inspect.isfunction(value) and is_user_file(value.__code__.co_filename):
            for load in _iterate_instructions(value.__code__):
                if load.opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR", "LOAD_CONST"):
                    names.add(str(load.argval))
                elif load.opname == "LOAD_GLOBAL":
                    pending.append(value.__globals__.get(load.argval))
            pending.extend(gc.get_referents(*value.__closure__ or ()))
        elif _is_user_namespace(value) and not hasattr(value, "__dataclass_fields__"):
            pending.extend(vars(value).values())
        if callable(value) or inspect.ismethoddescriptor(value) or isinstance(value, property):
            pending.extend(getattr(value, name, None) for name in ("__wrapped__", "fget", "func"))
    return names


def _is_user_namespace(value: Any) -> bool:
    if not (inspect.ismodule(value) or inspect.isclass(value)):
        return False
    filename = getattr(inspect.getmodule(value), "__file__", None)
    return filename is not None and is_user_file(filename) and not is_installed_file(filename)


def _iterate_instructions(
    code: CodeType, include_classes: bool = True
) -> Iterator[dis.Instruction]:
    yield from get_instructions(code)
    for nested in code.co_consts:
        if inspect.iscode(nested) and (include_classes or nested.co_flags & inspect.CO_OPTIMIZED):
            yield from _iterate_instructions(nested, include_classes)


def _iterate_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back
