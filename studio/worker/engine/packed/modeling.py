"""A text model as transformers wrote it, with no weights, from a private copy of its modelling module.

Unsloth rewrites the imported module's classes, and some of its versions let packed rows see each other.
The copy is untouched by that, and we can replace its attention, masks and rotation without harm to others.
"""

import copy
import importlib.util
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.models.auto.configuration_auto import model_type_to_module_name

from ..interface import UnsuitableError
from .kernels import Kernels
from .packing import Context


class CurrentPass:
    """What transformers' layers have no argument for. It holds until the next pass, for recomputed layers."""

    context: Context
    embedded: Tensor
    run: Kernels


current = CurrentPass()
_OUTLINES: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


@dataclass(frozen=True)
class _CausalMask:
    """Travels where a mask would, so that each layer gets the window that transformers gives it."""

    window: int | None


def outline_of(decoder: Any) -> Any:
    if decoder not in _OUTLINES:
        if type(decoder).__module__.startswith("transformers_modules"):
            raise UnsuitableError("this model's layers are its publisher's own code")
        config = copy.deepcopy(decoder.config)
        config._attn_implementation = config._experts_implementation = "eager"
        module = private_module(model_type_to_module_name(config.model_type))
        with torch.device("meta"):
            _OUTLINES[decoder] = getattr(module, type(decoder).__name__)(config).eval()
    return _OUTLINES[decoder]


@cache
def private_module(family: str) -> Any:
    package = f"transformers.models.{family}"
    public = importlib.util.find_spec(f"{package}.modeling_{family}")
    spec = public and importlib.util.spec_from_file_location(f"{package}.packed_{family}", public.origin)
    if not spec or not spec.loader:
        raise UnsuitableError(f"transformers has no module for the {family} architecture")
    module: Any = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)

    if not hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
        raise UnsuitableError(f"the {family} architecture has attention of its own")
    module.ALL_ATTENTION_FUNCTIONS = SimpleNamespace(get_interface=lambda *_: _attend)
    for name in [name for name in vars(module) if re.fullmatch(r"create_\w+_mask", name)]:
        setattr(module, name, partial(_mask, name))
    if hasattr(module, "apply_rotary_pos_emb"):
        module.apply_rotary_pos_emb = partial(_rotate, module.apply_rotary_pos_emb)
    return module


def _mask(kind: str, config: Any, **_: Any) -> _CausalMask | None:
    if kind == "create_sliding_window_causal_mask":
        return _CausalMask(config.sliding_window)
    # Some models make masks that none of their layers uses, so an unknown one is refused only on use.
    return _CausalMask(None) if kind == "create_causal_mask" else None


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _CausalMask | None,
    scaling: float,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if attention_mask is None:
        raise UnsuitableError("this model's attention has a mask that is neither causal nor a sliding window")
    query, key, value = (x.squeeze(0).transpose(0, 1).to(current.embedded.dtype) for x in (query, key, value))
    window = attention_mask.window
    return current.context.attend(module.layer_idx, query, key, value, scaling, window, s_aux)[None], None


def _rotate(rotate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return current.run.over(len(current.embedded), rotate, *arguments, **options)
