"""Initial weights from the Hugging Face hub, a URL or a .safetensors file."""

import re

import torch

import dg_common as dg

from .extras import import_extra

PACKAGES = "huggingface_hub safetensors"


def read_remote_state(source: str) -> dg.State:
    try:
        if source.startswith("https://"):
            has_hash = bool(re.search(r"-[0-9a-f]{8}\.pth$", source))  # as torchvision's file names do
            return torch.hub.load_state_dict_from_url(
                source, map_location="cpu", check_hash=has_hash, weights_only=True
            )
        path = source
        if source.startswith("hf:"):
            hub = import_extra("huggingface_hub", source, PACKAGES)
            path = hub.hf_hub_download(source.removeprefix("hf:"), "model.safetensors")
        return import_extra("safetensors.torch", source, PACKAGES).load_file(path)
    except dg.InputError:
        raise
    except Exception as error:  # torch, safetensors and the hub each have their own error types
        raise dg.InputError(f"--weights {source}: cannot read them ({str(error).splitlines()[0]})") from error
