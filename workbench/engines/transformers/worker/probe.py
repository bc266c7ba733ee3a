"""Runs `from_pretrained` over meta tensors, and notes which tensors each parameter is made from."""

from __future__ import annotations

import copy
import operator
import os
import re
import traceback
from collections import defaultdict
from functools import partial
from typing import Any

from workbench.engines.worker import forking
from workbench.engines.worker.exchange import Unsupported, summary
from workbench.engines.worker.ignore_lists import lists_read
from workbench.engines.worker.matchers import Matcher, Recorder
from workbench.engines.worker.no_gpu import OUR_CODE, card_of, is_our_failure

_ABOUT_QUANTIZATION = re.compile(r"/quantizers/|/quantization_config|/compressed_tensors/")
_NEEDS_VALUES = re.compile(r"[Mm]eta (?:tensor|device|kernel)|device meta|Meta")
_MATCHERS = (
    Matcher("should_convert_module", "full_name", "patterns", matched=operator.not_),
    # compressed-tensors asks this about each target alone, and about the ignore list whole.
    Matcher("is_match", "name", "targets", ignores=False, applies=lambda given: isinstance(given["targets"], str)),
    Matcher("is_match", "name", "targets", applies=lambda given: not isinstance(given["targets"], str)),
)


def serve(capability: str) -> None:
    forking.serve("transformers", _prepare, capability)


def _prepare(capability: list[int]) -> forking.Answerer:
    os.environ.update(HF_DEACTIVATE_ASYNC_LOAD="1", HF_HUB_DISABLE_PROGRESS_BARS="1", USE_HUB_KERNELS="0")
    import torch
    import transformers.core_model_loading
    import transformers.modeling_utils  # noqa: F401

    card = card_of(capability)
    torch.cuda.get_device_capability = lambda device=None: (card.major, card.minor)
    return _answer


def _answer(question: forking.Question) -> dict[str, Any]:
    import torch
    import transformers
    from transformers import core_model_loading, modeling_utils

    from workbench.engines.worker.origins import Origins

    names = [name for name, _, _ in question.headers]
    origins = Origins(question.headers)
    reports: list[Any] = []
    offered, used = _watch(core_model_loading, origins, question)
    modeling_utils.log_state_dict_report = lambda **given: reports.append(given["loading_info"])
    modeling_utils.caching_allocator_warmup = lambda *args: None
    recorder = Recorder()
    quantizers = _choose_quantizer_as_on_a_card(modeling_utils, torch, recorder)
    config = transformers.AutoConfig.from_pretrained(question.model, trust_remote_code=False)
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    kind = kind or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    settings = copy.deepcopy(getattr(config, "quantization_config", None))  # loading replaces it
    state = dict(zip(names, origins.tensors))  # noqa: B905
    try:
        with origins:
            model = kind.from_pretrained(None, config=config, state_dict=state, dtype=torch.bfloat16, device_map="meta")
    except Exception as error:
        raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
        if is_our_failure(error) or not _ABOUT_QUANTIZATION.search(raised_in):
            raise
        return {"refusal": summary(error)}
    (report,) = reports
    refused = {name: _last_error(text) for name, text in report.conversion_errors.items()}
    if unknown := next(filter(_NEEDS_VALUES.search, refused.values()), None):
        raise Unsupported(f"its conversion of these tensors needs their values ({unknown})")
    if ours := next((name for name, text in report.conversion_errors.items() if _ends_in_our_code(text)), None):
        raise Unsupported(refused[ours])
    refused |= {
        name: f"Size mismatch for {name}: {list(stored)} in the checkpoint, {list(built)} in the model."
        for name, stored, built in report.mismatched_keys
    }
    parameters = model.state_dict()
    unseen = [name for name in used if not used[name]]  # a library may skip its arithmetic on meta tensors
    sources = defaultdict(list, used | {name: offered[name] for name in (*refused, *unseen) if not used.get(name)})
    paths = {name.rpartition(".")[0]: None for name in parameters}
    config_class = type(quantizers[0].quantization_config if quantizers else None)
    read_config = partial(transformers.quantizers.AutoQuantizationConfig.from_dict, settings)
    return {
        "refusal": "",
        "matching": recorder.describe({path: model.get_submodule(path) for path in paths}),
        "ignore_lists": lists_read(config_class, "from_dict", read_config, question.settings["ignore_keys"]),
        "quantized": bool(quantizers),
        "dequantizes": any(getattr(one.quantization_config, "dequantize", False) for one in quantizers),
        "parameters": {
            name: [str(tensor.dtype), type(model.get_submodule(name.rpartition(".")[0])).__name__, sources[name]]
            for name, tensor in parameters.items()
        },
        "refused": refused,
        "unseen": unseen,
        "missing": {
            name: _names_on_disk(model, name, parameters[name]) for name in report.missing_keys - refused.keys()
        },
    }


def _watch(loading: Any, origins: Any, question: forking.Question) -> tuple[dict[str, list[str]], ...]:
    """By parameter: the tensors that were set aside for it, and those that its value was really made from."""
    offered: dict[str, list[str]] = defaultdict(list)
    used: dict[str, list[str]] = {}
    add, assign = loading.WeightTransform.add_tensor, loading.set_param_for_module

    def add_tensor(self: Any, target_key: str, source_key: str, *args: Any) -> None:
        question.report("matching the names", len(offered), 0)
        offered[target_key].append(source_key)
        add(self, target_key, source_key, *args)

    def set_param_for_module(model: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        question.report("loading the headers", len(used), len(offered))
        used[name] = [question.headers[at][0] for at in sorted(origins.origins_of([value]))]
        assign(model, name, value, *args, **kwargs)

    loading.WeightTransform.add_tensor, loading.set_param_for_module = add_tensor, set_param_for_module
    return offered, used


def _choose_quantizer_as_on_a_card(modeling_utils: Any, torch: Any, recorder: Recorder) -> list[Any]:
    """Gives a list that gains the one chosen, since a model that is dequantized forgets it."""
    chosen: list[Any] = []
    choose, has_card = modeling_utils.get_hf_quantizer, torch.cuda.is_available

    def get_hf_quantizer(*args: Any, **kwargs: Any) -> Any:
        torch.cuda.is_available = lambda: True
        try:
            made = choose(*args, **kwargs)
            chosen.extend(filter(None, made[:1]))
            if made[0]:
                recorder.watch(_MATCHERS, ("transformers", "compressed_tensors"), type(made[0].quantization_config))
            return made
        finally:
            torch.cuda.is_available = has_card

    modeling_utils.get_hf_quantizer = get_hf_quantizer
    return chosen


def _ends_in_our_code(text: str) -> bool:
    """Of a traceback. Our mode only passes calls on to torch."""
    frames = re.findall(r'File "(.*)", line \d+, in (.*)', text)
    return any(OUR_CODE.search(file) and function != "__torch_dispatch__" for file, function in frames[-1:])


def _last_error(text: str) -> str:
    """From a traceback that has other lines after it."""
    return [text[-300:], *re.findall(r"^\w+(?:Error|Exception): .*", text, re.MULTILINE)][-1]


def _names_on_disk(model: Any, name: str, tensor: Any) -> list[str]:
    from transformers.core_model_loading import revert_weight_conversion

    try:
        return list(revert_weight_conversion(model, {name: tensor}))
    except Exception:  # a conversion need not have an inverse
        return [name]
