"""Writes reference.md from the signatures and docstrings, which griffe extracts."""

import dataclasses
import pkgutil
from pathlib import Path

import griffe

import jaxrl

PAGE = Path(__file__).with_name("reference.md")
RESULT_CLASSES = (
    "evaluation.results.ExactEvaluation",
    "evaluation.results.SampledEvaluation",
    "training.best.Best",
    "results.batch_solution.BatchSolution",
    "results.belief_solution.BeliefSolution",
    "offline.model.EstimatedMDP",
    "results.held_out.HeldOut",
    "training.tabular_results.TabularRun",
    "exact.what_if.WhatIf",
    "experiments.results.Experiment",
    "agents.agent.Spaces",
    "agents.agent.Experience",
)
MODULE_MEMBERS = {
    "planning.pure": ("from_dense", "from_env", "solve", "Optimum"),
    "planning.bellman": ("Model", "action_values", "backup"),
    "training.loop": ("Job", "LoopState", "spaces_of", "begin", "iterate"),
}
# Members that other modules use, but users do not.
INTERNAL_MEMBERS = {
    *("apply_pessimism", "assemble", "best_mask", "best_setting", "choices", "environment"),
    *("evaluate_held_out", "fallback", "from_contents", "from_directory", "from_saved"),
    *("get_static_names", "is_sampled", "of", "remove_pessimism", "rows_per_step"),
    *("runs_as_one_kernel", "saved_kind", "summary", "to_contents", "to_json", "to_saved"),
    *("validate_parameter_names", "write_report"),
}


def format_call(name, function):
    """Return the function's signature, without annotations."""
    parts = []
    for parameter in function.parameters:
        kind = parameter.kind
        if kind is griffe.ParameterKind.keyword_only and "*" not in parts:
            parts.append("*")
        if kind is griffe.ParameterKind.var_keyword:
            parts.append(f"**{parameter.name}")
        elif parameter.name not in ("self", "cls"):
            parts.append(parameter.name + (f"={parameter.default}" if parameter.default else ""))
    return f"`{name}({', '.join(parts)})`"


def format_docstring(member):
    """Return the docstring as Markdown, with a list for each section."""
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    blocks = []
    for section in member.docstring.parse("google", **options) if member.docstring else ():
        kind = section.kind.value
        if kind == "text":
            blocks.append(section.value)
            continue
        lines = []
        for item in section.value if isinstance(section.value, list) else [section.value]:
            label = f"`{getattr(item, 'name', '')}`"
            label = {"returns": "Returns", "raises": f"Raises `{item.annotation}`"}.get(kind, label)
            lines.append(f"- {label}: {' '.join(item.description.split())}")
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def format_function(name, function):
    return f"### {name}\n\n{format_call(name, function)}\n\n{format_docstring(function)}"


def format_constructor(name, cls):
    """Return how a class is built. Dataclass defaults are read at run time, for inheritance."""
    runtime_class = pkgutil.resolve_name(cls.path)
    if issubclass(runtime_class, jaxrl.Agent):
        fields = dataclasses.fields(runtime_class)
        return f"`{name}({', '.join(f'{field.name}={field.default!r}' for field in fields)})`"
    names = getattr(runtime_class, "_fields", ())
    if dataclasses.is_dataclass(runtime_class):
        names = [field.name for field in dataclasses.fields(runtime_class)]
    if names:
        return f"Fields: {', '.join(f'`{name}`' for name in names if name[0] != '_')}."
    return format_call(name, cls["__init__"]) if "__init__" in cls.members else ""


def format_class(name, cls):
    blocks = [f"### {name}", format_docstring(cls), format_constructor(name, cls)]
    if name != "Agent" and issubclass(pkgutil.resolve_name(cls.path), jaxrl.Agent):
        return "\n\n".join(blocks)
    members = {}
    for base in (cls, *cls.mro()):
        if base is not cls and base.name in jaxrl.__all__:
            blocks.append(f"It also has the members of [`{base.name}`](#{base.name.lower()}).")
            break
        members |= {key: value for key, value in base.members.items() if key not in members}
    for key, member in members.items():
        if key in INTERNAL_MEMBERS or key.startswith(("_", "require_")):
            continue
        if member.is_function or "property" in member.labels:
            title = format_call(key, member) if member.is_function else f"`{key}`"
            blocks.append(f"{title}: {format_docstring(member)}".removesuffix(": "))
    return "\n\n".join(filter(None, blocks))


def format_member(name, member):
    return (format_class if member.is_class else format_function)(name, member)


def build_page():
    """Return the text of reference.md."""
    package = griffe.load("jaxrl", search_paths=[PAGE.parents[1]])
    sections = {"Functions": [], "Classes": [], "Agents": []}
    for name in sorted(jaxrl.__all__, key=str.lower):
        value = getattr(jaxrl, name)
        member = package[f"{value.__module__.removeprefix('jaxrl.')}.{name}"]
        title = "Functions"
        if member.is_class:
            title = "Agents" if issubclass(value, jaxrl.Agent) else "Classes"
        sections[title].append(format_member(name, member))
    sections["Results and other types"] = [
        format_class(path.rpartition(".")[2], package[path]) for path in RESULT_CLASSES
    ]
    for module, names in MODULE_MEMBERS.items():
        prefix = module.rpartition(".")[2]
        sections[f"`jaxrl.{module}`"] = [
            format_member(f"{prefix}.{name}", package[f"{module}.{name}"]) for name in names
        ]
    head = "# API reference\n\nEvery public name. `make reference` writes this page."
    parts = ("\n\n".join([f"## {title}", *entries]) for title, entries in sections.items())
    return "\n\n".join([head, *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build_page(), encoding="utf-8")
