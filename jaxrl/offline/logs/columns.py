"""Matches a log's columns to roles, such as state and reward, by their names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxrl.runtime.validation import require_known

# A column name, several names, or False for no column.
type ColumnSpec = str | Sequence[str] | bool
# The columns that the caller named, by role.
type RoleSpecs = Mapping[str, ColumnSpec]

# The names of each role, as `normalize_column_name` spells them, in order of precedence.
_ALIASES = {
    "state": "state s st obs observation currentstate fromstate from states observations",
    "action": "action a at act decision actions",
    "next_state": "nextstate sp sprime s2 st1 ns next snext nexts statenext stateprime newstate "
    "nextobs obsnext nextobservation tostate to successor nextstates nextobservations",
    "reward": "reward r rt rew payoff rewards",
    "done": "terminated isterminated terminations terminal isterminal done isdone ended dones "
    "terminals",
    "truncated": "truncated istruncated truncations timelimittruncated timeout cutoff timeouts",
    "count": "count counts frequency freq tally times n",
    "episode": "episode episodeid ep trajectory trajectoryid traj trajid game gameid session "
    "sessionid trial run",
    "order": "step timestep t order stepid turn period time timestamp datetime date",
}
ROLES = tuple(_ALIASES)
# Precedence resolves several matches for these roles. For the others, that is an error.
_ROLES_WITH_PRECEDENCE = ("done", "truncated", "episode", "order")
_MULTI_COLUMN_ROLES = ("state", "next_state", "action", "episode")
_LAGGED = r"\b(prev|previous|prior|preceding|last|lag|lagged|old)(action|reward|state|\d)?\b"
# Entities that have separate episodes, as `split_words` spells them.
ENTITY_PATTERN = (
    r"(user|customer|client|learner|student|patient|subject|participant|account|member|visitor"
    r"|person|seed|worker|env)( ?(id|name|number|no))?"
)
_COST = r"(?i)(\b|_)(cost[eio]?s?|custos?|co[uû]ts?|\w*kosten)(\b|_)"
_DATE = r"(?i)(\b|_)(date|datum|timestamp)(\b|_)"
_STATE_FIELD = re.compile(r"(?:state|obs|s)[\W_]+(.+)", re.IGNORECASE)
_PREFIXED_FIELD = re.compile(r"(?:state|obs|s|action)[\W_]+([^\W\d].*)", re.IGNORECASE)


class Columns(NamedTuple):
    """The assignment of a log's columns to roles.

    Attributes:
        names: The names of all columns.
        roles: The positions of each role's columns. A state, action or episode may have several.
        is_cost: Whether the reward column is negated.
        explicit_roles: The roles that the caller named or disabled, which are not checked.
        ignored_positions: The positions of the columns in `ignore`.
    """

    names: Sequence[str]
    roles: dict[str, list[int]]
    is_cost: bool
    explicit_roles: frozenset[str]
    ignored_positions: frozenset[int]

    def get_name(self, role: str) -> str:
        """Return the name of the role's column. Several names are joined by " + "."""
        return " + ".join(self.names[position] for position in self.roles[role])

    def is_inferred(self, role: str) -> bool:
        """Return whether the role has a column that the caller did not name."""
        return role in self.roles and role not in self.explicit_roles

    @property
    def has_explicit_episodes(self) -> bool:
        """Whether the episode column's name rules out several episodes for each value."""
        if "episode" not in self.roles:
            return False
        return normalize_column_name(self.get_name("episode")).startswith(("ep", "traj"))

    @property
    def has_inferred_date(self) -> bool:
        """Whether the order was matched only by a word in its name, as in "signup date"."""
        if not self.is_inferred("order"):
            return False
        return normalize_column_name(self.get_name("order")) not in _ALIASES["order"].split()

    @property
    def done_includes_truncation(self) -> bool:
        """Whether the flag is named done, which in older logs also marks a time limit."""
        return "done" in self.roles and "done" in normalize_column_name(self.get_name("done"))

    def get_field_names(self, role: str) -> list[str]:
        """Return the role's column names without prefixes such as "state_"."""
        names = [self.names[position] for position in self.roles.get(role, [])]
        return [match[1] if (match := _PREFIXED_FIELD.fullmatch(name)) else name for name in names]

    @property
    def unused_positions(self) -> list[int]:
        """The named columns that have no role and are not ignored."""
        used = self.ignored_positions.union(*self.roles.values())
        return [
            position for position, name in enumerate(self.names) if name and position not in used
        ]

    def __str__(self) -> str:
        parts = []
        for role in filter(self.roles.__contains__, ROLES):
            name = self.get_name(role)
            is_role_name = normalize_column_name(name) == normalize_column_name(role)
            sign = "-" if self.is_cost and role == "reward" else ""
            parts.append(role if is_role_name and not sign else f"{role}={sign}{name}")
        positions = sorted(self.ignored_positions.union(self.unused_positions))
        unused = [self.names[position] for position in positions]
        return ", ".join(parts) + (f"; not used: {', '.join(unused)}" if unused else "")


def normalize_column_name(name: str) -> str:
    """Fold the case of a name and remove its spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold().replace("'", "prime"))


def split_words(name: str) -> str:
    """Convert a name in snake case or camel case to lower-case words, separated by spaces."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().casefold()


def score_header(names: Sequence[str], role_specs: RoleSpecs) -> int:
    """Count the distinct `names` that are recognised as the name of a role."""
    known = {alias for aliases in _ALIASES.values() for alias in aliases.split()}
    for spec in role_specs.values():
        known.update(map(normalize_column_name, _list_names(spec)))
    normalized = set(map(normalize_column_name, filter(None, names)))
    return sum(name in known or name.startswith(("next", "state")) for name in normalized)


def match_columns(names: Sequence[str], role_specs: RoleSpecs, ignore: Sequence[str]) -> Columns:
    """Assign columns to roles: first as the caller specified, and then by their names.

    Args:
        names: The names of the log's columns.
        role_specs: The columns that the caller named. A reward may have the prefix "-" or "+".
        ignore: The names of the columns that must have no role.

    Returns:
        The assignment. A role without a column is absent from its `roles`.

    Raises:
        ValueError: If a name is unknown or ambiguous, or a required role has no column.
    """
    ignored = frozenset(
        position for name in ignore for position in _find_positions(name, names, "ignored")
    )
    reward = role_specs.get("reward")
    sign = reward[0] if isinstance(reward, str) and reward not in names and reward else ""
    if sign in ("-", "+"):
        role_specs = {**role_specs, "reward": str(reward)[1:]}
    elif isinstance(reward, str) and re.search(_COST, reward):
        raise ValueError(
            f"Rewards are maximised. Write '-{reward}' for a cost, or else '+{reward}'."
        )
    matcher = _RoleMatcher(names, role_specs, ignored)
    matcher.match_aliases()
    matcher.match_fields()
    matcher.match_date()
    if not matcher.roles["next_state"] and "count" not in role_specs:
        matcher.roles.pop("count", None)
    matcher.match_identifier()
    roles = {role: positions for role, positions in matcher.roles.items() if positions}
    columns = Columns(names, roles, sign == "-", frozenset(role_specs), ignored)
    _validate_required_roles(columns)
    _reject_lagged_columns(columns)
    if "count" in roles or ("next_state" in roles and "episode" not in roles):
        for role in {"order", "episode"} - role_specs.keys():
            roles.pop(role, None)
    return columns


class _RoleMatcher:
    """Fills `roles` in stages. An empty list means that the role has no column."""

    def __init__(self, names: Sequence[str], role_specs: RoleSpecs, ignored: frozenset[int]):
        self._names = names
        self._normalized_names = list(map(normalize_column_name, names))
        self._ignored = ignored
        self.roles = {
            role: [_find_unique_position(name, names, role) for name in _list_names(spec)]
            for role, spec in role_specs.items()
        }
        for role, positions in self.roles.items():
            if len(positions) > 1 and role not in _MULTI_COLUMN_ROLES:
                raise ValueError(f"{role} takes one column, not {len(positions)}.")
            if conflicts := [names[position] for position in positions if position in ignored]:
                raise ValueError(
                    f"The column {conflicts[0]!r} is both ignored and named as the {role}."
                )

    def match_aliases(self) -> None:
        """Match the columns whose whole name is an alias of a role."""
        roles = self.roles
        prefixes = ("prev", "previous", "old", "last")
        previous_states = self._find_unassigned(f"{prefix}state" for prefix in prefixes)
        has_state_role = {"state", "next_state"} & roles.keys()
        if previous_states and not has_state_role and not self._find_unassigned(["nextstate"]):
            roles["state"] = previous_states[:1]
            roles["next_state"] = self._find_unassigned(["state"])[:1]
        for role in ROLES:
            if role in roles or not (positions := self._find_unassigned(_ALIASES[role].split())):
                continue
            if len(positions) > 1 and self._is_ambiguous(role, *positions[:2]):
                both = " and ".join(repr(self._names[position]) for position in positions[:2])
                raise ValueError(f"Both {both} could be the {role} column. Name one, with {role}=.")
            roles[role] = positions[:1]

    def match_fields(self) -> None:
        """Match states and actions that span columns, such as "stock" beside "next stock"."""
        roles = self.roles
        if "state" not in roles:
            roles["state"] = sorted(
                position
                for position in self._list_unassigned()
                if not self._normalized_names[position].endswith("next")
                and (_STATE_FIELD.fullmatch(self._names[position]) or self._find_next(position))
            )
        if "next_state" not in roles:
            roles["next_state"] = [
                next_position
                for position in roles["state"]
                for next_position in self._find_next(position)
            ]
        if "action" not in roles:
            roles["action"] = [
                position
                for position, name in enumerate(self._names)
                if re.match(r"(?i)action[\W_]", name) and position not in self._ignored
            ]

    def match_date(self) -> None:
        """In a log of steps, match the only column that is named as a date to the order."""
        if not self.roles["next_state"] and "order" not in self.roles:
            dates = [
                position
                for position in self._list_unassigned()
                if re.search(_DATE, self._names[position])
            ]
            self.roles["order"] = dates if len(dates) == 1 else []

    def match_identifier(self) -> None:
        """Match the only column whose name ends in "id" to the episode."""
        roles = self.roles
        words = {
            position: split_words(self._names[position])
            for position in self._list_unassigned()
            if self._normalized_names[position].endswith("id")
        }
        # A separate word "id" takes precedence over a name such as "paid".
        ids = [position for position in words if words[position].split()[-1] == "id"] or list(words)
        if len(ids) > 1 and not roles["next_state"] and "done" not in roles:
            ids = [position for position in ids if re.fullmatch(ENTITY_PATTERN, words[position])]
        if "episode" in roles or len(ids) != 1:
            return
        # In a log of transitions, the id may identify rows, unless they also have an order.
        is_numbered = roles.get("order") and self._normalized_names[ids[0]] != "id"
        if not roles["next_state"] or is_numbered:
            roles["episode"] = ids

    def _is_ambiguous(self, role: str, first_position: int, second_position: int) -> bool:
        first = self._normalized_names[first_position]
        second = self._normalized_names[second_position]
        is_tie = first == second or (first, second) == ("time", "date")
        return role not in _ROLES_WITH_PRECEDENCE or is_tie

    def _find_unassigned(self, aliases: Iterable[str]) -> list[int]:
        """Return the positions of the columns without a role, in the order of `aliases`."""
        assigned = self._ignored.union(*self.roles.values())
        return [
            position
            for alias in aliases
            for position, name in enumerate(self._normalized_names)
            if name == alias and position not in assigned
        ]

    def _list_unassigned(self) -> list[int]:
        return self._find_unassigned(dict.fromkeys(self._normalized_names))

    def _find_next(self, position: int) -> list[int]:
        """Return the position of the column with this column's next value, if there is one."""
        name = self._normalized_names[position]
        aliases = [f"next{name}", f"{name}next", f"{name}prime", f"new{name}"]
        if match := _STATE_FIELD.fullmatch(self._names[position]):
            field = normalize_column_name(match[1])
            aliases += [prefix + field for prefix in ("next", "sp", "nextstate")]
        return self._find_unassigned(aliases)[:1]


def _validate_required_roles(columns: Columns) -> None:
    """Raise if a role has no column, although the log may have one under an unknown name."""
    roles = columns.roles
    header = ", ".join(map(repr, filter(None, columns.names)))
    lacks_action = "action" not in roles and "action" not in columns.explicit_roles
    if "state" not in roles or (lacks_action and columns.unused_positions):
        role = "action" if "state" in roles else "state"
        raise ValueError(f"No {role} column is among {header}. Name it, with {role}=.")
    if "next_state" in roles:
        if len(roles["next_state"]) != len(roles["state"]):
            raise ValueError(
                f"The state has {len(roles['state'])} columns and the next state has "
                f"{len(roles['next_state'])}. Name them, with state= and next_state=."
            )
    elif "count" in roles:
        raise ValueError("Counts need a next_state column. Name it, with next_state=.")
    elif not ({"episode", "done"} & roles.keys() or "episode" in columns.explicit_roles):
        raise ValueError(
            f"No next_state column and no episode column is among {header}. Name either one, or "
            "set episode=False if the rows are the steps of one long episode."
        )


def _reject_lagged_columns(columns: Columns) -> None:
    """Raise if the action or the reward is named as belonging to an earlier row than the state."""

    def find_lagged_names(role: str) -> list[str]:
        names = (columns.names[position] for position in columns.roles.get(role, ()))
        return [name for name in names if re.search(_LAGGED, split_words(name))]

    if "next_state" in columns.roles and find_lagged_names("state"):
        return
    for role in ("action", "reward"):
        if lagged := find_lagged_names(role):
            raise ValueError(
                f"The {role} column {lagged[0]!r} is named as if it led to its row's state, but a "
                f"row's {role} must follow its state. Shift the column up by one row within each "
                "episode if it is lagged, and rename it."
            )


def _list_names(spec: ColumnSpec) -> list[str]:
    if spec is False:
        return []
    return list(map(str, spec)) if isinstance(spec, list | tuple) else [str(spec)]


def _find_positions(name: str, names: Sequence[str], role: str) -> list[int]:
    """Find the exact matches of `name` or, if there are none, the normalised matches."""
    positions = [position for position, candidate in enumerate(names) if candidate == name] or [
        position
        for position, candidate in enumerate(names)
        if normalize_column_name(candidate) == normalize_column_name(name)
    ]
    if not positions:
        require_known(name, names, f"{role} column")
    return positions


def _find_unique_position(name: str, names: Sequence[str], role: str) -> int:
    positions = _find_positions(name, names, role)
    if len(positions) > 1:
        raise ValueError(f"{len(positions)} columns are named {name!r}. Rename all but one.")
    return positions[0]
