"""What a metric is called, which way is better, and how it is written."""

from collections.abc import Iterable

from pydantic import BaseModel


class Metric(BaseModel, frozen=True):
    name: str
    title: str
    is_percentage: bool = False
    """Whether it runs from 0 to 1, and is shown from 0 to 100."""
    style: str = ".4g"
    higher_is_better: bool = True
    is_relative: bool = False
    """Whether a loss is a share of fp32's value, and not a difference."""

    @property
    def factor(self) -> int:
        return 100 if self.is_percentage else 1

    @property
    def loss_title(self) -> str:
        return f"{self.title} {'drop' if self.higher_is_better else 'rise'}"

    @property
    def title_with_unit(self) -> str:
        return f"{self.title}, %" if self.is_percentage else self.title


NO_METRIC = Metric(name="", title="Accuracy")
"""The main metric of a task that has only the user's."""
TOP1 = Metric(name="top1", title="Top-1", is_percentage=True, style=".1f")
TOP5 = Metric(name="top5", title="Top-5", is_percentage=True, style=".1f")
ACCURACY = Metric(name="accuracy", title="Accuracy", is_percentage=True, style=".2f")
F1 = Metric(name="f1", title="F1", is_percentage=True, style=".2f")
SPEARMAN = Metric(name="spearman", title="Spearman", style=".4f")
AUC = Metric(name="auc", title="AUC", style=".4f")
NEIGHBOURS = Metric(name="neighbours", title="Neighbours kept", is_percentage=True, style=".1f")

FIDELITY = (
    NEIGHBOURS,
    Metric(name="agreement", title="Agreement with fp32", is_percentage=True, style=".1f"),
    Metric(name="kl", title="KL from fp32", style=".2g", higher_is_better=False),
    Metric(name="cosine", title="Cosine to fp32", style=".4f"),
    Metric(name="snr_db", title="Output SNR, dB", style=".1f"),
)
"""The metrics that need no labels."""


def find_metric(name: str, own: Iterable[Metric] = ()) -> Metric:
    """Find a metric among the task's ``own`` and those of fidelity. A hook's has only a name."""
    return next((m for m in (*own, *FIDELITY) if m.name == name), Metric(name=name, title=name))
