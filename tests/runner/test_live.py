"""``pipeline.run(net, data=loader)``."""

import itertools
import json
import random
import threading
from contextlib import contextmanager
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import pipeline
from pipeline import PipelineError
from pipeline.core.cache import Cache
from pipeline.core.verbosity import quiet_datasets
from pipeline.runner.inputs import gather_inputs
from pipeline.runner.request import RunRequest
from tests.small import WORDS, Small

SIZES = {"data.calibration.size": 16, "data.evaluation.size": 40}
QUICK = {**SIZES, "latency.runs": 2, "report.diagnose": "never"}
X = torch.randn(90, 8, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
PAIRS = TensorDataset(X, Y)
LABEL_OF = {row.numpy().tobytes(): int(label) for row, label in PAIRS}


def classifier():
    """Right on every row of ``X``."""
    net = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 64), nn.Dropout(), nn.Linear(64, 3))
    with torch.no_grad():
        for layer in (net[1], net[3]):
            nn.init.eye_(layer.weight), layer.bias.zero_()
    return net


class Takes(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.net, self.forward = classifier(), forward.__get__(self)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(PAIRS)


@pytest.fixture
def opened(tmp_path):
    """A run, up to its first pass."""

    @contextmanager
    def opened(model, data, **overrides):
        request = RunRequest(
            data, None, tmp_path / "out", tmp_path / "cache", None, SIZES | overrides, None
        )
        checked = request.check(model)
        with checked.hooks() as hooks, quiet_datasets():
            yield gather_inputs(
                checked.recipe, hooks, True, Cache(tmp_path / "cache"), checked.live
            )

    return opened


@pytest.fixture
def inputs_of(opened):
    def inputs_of(model, data, **overrides):
        with opened(model, data, **overrides) as inputs:
            return inputs

    return inputs_of


@pytest.fixture
def live(tmp_path):
    def live(model, data, baseline=None, **overrides):
        folders = {"output": tmp_path / "out", "cache": tmp_path / "cache"}
        return pipeline.run(
            model, data=data, overrides=QUICK | overrides, baseline=baseline, **folders
        )

    return live


def column(store, name):
    return [batch.arrays[name] for batch in store]


def digests(inputs):
    return inputs.calibration.data.store.digests, inputs.evaluation.data.store.digests


def state_of(net):
    tensors = [*net.named_parameters(), *net.named_buffers()]
    return [
        [(n, id(t), t.dtype, t.requires_grad, t.float().tolist()) for n, t in tensors],
        [(n, id(m), m.training, [*vars(m)], [*m._forward_hooks]) for n, m in net.named_modules()],
        [torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()],
    ]


def test_a_module_in_training_runs_and_is_left_as_it_was(live, tmp_path):
    net = classifier().bfloat16()
    net[2].eval(), net[1].bias.requires_grad_(False)
    net.lock = threading.Lock()
    net[3].register_forward_hook(lambda part, inputs, output: output * 2)
    loader = DataLoader(PAIRS, batch_size=7, shuffle=True, drop_last=True, num_workers=1)
    wrapped = nn.DataParallel(net)
    before = state_of(wrapped)
    report = live(wrapped, loader)
    assert state_of(wrapped) == before
    assert [stage.metrics["top1"].value > 0.9 for stage in report.stages[::2]] == [True, True]
    assert (report.model, report.data.evaluation.n) == ("Sequential", 40)
    written = (tmp_path / "out/model.onnx").read_bytes()
    assert live(wrapped, loader, baseline=report).baseline.verdict == "pass"
    assert (tmp_path / "out/model.onnx").read_bytes() == written

    tags = []
    page = HTMLParser()
    page.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    page.feed(report.model_copy(update={"summary": "<script>"})._repr_html_())
    assert [tag for tag, _ in tags] == ["p", "b", "iframe"]
    assert "Accuracy, latency and size" in tags[-1][1]["srcdoc"]
    assert report.summary in repr(report) and len(repr(report)) < 1000


def test_a_failed_run_and_a_zoo_entry_leave_the_module_as_it_was(live, inputs_of, monkeypatch):
    net = classifier()
    before = state_of(net)
    with pytest.raises(PipelineError, match=r"cannot call Sequential.forward\(input\) .*\[5\]"):
        live(net, TensorDataset(X[:, :5], Y))
    entry = pipeline.models.zoo.registry.ZooEntry(
        lambda: net, lambda: {"x": X[:2]}, lambda y: y, None, None
    )
    monkeypatch.setitem(pipeline.model_zoo, "mine", entry)
    assert inputs_of({"model": "mine"}, PAIRS).signature.class_count == 3
    assert state_of(net) == before


def rows(**more):
    return [
        {"idx": i, "path": f"{i}.png", "features": X[i], **{k: v[i] for k, v in more.items()}}
        for i in range(len(X))
    ]


def simple(self, x):
    return self.net(x)


@pytest.mark.parametrize(
    ("forward", "data", "count"),
    [
        (simple, PAIRS, 1),
        (simple, Stream(), 1),
        (simple, DataLoader(Stream(), batch_size=7), 1),
        (simple, list(PAIRS), 1),
        (simple, list(DataLoader(PAIRS, batch_size=7)), 1),
        (simple, (batch for batch in DataLoader(PAIRS, batch_size=1)), 1),
        (simple, (X.double().numpy(), Y.numpy()), 1),
        (simple, {"train": Subset(PAIRS, range(30)), "val": Subset(PAIRS, range(30, 90))}, 1),
        (simple, TensorDataset(Y, X), 1),
        (simple, TensorDataset(X, Y, torch.arange(90)), 1),
        (simple, TensorDataset(X, nn.functional.one_hot(Y).float()), 1),
        (simple, DataLoader(rows(target=Y), batch_size=7), 1),
        (lambda self, x, mask=None: self.net(x), PAIRS, 1),
        (lambda self, x, mask=None: self.net(x * mask), TensorDataset(X, X * 0 + 1, Y), 2),
        (lambda self, x, target: self.net(x + target), TensorDataset(X, X * 2, Y), 2),
        (lambda self, x, z: self.net(x + z), [((x, x), y) for x, y in PAIRS], 2),
        (lambda self, both: self.net(both[0] + both[1]), [((x, x), y) for x, y in PAIRS], 2),
        (lambda self, *all: self.net(all[0]), PAIRS, 1),
        (lambda self, batch: {"loss": 0, "logits": self.net(batch["features"])}, rows(y=Y), 1),
        (lambda self, **batch: (self.net(batch["features"]), None), rows(labels=Y), 1),
    ],
)
def test_each_sample_keeps_its_label(inputs_of, forward, data, count):
    inputs = inputs_of(Takes(forward), data)
    name, *others = inputs.signature.names
    store = inputs.evaluation.data.store
    assert (len(others) + 1, len(store)) == (count, 40)
    assert store.labels == [LABEL_OF[x.tobytes()] for x in column(store, name)]
    assert set.isdisjoint(*map(set, digests(inputs)))


class Augmented(Dataset):
    def __len__(self):
        return 10**12

    def __getitem__(self, index):
        return X[index % 90] + torch.rand(8) + np.random.rand() + random.random(), Y[index % 90]


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(PAIRS, batch_size=random.randint(2, 9), shuffle=True, drop_last=True),
        lambda: DataLoader(Augmented(), batch_size=4),
        lambda: iter(list(DataLoader(PAIRS, batch_size=7, shuffle=True))),
        lambda: itertools.cycle(list(DataLoader(PAIRS, batch_size=45, shuffle=True))),
    ],
)
def test_the_same_data_gives_the_same_samples(inputs_of, make):
    first, again = (digests(inputs_of(classifier(), make())) for _ in range(2))
    fewer = digests(inputs_of(classifier(), make(), **{"data.evaluation.size": 20}))
    assert first == again and len({*first[0], *first[1]}) == 56
    assert fewer[0] == first[0] and set(fewer[1]) < set(first[1])


def test_a_random_stream_loses_no_batch(inputs_of):
    inputs = inputs_of(classifier(), (torch.randn(10, 8) for _ in range(3)))
    assert [*map(len, digests(inputs))] == [15, 15]


def test_a_datasets_class_names_are_matched_to_a_recipes_model(inputs_of, tmp_path):
    import datasets

    small = Small(tmp_path)
    labels = [int("good" in text) for text in TEXTS]
    kinds = {"text": datasets.Value("string"), "mood": datasets.ClassLabel(names=["yes", "no"])}
    data = datasets.Dataset.from_dict({"text": TEXTS, "mood": labels}, datasets.Features(kinds))
    store = inputs_of(small.recipe(model=str(small.text_model())), data).evaluation.data.store
    good = WORDS.index("good")
    assert store.labels == [int(good not in ids) for ids in column(store, "input_ids")]


def test_only_the_samplers_rows_are_used(inputs_of):
    generator = torch.Generator().manual_seed(1)
    state = generator.get_state()
    sampler = torch.utils.data.SubsetRandomSampler(range(60, 90), generator)
    inputs = inputs_of(classifier(), DataLoader(PAIRS, batch_size=4, sampler=sampler))
    seen = {
        x.tobytes()
        for part in (inputs.calibration, inputs.evaluation)
        for x in column(part.data.store, "input")
    }
    assert seen == {x.numpy().tobytes() for x in X[60:]}
    assert generator.get_state().equal(state)


@pytest.mark.parametrize(
    ("labels", "task", "is_used"),
    [
        ((X[:, :3] > 0).float(), "multi-label", True),
        (X[:, :3], "regression", True),
        (X, "tensors", False),
    ],
)
def test_the_labels_say_what_the_head_is_for(inputs_of, labels, task, is_used):
    inputs = inputs_of(classifier(), TensorDataset(X, labels))
    assert inputs.signature.task == task
    assert (None not in inputs.evaluation.data.store.labels) == is_used
    assert any("were not used" in warning for warning in inputs.warnings()) != is_used


NOTEBOOK = """
import torch
LIMIT = 50
def clip(x): return (lambda y: y.clamp(max=LIMIT + 1))(x)
class Net(torch.nn.Module):
    FLOOR = -50
    def __init__(self, net): super().__init__(); self.net = net
    def head(self, x): return clip(x).clamp(min=self.FLOOR * 2)
    def forward(self, x): return self.head(self.net(x))
"""


def test_edits_are_noticed(live, tmp_path):
    inner, data = classifier(), TensorDataset(X.clone(), Y)

    def exported(code=NOTEBOOK):
        exec(code, scope := {"__name__": "__main__"})
        report = live(scope["Net"](inner), data, passes=["export", "optimize"])
        return report.provenance.export, set(tmp_path.glob("cache/*/*/"))

    first = exported()
    assert exported() == first
    # None of these changes an output on this data.
    for old, new in (("= 50", "= 60"), ("+ 1", "+ 2"), ("-50", "-60"), ("* 2", "* 3")):
        assert exported(NOTEBOOK.replace(old, new))[0] != first[0], old
    inner[1].weight.data[-1] += 1
    assert exported()[0] != first[0]


def test_edited_samples_are_noticed(inputs_of):
    data = TensorDataset(X.clone(), Y)
    first = digests(inputs_of(classifier(), data))
    data.tensors[0].mul_(2)
    assert digests(inputs_of(classifier(), data)) != first


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (42, PAIRS, "a dict or a torch.nn.Module, but got 42"),
        (nn.Linear, PAIRS, "but got the class Linear"),
        (classifier(), None, "Sequential needs samples"),
        (classifier(), 42, "data: expected a path"),
        (classifier(), iter([]), "is empty"),
        (classifier(), {"source": "images"}, "Options go in overrides"),
        (classifier(), ["a text"] * 3 + ["more"], "does not say how a text"),
        (classifier(), (1 / n for n in [0]), r"the generator.*ZeroDivisionError"),
        (Takes(lambda self, x: self.net(x).sum()), PAIRS, "no tensor with a row for each sample"),
    ],
)
def test_mistakes_are_named(live, model, data, message):
    with pytest.raises(PipelineError, match=message):
        live(model, data)


def test_a_module_takes_a_file_and_a_recipe_takes_a_loader(inputs_of, tmp_path):
    np.savez(tmp_path / "rows.npz", features=X, y=Y)
    store = inputs_of(classifier(), tmp_path / "rows.npz").evaluation.data.store
    assert store.labels == [LABEL_OF[x.tobytes()] for x in column(store, "features")]
    small, images = Small(tmp_path), X[:, :1, None, None].expand(-1, 3, 4, 4)
    for data in (
        DataLoader(TensorDataset(images, Y), 7),
        iter(DataLoader(TensorDataset(images, Y), 7)),
    ):
        store = inputs_of(small.recipe(), data).evaluation.data.store
        assert store.labels == [
            Y[X[:, 0] == x.flat[0]].item() for x in column(store, "pixel_values")
        ]
    with pytest.raises(PipelineError, match=r"takes 'pixel_values', but a sample holds '0'"):
        inputs_of(small.recipe(), PAIRS)


@pytest.fixture(scope="module")
def bert_folder(tmp_path_factory):
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, initializer_range=0.2, **sizes)
    folder = tmp_path_factory.mktemp("bert")
    BertForSequenceClassification(config).save_pretrained(folder)
    BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return folder


TEXTS = [" ".join(words) for n in (1, 2, 3) for words in itertools.product(WORDS[5:], repeat=n)]


def test_a_transformers_targets_are_not_its_inputs(inputs_of, bert_folder):
    import transformers

    config = transformers.AutoConfig.from_pretrained(bert_folder)
    batch = transformers.AutoTokenizer.from_pretrained(bert_folder)(
        TEXTS, padding=True, return_tensors="pt"
    )
    ids, mask = batch["input_ids"], batch["attention_mask"]
    spans = {**batch, "start_positions": ids[:, 0], "end_positions": ids[:, 0]}
    assert set(inputs_of(transformers.BertForQuestionAnswering(config), spans).signature.names) == {
        *batch
    }
    hidden = {**batch, "labels": ids.where(torch.arange(ids.shape[1]) == 1, -100)}
    store = inputs_of(transformers.BertForMaskedLM(config), hidden).evaluation.data.store
    assert store.labels == [{"position": 1, "token": x[0, 1]} for x in column(store, "input_ids")]
    # The folder's model also takes token_type_ids, which the third item is not.
    store = inputs_of({"model": str(bert_folder)}, (ids, mask, ids[:, 1] % 2)).evaluation.data.store
    assert store.labels == [x[0, 1] % 2 for x in column(store, "input_ids")]
    assert not any(x.any() for x in column(store, "token_type_ids"))


@pytest.mark.slow
def test_an_adapted_transformer_with_a_padding_collator(live, bert_folder, tmp_path):
    import datasets
    import onnxruntime
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(bert_folder)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(bert_folder)
    net = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    texts = datasets.Dataset.from_dict({"text": TEXTS, "label": [len(t) % 2 for t in TEXTS]})
    tokens = texts.map(lambda row, i: {**tokenizer(row["text"]), "idx": i}, with_indices=True)
    collate = transformers.DataCollatorWithPadding(tokenizer)
    loader = DataLoader(tokens.remove_columns("text"), 8, shuffle=True, collate_fn=collate)
    before = state_of(net), base.config.to_dict(), base.config._attn_implementation
    reports = [live(net, data, passes=["export"]) for data in (loader, tokens, texts)]
    assert (state_of(net), base.config.to_dict(), base.config._attn_implementation) == before
    assert len({report.stages[0].metrics["accuracy"].value for report in reports}) == 1
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["architectures"] == ["BertForSequenceClassification"]
    batch = tokenizer(["good " * 20, "bad"], padding=True, return_tensors="pt")
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    (logits,) = session.run(None, {name: x.numpy() for name, x in batch.items()})
    np.testing.assert_allclose(logits, net.eval()(**batch).logits.detach(), atol=1e-4)


@pytest.mark.slow
def test_a_sentence_transformer_equals_its_own_encode(live, bert_folder, tmp_path):
    import onnxruntime
    from sentence_transformers import SentenceTransformer

    net = SentenceTransformer(str(bert_folder))
    assert live(net, TEXTS, passes=["export"]).task == "embeddings"
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    batch = net.tokenizer(TEXTS[::30], padding=True, return_tensors="np")
    feed = {spec.name: batch[spec.name] for spec in session.get_inputs()}
    np.testing.assert_allclose(
        session.run(["sentence_embedding"], feed)[0], net.encode(TEXTS[::30]), atol=1e-4
    )


@pytest.mark.slow
def test_a_compiled_module_on_signals_of_any_length(live):
    net = nn.Sequential(nn.Conv1d(2, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    signals = [(torch.randn(2, 20 + n), n % 16) for n in range(60)]
    report = live(torch.compile(net), signals)
    assert report.stages[-1].metrics["snr_db"].value > 25


@pytest.mark.slow
def test_a_transformer_prepares_an_image_folder_itself(live, tiny_vit, image_folder):
    from transformers import AutoModelForImageClassification

    report = live(AutoModelForImageClassification.from_pretrained(tiny_vit), image_folder)
    assert report.stages[-1].metrics["top1"].value > 0.85
    assert {"config.json", "preprocessor_config.json"} < set(report.files)
