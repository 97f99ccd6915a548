"""Turn modules, optimizers and other stateful objects into what a checkpoint holds, and back.

Modules and optimizers get the keys that torch's `get_state_dict` gives them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hyper_dtensor.errors import ShardingError
from hyper_dtensor.runtime.holder import Held
from hyper_dtensor.runtime.nests import tensors_in

Saved = Mapping[tuple[Any, ...], Any]  # torch's description of each value, by its path in an entry
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


def plain_name(name: str) -> str:
    """A tensor's name without the parts that `torch.compile` and activation checkpointing add."""
    return _WRAPPERS.sub("", name)


def _parameter_names(state: Mapping[str, Any]) -> dict[Tensor, str]:
    """With several modules, a name starts with its module's key."""
    modules = {key: value for key, value in state.items() if isinstance(value, nn.Module)}
    return {
        x: plain_name(name)
        for key, module in reversed(modules.items())
        for name, x in module.named_parameters(prefix=key if len(modules) > 1 else "")
    }


def _groups(optimizer: Optimizer, key: str, state: Mapping[str, Any]) -> list[dict[str, Tensor]]:
    names = _parameter_names(state)
    if any(x not in names for group in optimizer.param_groups for x in group["params"]):
        raise ShardingError(
            f'state: optimizer "{key}" has a parameter that is in no module of the state. '
            "Add the model, and make the optimizer after shard_module."
        )
    return [{names[x]: x for x in group["params"]} for group in optimizer.param_groups]


def to_save(key: str, state: Mapping[str, Any]) -> Any:
    value = state[key]
    if isinstance(value, nn.Module):
        return {plain_name(name): x for name, x in value.state_dict().items()}
    if isinstance(value, Optimizer):
        groups, own = _groups(value, key, state), value.state_dict()
        names = [name for group in groups for name in group]
        pairs = zip(own["param_groups"], groups, strict=True)
        return {
            "state": {names[i]: fields for i, fields in own["state"].items()},
            "param_groups": [{**options, "params": list(group)} for options, group in pairs],
        }
    if isinstance(value, torch.Generator):
        return value.get_state()
    if hasattr(value, "state_dict"):
        own = value.state_dict()
        # torch stores a tuple in one piece. It would flatten a dict, and make its keys strings.
        return own if any(isinstance(x, Held) for x in tensors_in(own)) else (own,)
    return value


def to_load(key: str, state: dict[str, Any], saved: Saved) -> tuple[Any, Callable[[Any], Any]]:
    """What to load an entry into, and the function that then hands that to the entry's object."""
    value = state[key]
    if isinstance(value, nn.Module):
        own = value.state_dict()

        def restore(loaded: Any) -> None:
            own.update({name: loaded[plain_name(name)] for name in own})
            value.load_state_dict(own)

        return {plain_name(name): x for name, x in own.items()}, restore
    if isinstance(value, Optimizer):
        return _optimizer_to_load(value, key, _groups(value, key, state), saved)
    if isinstance(value, torch.Generator):
        return value.get_state(), value.set_state
    if hasattr(value, "load_state_dict"):
        if () in saved:
            return None, lambda loaded: value.load_state_dict(*loaded)
        return value.state_dict(), value.load_state_dict
    return value, lambda loaded: state.update({key: loaded})


def _optimizer_to_load(
    optimizer: Optimizer, key: str, groups: list[dict[str, Tensor]], saved: Saved
) -> tuple[Any, Callable[[Any], Any]]:
    """A new optimizer has no state yet, so the checkpoint says what there is to load."""
    from hyper_dtensor._compat.checkpoints import set_element

    parameters = {name: x for group in groups for name, x in group.items()}
    blank: dict[str, Any] = {"state": {}, "param_groups": []}
    for path, facts in saved.items():
        is_state = path[:1] == ("state",)
        if is_state and path[1] not in parameters:
            raise ShardingError(f'optimizer "{key}" was saved with "{path[1]}", which it now lacks')
        value = None
        if hasattr(facts, "size"):
            dtype = facts.properties.dtype
            if is_state and path[2] != "step" and facts.size == parameters[path[1]].shape:
                value = torch.empty_like(parameters[path[1]], dtype=dtype)
            else:
                value = torch.empty(facts.size, dtype=dtype, device="cpu")
        set_element(blank, path or ("value",), value)

    def restore(loaded: Any) -> None:
        options = loaded["param_groups"]
        if [set(each["params"]) for each in options] != list(map(set, groups)):
            raise ShardingError(f'optimizer "{key}" was saved with other parameter groups')
        ordered = [{**each, "params": list(g)} for each, g in zip(options, groups, strict=True)]
        optimizer.load_state_dict({"state": loaded["state"], "param_groups": ordered})

    return blank, restore
