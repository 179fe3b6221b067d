"""The backbone families and autoencoders, by diffusers' ``_class_name``: the bundled ones, and those of plug-ins."""

import os
from dataclasses import replace
from pathlib import Path

from ioi_lightning.backbone.cosmos.family import COSMOS
from ioi_lightning.backbone.family import AutoencoderType, BackboneFamily
from ioi_lightning.backbone.tiny.family import PATCH_AUTOENCODER
from ioi_lightning.backbone.wan.family import WAN, WAN_AUTOENCODER
from ioi_lightning.errors import InputError
from ioi_lightning.plugins.identity import compute_identity
from ioi_lightning.plugins.loader import load_plugin

PLUGINS_VARIABLE = "IOI_BACKBONE_PLUGINS"
"""Lists plug-in files, separated as in PATH. Workers and jobs inherit it, and no stored model can set it."""

FAMILIES = (WAN, COSMOS)
AUTOENCODERS = (WAN_AUTOENCODER, PATCH_AUTOENCODER)


def load_descriptors[T: (BackboneFamily, AutoencoderType)](descriptor_type: type[T]) -> dict[str, T]:
    """Return all descriptors of ``descriptor_type`` by class name. A plug-in's descriptor replaces a bundled one."""
    descriptors = [*FAMILIES, *AUTOENCODERS]
    for name in filter(None, os.environ.get(PLUGINS_VARIABLE, "").split(os.pathsep)):
        descriptors += _load_plugin_descriptors(Path(name).expanduser())
    return {descriptor.class_name: descriptor for descriptor in descriptors if isinstance(descriptor, descriptor_type)}


def _load_plugin_descriptors(path: Path) -> list[BackboneFamily | AutoencoderType]:
    descriptors: list[BackboneFamily | AutoencoderType] = []
    for member in vars(load_plugin(path)).values():
        if isinstance(member, BackboneFamily | AutoencoderType) and member not in (*FAMILIES, *AUTOENCODERS):
            descriptors.append(replace(member, plugin_identity=compute_identity(path)))
    if not descriptors:
        raise InputError(f"{path} defines no BackboneFamily or AutoencoderType. Remove it from {PLUGINS_VARIABLE}.")
    return descriptors
