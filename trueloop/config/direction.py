"""Whether a lower or a higher score is better, where its name says so and says nothing else."""

import re

from trueloop.messages import require
from trueloop.rules.folder import FolderRules
from trueloop.settings import Settings

LOWER = re.compile(
    r"\w*loss(es)?|err|errors?|[nr]*mse|rmsle|mae|s?mape|perplexity|ppl|nll|bp[bc]|brier|mismatch(es)?|wer|cer|fid|ece"
)
HIGHER = re.compile(
    r"acc\d*|accuracy|f1(score)?|top\d+|match(es)?|(roc|pr)?auc|auroc|auprc|r2|precision|recall|bleu\d?|rouge\w*|m?iou"
    r"|dice|spearman|pearson|ndcg|mrr|psnr|ssim"
)
NEUTRAL = re.compile(  # any other word may turn a score around, as in one_minus_accuracy or error_reduction
    r"mean|average|avg|median|total|macro|micro|weighted|balanced|normalized|root|squared?|abs(olute)?|percentage|log"
    r"|score|rate|exact|top|at|per|k|l?\d+|roc|pr|word|char(acter)?|token|pixel|class|val|cross|entropy"
)
TURNING = re.compile(r"neg\w*|minus|inv\w*|recip\w*|one|\d+|non?|not|anti|in|un")


def full_name(monitor: str) -> str:
    """A score without a split is one of validation."""
    return monitor if "/" in monitor else f"val/{monitor}"


def words_of(part: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", part).lower())


def says_no_more(name: str) -> bool:
    """Than which score it is, up to the part that tells the direction."""
    for words in map(words_of, name.split("/")[1:]):
        if any(map(is_known, words)):
            is_plain = not re.search(r"(?<!log)(?<=[a-z])loss", " ".join(words))  # unlike "negloss"
            return is_plain and not words[0].isdigit() and all(is_known(w) or NEUTRAL.fullmatch(w) for w in words)
    return False


def is_a_kind_of_loss(name: str) -> bool:
    """Such as "recon_loss". It is only a guess, which a value below 0 overturns."""
    *qualifiers, last = words_of(name.split("/")[-1]) or [""]
    return last in ("loss", "error") and not any(map(TURNING.fullmatch, qualifiers))


def told_by(name: str) -> str | None:
    """Gives "min", "max", or None if unsure. In "dice_loss" and "top1_error" the last word decides."""
    for part in name.split("/")[1:]:  # "val/loss/accuracy" is the loss of a variable called accuracy
        modes = ["min" if LOWER.fullmatch(word) else "max" for word in words_of(part) if is_known(word)]
        if modes:
            return modes[-1] if modes[-1] == "min" or "min" not in modes else None
    return None


def is_known(word: str) -> bool:
    return bool(LOWER.fullmatch(word) or HIGHER.fullmatch(word))


def in_format_1(name: str) -> str | None:
    """That format's runs went by parts of words."""
    parts = {"min": "loss|err|mse|mae|perplexity", "max": "acc|f1|top|match|auc|r2|score"}
    return next((mode for mode, pattern in parts.items() if re.search(pattern, name)), None)


def of(cfg: Settings) -> str | None:
    name, rules = cfg.monitor, FolderRules.of(cfg)
    if cfg.monitor_mode or (rules.direction_needs_every_word and not (says_no_more(name) or is_a_kind_of_loss(name))):
        return cfg.monitor_mode
    return told_by(name) if rules.direction_by_whole_words else told_by(name) or in_format_1(name)


def monitored_score(cfg: Settings, scores: dict[str, float]) -> float:
    """With the sign that makes lower better."""
    name = cfg.monitor
    choices = [choice for choice in scores if not choice.startswith("test")]
    require(name in choices, f"--monitor must be a validation score: {', '.join(choices)}")
    mode = of(cfg)
    is_guessed = FolderRules.of(cfg).direction_needs_every_word and not (cfg.monitor_mode or says_no_more(name))
    require(
        mode and not (is_guessed and scores[name] < 0),
        f"say whether a lower or a higher {name} is better, with --monitor-mode min or max",
    )
    return scores[name] if mode == "min" else -scores[name]


def is_monitored(cfg: Settings, held_out: list[str]) -> bool:
    """Whether probes choose the best weights. Test rows select nothing."""
    asked = "val" in held_out or cfg.monitor != "val/loss"
    return bool(cfg.eval_every and asked and any(not name.startswith("test") for name in held_out))
