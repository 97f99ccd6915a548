"""`save_pretrained` of `transformers` and PEFT, for models with sharded tensors.

Neither library has a hook for it, so their methods are wrapped once the program has a mesh.
A model with no sharded tensor goes straight to the original.
"""

from __future__ import annotations

import functools
import inspect
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from hyper_dtensor._compat import modules
from hyper_dtensor.checkpoint import all_ranks, conversions, export
from hyper_dtensor.checkpoint.conversions import Export, blank
from hyper_dtensor.checkpoint.safetensors_format import SINGLE
from hyper_dtensor.checkpoint.state_dicts import plain_name
from hyper_dtensor.comm import meshes
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.parallel import quantized
from hyper_dtensor.parallel.quantized_formats import FourBit
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase

_CALL = "save_pretrained"
_Options = dict[str, Any]
_Method = Callable[..., Any]
_gathered: ContextVar[Mapping[str, Any] | None] = ContextVar("gathered adapters", default=None)


def wrap_from_first_mesh() -> None:
    meshes.on_new_mesh.append(_follow_imports)


@functools.cache
def _follow_imports() -> None:
    """A library that is imported later shows when one of its models is built."""
    _wrap_loaded()
    register_module_module_registration_hook(_wrap_loaded)


def _wrap_loaded(*_: Any) -> None:
    if torch.compiler.is_compiling():  # a forward pass that slices a ModuleList builds one
        return
    if kind := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        _wrap(kind, _save_model)
    if kind := getattr(home := sys.modules.get("peft.peft_model"), "PeftModel", None):
        _wrap(kind, _save_adapters)
        _offer_gathered_adapters(home)


@functools.lru_cache(16)
def _wrap(kind: Any, save: Callable[[_Method, Any, _Options], None]) -> None:
    original = kind.save_pretrained
    signature = inspect.signature(original)

    @functools.wraps(original)
    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(x, ShardedTensorBase) for x in self.parameters()):
            return original(self, *args, **kwargs)
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        _, *named, (_, others) = bound.arguments.items()
        options = dict(named) | others
        state = options.get("state_dict")
        if state and not any(isinstance(x, ShardedTensorBase) for x in state.values()):
            return original(self, *args, **kwargs)  # the caller has gathered it
        if any(all_ranks.gather_objects(_CALL, bool(options["is_main_process"]))):
            save(original, self, options | {"is_main_process": True})

    kind.save_pretrained = save_pretrained


def _is_first() -> bool:
    return all_ranks.place()[0] == 0


def _refuse(options: _Options, name: str, advice: str) -> None:
    if options.get(name):
        raise ShardingError(f"{name} doesn't work on a sharded model. {advice}")


# transformers


def _save_model(original: _Method, model: Any, options: _Options) -> None:
    with all_ranks.all_ranks_or_none(_CALL):
        if not conversions.are_available():
            raise ShardingError(
                f"a sharded model needs transformers {conversions.OLDEST} or later. "
                "With this one, use hd.save_safetensors."
            )
        _refuse(options, "push_to_hub", "Upload the folder with huggingface_hub.upload_folder.")
        _refuse(options, "distributed_checkpoint", "Use hd.save_checkpoint.")
        if (folder := Path(options["save_directory"])).is_file():
            raise ShardingError(f"{folder} is a file, not a folder")
    state = model.state_dict() if options["state_dict"] is None else options["state_dict"]
    state = {plain_name(name): x for name, x in state.items()}
    # A quantizer would put the model's own state in place of the one that we pass.
    twin = modules.with_parameters(model, {})
    vars(twin)["hf_quantizer"] = None
    if getattr(model, "_hf_peft_config_loaded", False):  # then only the adapter is saved
        own = set(map(id, model.get_adapter_state_dict(state_dict=state).values()))
        state |= export.whole_on_first(_CALL, {n: x for n, x in state.items() if id(x) in own})
        with all_ranks.all_ranks_or_none(_CALL):
            if _is_first():
                original(twin, **options | {"state_dict": state})
        return
    unpack, blanks = _Unpacker(model), dict[str, Tensor]()
    for name, x in state.items():
        # How long a quantized weight's description is depends on its values.
        given = export.whole_on_first(_CALL, {name: x}) if name in unpack.packings else {name: x}
        blanks |= {key: blank(part) for key, part in unpack(given).items()}
    with tempfile.TemporaryDirectory() as staging:
        with all_ranks.all_ranks_or_none(_CALL):
            files, exports = _layout(model, state, blanks, options)
            exports = [Export(each.tensors, unpack.before(each.convert)) for each in exports]
            # Given no tensors it writes the rest, but would also remove an older export's files.
            rest = {"save_directory": staging, "state_dict": {}, "is_main_process": _is_first()}
            original(twin, **options | rest)
        totals = {"total_parameters": model.num_parameters()}
        export.write(_CALL, folder, files, exports, variant=options["variant"], totals=totals)
        with all_ranks.all_ranks_or_none(_CALL):
            for file in Path(staging).iterdir() if _is_first() else ():
                if file.is_dir():
                    shutil.copytree(file, folder / file.name, dirs_exist_ok=True)
                elif file.suffix != ".safetensors":
                    shutil.copyfile(file, folder / file.name)


class _Unpacker:
    """Turns the bytes of quantized layers into the entries that their library saves."""

    def __init__(self, model: nn.Module) -> None:
        self.packings: dict[str, Any] = {}
        self.markers = set[str]()
        for name, module in model.named_modules():
            if packing := quantized.packing_of(module):
                if not isinstance(packing.format, FourBit):
                    raise ShardingError(
                        f'{_CALL}: "{name}" is quantized by torchao, and only adapters of such a '
                        "model can be exported once it is sharded. Use hd.save_checkpoint."
                    )
                self.packings[plain_name(f"{name}.weight")] = packing
                self.markers.add(plain_name(f"{name}.{packing.marker}"))

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, x in tensors.items():
            if packing := self.packings.get(name):
                found |= packing.format.saved(name, packing.parts(x))
            elif name not in self.markers:
                found[name] = x
        return found

    def before(self, convert: _Method) -> _Method:
        return lambda tensors: convert(self(tensors))


def _layout(
    model: Any, state: dict[str, Tensor], blanks: dict[str, Tensor], options: _Options
) -> tuple[export.Files, list[Export]]:
    """The files that `transformers` would write, found on meta tensors, and what fills them."""
    from huggingface_hub import split_state_dict_into_shards_factory
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    export.check_has_values(state)
    own = {plain_name(name) for name, _ in model.named_parameters(remove_duplicate=False)}
    kept = remove_tied_weights_from_state_dict(
        {n: blank(state[n]) for n in state if n in own}, model
    )
    dropped = own - kept.keys() | set(model._keys_to_ignore_on_save or ())
    state = {name: x for name, x in state.items() if name not in dropped}
    blanks = {name: x for name, x in blanks.items() if name not in dropped}
    if options["save_original_format"]:
        exports, blanks = conversions.exports(model, state), revert_weight_conversion(model, blanks)
    else:
        exports = [Export({name: x}) for name, x in state.items()]
    pattern = export.with_variant(SINGLE, options["variant"]).removesuffix(".safetensors")
    split = split_state_dict_into_shards_factory(
        blanks,
        get_storage_id=Tensor.untyped_storage,  # views of one tensor go into one file
        get_storage_size=lambda x: x.untyped_storage().nbytes(),
        filename_pattern=pattern + "{suffix}.safetensors",
        max_shard_size=options["max_shard_size"],
    )
    names = split.filename_to_tensors
    return {file: {name: blanks[name] for name in names[file]} for file in names}, exports


# PEFT


def _save_adapters(original: _Method, model: Any, options: _Options) -> None:
    """Every rank takes part in gathering the adapters, and then the first runs PEFT's own code."""
    from peft import get_peft_model_state_dict

    with all_ranks.all_ranks_or_none(_CALL):
        advice = "Save the adapter, and convert it with a plain model."
        _refuse(options, "path_initial_model_for_weight_conversion", advice)
        chosen = options["selected_adapters"]
        states = {
            name: get_peft_model_state_dict(
                model,
                options.get("state_dict"),
                name,
                save_embedding_layers=options["save_embedding_layers"],
            )
            for name in model.peft_config
            if chosen is None or name in chosen
        }
        for state in states.values():
            export.check_has_values(state)
    # PEFT may ask the hub whether the vocabulary has grown, and only some ranks may get through.
    sizes = all_ranks.gather_objects(_CALL, [len(state) for state in states.values()])
    if any(each != sizes[0] for each in sizes):
        raise ShardingError(
            f"{_CALL}: the ranks chose different tensors. Pass the same selected_adapters, and "
            "save_embedding_layers=True or False."
        )
    token = _gathered.set({name: export.whole_on_first(_CALL, x) for name, x in states.items()})
    try:
        with all_ranks.all_ranks_or_none(_CALL):
            if _is_first():
                original(model, **options)
    finally:
        _gathered.reset(token)


@functools.lru_cache(16)
def _offer_gathered_adapters(home: Any) -> None:
    original = home.get_peft_model_state_dict

    @functools.wraps(original)
    def get_peft_model_state_dict(*args: Any, **kwargs: Any) -> Any:
        gathered = _gathered.get()
        return original(*args, **kwargs) if gathered is None else gathered[kwargs["adapter_name"]]

    home.get_peft_model_state_dict = get_peft_model_state_dict
