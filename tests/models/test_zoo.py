import pytest

from pipeline import model_zoo
from pipeline.models.find import find_model
from pipeline.models.zoo import registry


def test_every_entry_is_listed(cli):
    out = cli("zoo", "list")[1]
    families = ("transformers_vit", "transformers_bert", "deepfm", "dlrm")
    assert [sum(line.startswith(f) for line in out.splitlines()) for f in families] == [3, 8, 5, 5]
    assert "google/vit-base-patch16-224" in out


def test_a_missing_package_comes_with_its_install_line(cli, monkeypatch):
    monkeypatch.setattr(registry, "find_spec", lambda name: None)
    for command in (("list",), ("check", "dlrm_over")):
        code, out, _ = cli("zoo", *command)
        assert code == 0
        assert "pip install --no-deps torchrec" in out


# Tracing takes most of the suite's time. These stand for their families.
QUICK = {"transformers_bert", "transformers_vit_for_image_classification"}
QUICK |= {"deepfm_simpledeepfmnn", "dlrm"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow])
        for name in model_zoo
        if name != "vit-base"
    ],
)
def test_every_entry_matches_pytorch(cli, name):
    if missing := model_zoo[name].model_fn.missing:
        pytest.skip(missing)
    code, out, _ = cli("zoo", "check", f"[{name[0]}]{name[1:]}")
    assert (code, out.split()[:2]) == (0, [name, "ok"]), out


def test_labels_in_an_example_are_neither_an_input_nor_a_reason_for_a_loss():
    name = "transformers_vit_for_image_classification"
    assert "labels" in model_zoo[name].data_gen_fn()
    source = find_model(name).load()
    assert list(source.example) == ["pixel_values"]
    assert list(source.call(source.example)) == ["logits"]


def test_a_wrong_export_fails_the_check(cli, tmp_path):
    (tmp_path / "mine.py").write_text("""
import torch
from pipeline import model_zoo

class Fickle(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 if torch.compiler.is_exporting() or len(x) < 5 else 2)

model_zoo.register("fickle", lambda: Fickle(8, 8), lambda: {"x": torch.ones(1, 8)}, lambda y: y)
""")
    try:
        code, out, _ = cli("zoo", "check", "fickle", "--script", "mine.py")
    finally:
        del model_zoo["fickle"]
    assert (code, out.split()[:2]) == (1, ["fickle", "FAILED"])
