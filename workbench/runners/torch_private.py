"""Every name of torch's that it does not promise to keep."""

from importlib import import_module
from typing import Any

import torch

from workbench.errors import LibraryChanged

# These only choose the faster product.
HAS_AMX: bool = getattr(torch.cpu, "_is_amx_tile_supported", bool)()
HAS_BF16: bool = HAS_AMX or getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
_PYTREE_NAMES = ("tree_flatten", "tree_unflatten", "tree_leaves", "tree_map_only", "treespec_dumps", "treespec_loads")


def pytree() -> Any:
    """torch's functions over nested containers. Raises LibraryChanged if one that we use is gone."""
    try:
        module = import_module("torch.utils._pytree")
        for name in _PYTREE_NAMES:
            getattr(module, name)
    except (ImportError, AttributeError) as error:
        raise LibraryChanged("torch", torch.__version__, error) from error
    return module
