"""In an engine's Python: prints its parser's flags, its variables, and what it says to each list of words on stdin."""

import argparse
import importlib
import json
import sys
import types
from pathlib import Path


def vllm_parser():
    from workbench.engines.vllm.worker import fake_gpu, offline

    offline.go_offline()
    fake_gpu.install([9, 0])
    import vllm.envs

    old = vllm.__version__.startswith("0.10")
    arguments = importlib.import_module(f"vllm.entrypoints.{'openai' if old else 'common'}.cli_args")
    return arguments.make_arg_parser(arguments.FlexibleArgumentParser()), list(vllm.envs.environment_variables)


def sglang_parser():
    from workbench.engines.sglang.worker import fake_gpu
    from workbench.engines.worker import offline

    offline.go_offline()
    fake_gpu.install([9, 0])
    from sglang.srt.environ import Envs
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    return parser, [name for name in vars(Envs) if name.isupper()]


def refuse(message):
    raise ValueError(message)


def refusal(parser, words):
    try:
        parser.parse_args(words)
    except (ValueError, SystemExit) as error:
        return str(error)
    return ""


if __name__ == "__main__":
    for parts in ([], ["engines"], ["engines", sys.argv[1]]):  # their own imports need what only we have installed
        package = types.ModuleType(".".join(["workbench", *parts]))
        sys.modules[package.__name__] = package
        package.__path__ = [str(Path(__file__).parents[2].joinpath("workbench", *parts))]
    parser, variables = {"vllm": vllm_parser, "sglang": sglang_parser}[sys.argv[1]]()
    parser.error = refuse
    flags = {name: (action.dest, action.nargs) for action in parser._actions for name in action.option_strings}
    refusals = [refusal(parser, words) for words in json.load(sys.stdin)]
    print("\n" + json.dumps({"flags": flags, "variables": variables, "refusals": refusals}))
