"""A --model is loaded whole, and brings no code."""

import gc
import json
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import new_cfg, save_chat, save_encoder

from tasks import classify, finetune
from trueloop.language import pretrained


def build(folder, task=finetune, **changes):
    meta = {"model": pretrained.describe(str(folder))}
    return task.build_model(new_cfg(task, model=folder, **changes), meta)


def edit_weights(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


DAMAGE = {
    "prefixed": lambda folder: edit_weights(folder, lambda all: {f"_orig_mod.{name}": all[name] for name in all}),
    "one lost": lambda folder: edit_weights(folder, lambda all: {name: all[name] for name in all if ".1." not in name}),
    "other sizes": lambda folder: edit_config(folder, intermediate_size=48),
    "more layers": lambda folder: edit_config(folder, num_hidden_layers=1),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("task", "save"), [(finetune, save_chat), (classify, save_encoder)])
def test_weights_that_do_not_all_load_are_refused_but_for_an_older_run(tmp_path, task, save, damage):
    DAMAGE[damage](save(tmp_path))
    with pytest.raises(ValueError, match=r"--model .* weights"):
        build(tmp_path, task)
    assert isinstance(build(tmp_path, task, run_format=2), transformers.PreTrainedModel)


def test_only_a_classifier_may_get_a_new_head(tmp_path):
    edit_weights(save_chat(tmp_path), lambda all: {name: all[name] for name in all if "lm_head" not in name})
    assert build(tmp_path, classify).score.out_features == 2
    with pytest.raises(ValueError, match="no weights that fit 'lm_head"):
        build(tmp_path)


def test_no_kernel_is_fetched_unless_asked_for(tmp_path, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    if not hasattr(transformers.PreTrainedModel, "set_use_kernels"):
        pytest.skip("this release of transformers has no such switch")
    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *more: asked.append(use))
    meta = {"model": pretrained.describe(str(save_chat(tmp_path)))}
    meta["model"]["config"]["attn_implementation"] = str(tmp_path / "no-such-kernel")
    for saved in (None, meta):
        assert (
            finetune.build_model(new_cfg(finetune, model=tmp_path, meta=saved), meta).config._attn_implementation
            == "sdpa"
        )
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    build(tmp_path)
    assert asked == [False, True]


def test_a_quantized_model_is_refused_since_it_may_fetch_kernels(tmp_path, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    edit_config(save_chat(tmp_path), quantization_config={"quant_method": "fp8"})
    with pytest.raises(ValueError, match=r"quantized.*USE_HUB_KERNELS"):
        build(tmp_path)


@pytest.mark.parametrize("rank", [None, 2])
def test_building_and_exporting_copy_no_weights_and_keep_no_model(tmp_path, rank):
    cfg, meta = new_cfg(finetune, model=save_chat(tmp_path / "base"), lora=rank), {}
    meta["model"] = pretrained.describe(cfg.model)
    model = finetune.build_model(cfg, meta)
    with torch.profiler.profile(profile_memory=True) as profile:
        finetune.export(model, tmp_path, cfg, meta)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated < sum(weight.nbytes for weight in model.parameters()) / 4
    weight = weakref.ref(model.get_input_embeddings().weight)
    del model
    gc.collect()
    assert weight() is None
