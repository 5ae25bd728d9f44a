"""How a metric is named, and how one number is written."""

from pipeline.evaluate.intervals import Estimate

# Each metric's title, the factor that it is shown with, and its format.
METRICS = {
    "top1": ("Top-1", 100, ".1f"),
    "top5": ("Top-5", 100, ".1f"),
    "accuracy": ("Accuracy", 100, ".2f"),
    "exact_match": ("Exact match", 100, ".2f"),
    "f1": ("F1", 100, ".2f"),
    "spearman": ("Spearman", 1, ".4f"),
    "auc": ("AUC", 1, ".4f"),
    "log_loss": ("Log loss", 1, ".4f"),
    "agreement": ("Agreement with fp32", 100, ".1f"),
    "kl": ("KL from fp32", 1, ".2g"),
    "cosine": ("Cosine to fp32", 1, ".4f"),
    "snr_db": ("Output SNR, dB", 1, ".1f"),
}


def is_percentage(name: str) -> bool:
    return name in METRICS and METRICS[name][1] == 100


def metric_title(name: str, with_unit: bool = False) -> str:
    title = METRICS[name][0] if name in METRICS else name
    return f"{title}, %" if with_unit and is_percentage(name) else title


def interval(estimate: Estimate | None, factor: float, style: str) -> str:
    if estimate is None:
        return ""
    value, low, high = (
        format(x * factor, style) for x in (estimate.value, estimate.low, estimate.high)
    )
    # One value, as an evaluate_func gives, has no interval.
    return value if estimate.n == 1 and low == high else f"{value} [{low}, {high}]"


def figure(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"
