"""What a run without a record trained on is not scored as new."""

import json

import pytest
from tiny_models import new_cfg, turns, write_lines

from tasks import finetune
from trueloop.language import corpus, pretrained

NEW = {"val_fraction": 0.2, "run_format": 4, "given": set()}


@pytest.mark.parametrize("form", ["text", "pairs", "chats"])
def test_a_warm_start_on_the_same_file_is_refused_unless_told(form, tmp_path):
    rows = [{"prompt": f"box {number}", "completion": "shut"} for number in range(30)]
    data = write_lines(
        tmp_path / "a.jsonl", rows if form == "pairs" else [{"messages": turns(*row.values())} for row in rows]
    )
    if form == "text":
        data = tmp_path / "a.txt"
        data.write_text("".join(f"This is the box with the number {number}.\n" for number in range(30)))
    first = {"data": str(data), "seed": 0, "val_fraction": 0.1, "test_fraction": 0}
    before = corpus.read(new_cfg(finetune, run_format=2, **first))
    meta = {"columns": before.columns, "digest": before.digest()}
    start = {"data": data, "meta": meta, "warm_start": True, "init_from": "old", "first_settings": first} | NEW
    with pytest.raises(ValueError, match="--init-from"):
        corpus.read(new_cfg(finetune, **start))
    assert corpus.read(new_cfg(finetune, **start, split_copies=True)).splits["val"][0]


def test_so_is_a_model_that_such_a_run_wrote(tmp_path):
    (tmp_path / "meta.json").write_text(json.dumps({"digest": "0"}))
    with pytest.raises(ValueError, match=r"--model .* has no record"):
        pretrained.for_splitting(new_cfg(finetune, model=tmp_path, **NEW))
    for allowed in ({"split_copies": True}, {"run_format": 3}):
        assert pretrained.for_splitting(new_cfg(finetune, model=tmp_path, **NEW | allowed)).meta == {"trained": []}
