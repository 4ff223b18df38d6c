"""JSON that trueloop did not write, or that holds a secret in a form of JSON's own."""

import json

import pytest
from helpers import run, toy

from trueloop.base import secrets
from trueloop.storage import weights


@pytest.mark.parametrize("secret", ["pässword", 'say "friend"', "back\\slash", "123456"])
def test_a_credential_is_masked_in_each_string_of_meta_and_in_no_number(tmp_path, monkeypatch, secret):
    monkeypatch.setattr(secrets, "known", {secret})
    numbers = {"mean": 0.91234567, "rows": 1234567, "name": 'a "b" \\'}
    weights.write_fact(tmp_path / "meta.json", {"sources": [f"db as {secret}"]} | numbers)
    assert json.loads((tmp_path / "meta.json").read_text()) == {"sources": ["db as ***"]} | numbers


@pytest.mark.parametrize("config", ['{"frozen": true}', "[1]", "5"])
def test_another_programs_config_is_not_taken_for_a_runs(tmp_path, config):
    (tmp_path / "best").mkdir()
    (tmp_path / "config.json").write_text(config)
    assert weights.frozen_checksum(tmp_path / "best") is None
    with pytest.raises(ValueError, match="is not a run folder"):
        run(*toy(tmp_path))
