"""The README's worked example."""

import re
import sys

from helpers import ROOT, TRAIN, execute, launcher, summary, with_trueloop


def test_editing_only_the_marked_section_makes_a_classifier(tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    above, _, below = re.split(r"^# ==== (?:Edit here|End of the task).*\n", TRAIN.read_text(), flags=re.MULTILINE)
    (tmp_path / "train.py").write_text(above + example + below)
    for command in ([*launcher(2), "train.py", "--stop-at", "20"], [sys.executable, "train.py"]):
        result = execute([*command, "--out", "run"], cwd=tmp_path, env=with_trueloop())
        assert result.returncode == 0, result.stderr
    assert "resuming" in result.stdout and summary(tmp_path / "run")["test/accuracy"] > 0.95
