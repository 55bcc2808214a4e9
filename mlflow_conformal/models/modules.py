"""PyTorch modules, looked at and run without being changed."""

import sys
from typing import Any

from mlflow_conformal.core.types import Estimator

_WEIGHTS_A_TENSOR = 16


def is_module(model: object) -> bool:
    """Whether it is a ``torch.nn.Module``."""
    torch = sys.modules.get("torch")  # Without it there is no module.
    return torch is not None and isinstance(model, torch.nn.Module)


def evaluating(module: Estimator) -> Estimator:
    """The module in evaluation mode: itself, or a copy that shares its weights."""
    if module is None or not any(getattr(one, "training", False) for one in module.modules()):
        return module
    if "_orig_mod" in vars(module)["_modules"]:  # torch.compile's wrapper would call the original.
        return evaluating(module._orig_mod)
    # Not by eval(), which exported modules refuse, and in which some adapters merge weights.
    twin = object.__new__(type(module))
    children = {name: evaluating(child) for name, child in vars(module)["_modules"].items()}
    vars(twin).update(vars(module), training=False, _modules=children)
    return twin


def marks(module: Estimator, modes: bool) -> list[Any]:
    """Values that change when a module is trained or altered, and with ``modes`` switched.

    PyTorch counts a tensor's changes, except those through ``data``, which a few weights show.
    """
    found: list[Any] = [
        (type(one), name, value)
        for one in module.modules()
        for name, value in vars(one).items()
        if isinstance(value, int | float | str) and (modes or name != "training")
        if not name.startswith("_")
    ]
    for tensor in (*module.parameters(), *module.buffers()):
        found.append((id(tensor), 0 if tensor.is_inference() else tensor._version))
        if not tensor.is_sparse:
            step = max(tensor.numel() // _WEIGHTS_A_TENSOR, 1)
            found.append(repr(tensor.detach().reshape(-1)[::step].tolist()))  # NaN equals itself.
    return found
