"""What programs may use, as JSON. `python -m tests.public_surface` prints it, to be stored with a release."""

import dataclasses
import inspect
import json
import sys
import typing
from pathlib import Path

import typer

import workbench
from workbench import cli
from workbench.result import Generation

TABLES = ("findings", "modules", "layers", "experts", "engines", "sync", "trade_offs")


def parameters(function):
    described = {}
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        default = parameter.default
        described[name] = {
            "position": None if parameter.kind == parameter.KEYWORD_ONLY else position,
            "required": default is parameter.empty,
            "default": None if callable(default) else repr(default),
        }
    return described


def attributes(kind):
    """Of a record, and of each record that it holds."""
    if not dataclasses.is_dataclass(kind):
        return next(filter(None, map(attributes, typing.get_args(kind))), {})
    fields = {name: {} if name == "before" else attributes(hint) for name, hint in typing.get_type_hints(kind).items()}
    return {name: {} for name in dir(kind) if not name.startswith("_")} | fields


def commands(group, path=""):
    described = {}
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            described |= commands(command, f"{name} ")
            continue
        described[path + name] = {
            flag: {
                "position": position if option.param_type_name == "argument" else None,
                "required": option.required,
                "default": str(option.default),
                "repeats": option.multiple,
            }
            for position, option in enumerate(command.params)
            for flag in (*option.opts, *option.secondary_opts)
        }
    return described


def surface():
    calls, saved = {}, workbench.load_result(Path(__file__).with_name("stored") / "1/results/fix.json")
    for name in workbench.__all__:
        value = getattr(workbench, name)
        if value is not workbench.WorkbenchError:
            calls[name] = parameters(value)
        for method, function in inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ():
            if not method.startswith("_") or method in ("__call__", "_repr_html_", "_repr_mimebundle_"):
                calls[f"{name}.{method}"] = parameters(function)
    return {
        "calls": calls
        | {f"fp8-workbench {name}": flags for name, flags in commands(typer.main.get_command(cli.app)).items()},
        "tables": {name: list(saved.table(name)) for name in TABLES},
        "attributes": {
            "workbench": dict.fromkeys(workbench.__all__, {}),
            "Workbench": {name: {} for name in dir(workbench.Workbench) if not name.startswith("_")},
            "Result": attributes(workbench.Result),
            "Generation": attributes(Generation),
        },
    }


if __name__ == "__main__":
    json.dump(surface(), sys.stdout, sort_keys=True)
