"""From what the user named to lm-eval's tasks. What cannot be scored is refused before any data is fetched."""

import os
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from workbench.errors import WorkbenchError
from workbench.paths import user_path

Config = dict[str, Any]


def find_tasks(words: Sequence[str]) -> tuple[Any, list[str]]:
    """A `TaskManager`, and what it is to load."""
    local: dict[str, Config] = {}
    names, folders = [], []
    for word in words:
        path = user_path(word)
        if os.sep in word or path.suffix in (".yaml", ".yml") or any(path.glob("*.yaml")):
            found = _local(path)
            local |= found
            if any("group" in config for config in found.values()):  # its members are found by name
                folders.append(path if path.is_dir() else path.parent)
        else:
            names.append(word)
    manager = TaskManager(include_path=folders, include_defaults=False)
    members = {name for config in local.values() for name in _member_names(config)}
    if names or members - manager.task_index.keys():  # lm-eval takes many seconds to list its own tasks
        manager = TaskManager(include_path=folders)
    index = manager.task_index
    local = {path: config for path, config in local.items() if _name(config) not in members}
    every = [*names, *map(_name, local.values())]
    for file, config in local.items():
        entry = index.get(config["group"]) if "group" in config else None
        if every.count(_name(config)) > 1 or (entry and str(entry.yaml_path and entry.yaml_path.resolve()) != file):
            raise WorkbenchError(f"{file}: another task or group is named {_name(config)} too.")
    specs: list[str | Config] = [*names, *local.values()]
    for spec in specs:
        for config in _leaves(spec, index, {}):
            if why := _why_refused(config):
                raise WorkbenchError(f"The task {config.get('task')} cannot be scored: {why}.")
    # lm-eval loads a task from its path, but a group only by its name.
    return manager, [*names, *(config.get("group", file) for file, config in local.items())]


def _local(path: Path) -> dict[str, Config]:
    if not path.exists():
        raise WorkbenchError(f"--tasks: {path} does not exist.")
    found = {}
    for file in sorted(path.rglob("*.yaml")) if path.is_dir() else [path]:
        if ".ipynb_checkpoints" in file.parts and file != path:
            continue
        try:
            config = load_yaml(file, resolve_func=False)
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise WorkbenchError(f"{file} is not the YAML of a task: {' '.join(str(error).split())}") from None
        if isinstance(_name(config), str):  # the others are templates, which tasks include
            found[str(file.resolve())] = config
    if not found:
        raise WorkbenchError(f"--tasks: {path} holds no YAML that names a `task` or a `group`.")
    return found


def _name(config: Config) -> Any:
    return config.get("group") or config.get("task")


def _members(config: Config) -> list[str | Config]:
    return config["task"] if "group" in config and isinstance(config.get("task"), list) else []


def _member_names(config: Config) -> Iterator[str]:
    for member in _members(config):
        if isinstance(member, dict) and _members(member):
            yield from _member_names(member)
        else:
            yield str(_name(member) if isinstance(member, dict) else member)


def _leaves(
    spec: str | Config, index: dict[str, Any], overrides: Config, above: tuple[str, ...] = ()
) -> Iterator[Config]:
    """Each task's config, with what its groups set for it."""
    if not isinstance(spec, dict):
        if (entry := index.get(spec)) is None:
            near = get_close_matches(str(spec), index)
            hint = f"Did you mean {' or '.join(near)}?" if near else "`lm-eval ls tasks` lists them."
            raise WorkbenchError(f"lm-eval has no task or group {spec!r}. {hint}")
        spec = entry.cfg or {"group": spec, "task": sorted(entry.tags)}
    if "group" not in spec:
        yield spec | overrides
        return
    if spec["group"] in above or not _members(spec):
        raise WorkbenchError(f"The group {spec['group']} lists no `task`, or lists itself.")
    for member in _members(spec):
        own = overrides | _settings(spec)
        if isinstance(member, dict) and _name(member) in index:
            member, own = _name(member), own | _settings(member)
        yield from _leaves(member, index, own, (*above, spec["group"]))


def _settings(config: Config) -> Config:
    return {name: value for name, value in config.items() if name not in ("group", "task")}


def _why_refused(config: Config) -> str:
    kind = config.get("output_type", "generate_until")
    if config.get("unsafe_code", False) is not False:
        return "lm-eval marks it as unsafe, since it runs code"
    if "class" in config:
        return "it is a Python class, and only tasks that a YAML describes are scored"
    if kind not in ("multiple_choice", "loglikelihood"):
        what = "generative" if kind == "generate_until" else f"of the type {kind}"
        return f"it is {what}, and only multiple-choice tasks are scored"
    if config.get("doc_to_image") or config.get("doc_to_audio"):
        return "it has images or audio"
    if any(_is_elsewhere(config.get(name)) for name in ("dataset_path", "dataset_kwargs")):
        return "its data is not on the hub, and only the hub is contacted. Download it, and name the file in a YAML"
    return ""


def _is_elsewhere(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_elsewhere, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and "://" in value and not value.startswith(("hf://", "https://huggingface.co/"))
