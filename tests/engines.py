"""Hundreds of tests load the same few models, so an engine that no test holds is used again."""

import weakref
from collections import defaultdict
from dataclasses import asdict, replace
from functools import cached_property

import torch

from prefixscore._engine.trie.fans import Stats
from prefixscore._model.model import Model

_REAL = {"distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"}


def reusing_engines(tiny_model):
    """A stand-in for `Model.engine`. A used engine comes with an empty cache and no counts."""
    load, spare = Model.engine.func, defaultdict(list)

    def engine(model):
        checkpoint, loader = model.checkpoint, model.loader
        is_usual = checkpoint.source.name in {tiny_model, *_REAL} and not checkpoint.adapter
        if not (is_usual and loader.owns_weights and loader.dtype_name == "float32"):
            return load(model)
        options = replace(model.options, revision=None, device=str(model.device), dtype="float32")
        if alike := spare[key := (repr(options), torch.get_num_threads())]:
            model.running, model.drift, model.limits = alike.pop()
            if shared := model.running.shared:
                shared.forget()
            model.stats = model.running.stats
            vars(model.stats).update(asdict(Stats()))
        else:
            load(model)
        weakref.finalize(model, spare[key].append, (model.running, model.drift, model.limits))
        return model.running

    (stand_in := cached_property(engine)).__set_name__(Model, "engine")
    return stand_in
