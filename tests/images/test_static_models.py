"""On a GPU the model tasks keep to a few shapes and never wait for the host. `cuda_graphs` asks the same of a CPU."""

import json
import random

import numpy as np
import pytest
import torch
import transformers
from task_checks import settings, write_csv
from test_images import write_folders
from tiny_models import WORDS, save_causal, save_chat, save_encoder
from torch.utils._python_dispatch import TorchDispatchMode

import train
from tasks import classify, finetune, images, seq2seq
from trueloop.batching import TokenRows, rounded_up
from trueloop.images.augmentation import mixup
from trueloop.language import causal_loss
from trueloop.text.sampling import sample


class Waits(TorchDispatchMode):
    """Collects the operations that read a value back, take a shape from values, or copy a tensor from the host."""

    def __init__(self):
        super().__init__()
        self.found = []
        self.cudnn_attention = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if waits or (name == "lift_fresh" and args[0].ndim):
            self.found.append(name)
        if "scaled_dot_product" in name:
            self.cudnn_attention.add(torch.backends.cuda.cudnn_sdp_enabled())
        return func(*args, **kwargs or {})


def sentences(count=60, most=40):
    noise = random.Random(0)
    return [" ".join(noise.choices(WORDS[:9], k=noise.randint(1, most))) for _ in range(count)]


def seq2seq_case(folder):
    data = write_csv(folder / "a.csv", [("a", "b"), *((text, text) for text in sentences())])
    return seq2seq, settings(seq2seq, data=str(data), source="a", target="b", width=16)


def classify_case(folder):
    data = write_csv(folder / "a.csv", [("text", "label"), *((text, len(text) % 3) for text in sentences())])
    return classify, settings(classify, data=str(data), model=str(save_encoder(folder / "model")))


def pairs_case(folder):
    data = write_csv(folder / "a.csv", [("prompt", "completion"), *((text, text) for text in sentences())])
    return finetune, settings(finetune, data=str(data), model=str(save_causal(folder / "model")))


def chat_case(folder):
    (folder / "a.json").write_text(json.dumps([{"instruction": text, "output": text} for text in sentences()]))
    return finetune, settings(finetune, data=str(folder / "a.json"), model=str(save_chat(folder / "model")), lora=2)


def resnet_case(folder):
    return images, settings(images, data=str(write_folders(folder)), width=8, min_crop=1, randaugment=0)


def vit_case(folder):
    return images, settings(images, data=str(write_folders(folder)), model="vit", depth=1, min_crop=1, randaugment=0)


@pytest.fixture(scope="module", params=[seq2seq_case, classify_case, pairs_case, chat_case, resnet_case, vit_case])
def case(request, tmp_path_factory):
    task, cfg = request.param(tmp_path_factory.mktemp("case"))
    splits, meta = task.load_data(cfg)
    torch.manual_seed(0)
    return task, cfg, splits["train"], task.build_model(cfg, meta), meta


def one_pass(case, static, training):
    """Its totals and gradients, and what it waited for."""
    task, cfg, split, model, _ = case
    cfg.cuda_graphs = static
    batch = split.__getitems__([1, 2, 3, 5, 8, 13])
    model.train(training).zero_grad()
    with Waits() as waits, torch.set_grad_enabled(training):
        pairs = task.run_batch(model, batch, cfg)
        if training:
            pairs["loss"][0].backward()
    totals = {name: [torch.as_tensor(part).double() for part in pair] for name, pair in pairs.items()}
    return totals, [weight.grad for weight in model.parameters()], waits.found


@pytest.mark.parametrize("training", [True, False])
def test_the_static_pass_never_waits_and_equals_the_fast_one(case, training):
    *static, waits = one_pass(case, True, training)
    *fast, fast_waits = one_pass(case, False, training)
    assert waits == []
    assert fast_waits or case[0] is images  # so the check can fail
    torch.testing.assert_close(static, fast, rtol=1e-4, atol=1e-4)


def test_a_gpu_gets_a_few_lengths_and_a_cpu_no_padding(case, monkeypatch):
    task, cfg, split, *_ = case
    cfg.cuda_graphs = False

    def widths():
        return {split.__getitems__([row])[0].shape[1] for row in range(len(split))}

    assert len(widths()) > 20 or task is images
    monkeypatch.setattr(cfg, "device", torch.device("cuda"))
    assert len(widths()) <= 6


def test_lengths_round_up_but_never_past_the_longest_row():
    assert sorted({rounded_up(length) for length in range(1, 200)}) == [16, 24, 32, 48, 64, 96, 128, 192, 256]
    assert all(length <= rounded_up(length) < 1.5 * length for length in range(16, 5000))
    rows, cfg = TokenRows([[1] * 17, [1] * 50]), settings(seq2seq, cuda_graphs=True)
    assert (rows.width([0], cfg), rows.width([0], cfg, spare=1), rows.width([1], cfg)) == (24, 17, 50)


def test_decoding_does_without_cudnn_attention(case):
    task, cfg, split, model, meta = case
    if task not in (seq2seq, finetune):
        return
    with Waits() as waits, torch.no_grad():
        task.preview(model.eval(), split.__getitems__([0]), {}, cfg, meta)
    assert waits.cudnn_attention == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_the_gpts_sample_waits_once_and_is_the_same_at_one_shape():
    cfg = settings(train, width=16, layers=1, heads=2, context=12, predict="Once")
    model = train.build_model(cfg, {}).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    texts, shapes = [], set()
    model.register_forward_pre_hook(lambda _, inputs: shapes.add(inputs[0].shape))
    for cfg.cuda_graphs in (False, True):
        shapes.clear()
        torch.manual_seed(0)
        with Waits() as waits, torch.no_grad():
            texts.append(sample(model, cfg, {}))
        assert (waits.found, waits.cudnn_attention) == (["lift_fresh"], {False})  # the prompt
    assert texts[0] == texts[1]
    assert shapes == {(1, 12)}


def test_mixup_draws_the_same_noise_on_the_device(tmp_path):
    task, cfg = resnet_case(tmp_path)
    cfg.mixup = 0.4
    splits, meta = task.load_data(cfg)
    np.random.seed(0)
    assert one_pass((task, cfg, splits["train"], task.build_model(cfg, meta), meta), True, True)[2] == []
    assert np.random.rand() == np.random.RandomState(0).rand()
    torch.manual_seed(0)
    shares = [mixup(torch.zeros(20_000, 1, 1, 1), 0.4, on_device)[1].sort().values for on_device in (False, True)]
    torch.testing.assert_close(*shares, rtol=0, atol=0.01)


@pytest.mark.parametrize("deterministic", [False, True])
def test_our_resnet_is_channels_last_and_cudnn_tunes_unless_deterministic(deterministic, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", deterministic)
    meta = {"labels": ["a", "b"], "size": 16, "mean": [0.5] * 3, "std": [0.25] * 3}
    weight = next(images.build_model(settings(images, deterministic=deterministic), meta).parameters())
    assert weight.is_contiguous(memory_format=torch.channels_last) and not weight.is_contiguous()
    assert torch.backends.cudnn.benchmark != deterministic


def tiny(auto_class, model_type, **changes):
    sizes = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
    sizes |= {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.3}
    torch.manual_seed(0)
    return auto_class.from_config(transformers.AutoConfig.for_model(model_type, **sizes, **changes)).eval()


def uneven_rows():
    """Rows with a common opening, several answers and padding."""
    torch.manual_seed(0)
    inputs, targets = torch.randint(1, 30, (2, 5, 20))
    inputs[:, :4] = inputs[0, :4]
    targets[:, :6] = targets[:, 9:11] = -100
    return inputs, targets.masked_fill(torch.arange(20) >= torch.tensor([[8], [20], [13], [7], [16]]), -100)


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("model_type", sorted(causal_loss.PLAIN_DECODERS))
def test_each_listed_decoder_can_be_packed_and_run_without_a_wait(model_type, monkeypatch):
    monkeypatch.setattr(causal_loss, "PACK_TOKENS", 20)  # for packs of two rows, and one alone
    model, (inputs, targets) = tiny(transformers.AutoModelForCausalLM, model_type), uneven_rows()
    expected = causal_loss.summed_loss(model(inputs).logits, targets)
    assert causal_loss.gains_from_packing(model, targets)
    assert causal_loss.shared_opening(inputs, targets) == 4
    torch.testing.assert_close(causal_loss.packed_loss(model, inputs, targets), expected)
    with Waits() as waits:
        loss = causal_loss.padded_loss(model, inputs, targets)
    assert waits.found == []
    torch.testing.assert_close(loss, expected)


@pytest.mark.parametrize(("model_type", "changes"), [("mistral", {"sliding_window": 5}), ("bloom", {})])
def test_other_decoders_are_not_packed(model_type, changes):
    model, (inputs, targets) = tiny(transformers.AutoModelForCausalLM, model_type, **changes), uneven_rows()
    loss, _ = finetune.run_batch(model, (inputs, targets), settings(finetune))["loss"]
    torch.testing.assert_close(loss, causal_loss.summed_loss(model(inputs).logits, targets))


@pytest.mark.parametrize("model_type", sorted(classify.PLAIN_ENCODERS))
def test_each_listed_encoder_runs_without_a_wait(model_type):
    model = tiny(transformers.AutoModelForSequenceClassification, model_type)
    ids = torch.randint(1, 30, (3, 9)).masked_fill(torch.arange(9) >= torch.tensor([[9], [2], [5]]), classify.PADDING)
    with Waits() as waits:
        logits = classify.logits_of(model, ids, static=True)
    assert waits.found == []
    torch.testing.assert_close(logits, classify.logits_of(model, ids))
