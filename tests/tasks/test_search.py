"""Retrieval and reranking on BEIR folders, against pytrec_eval."""

import gzip
import json
import shutil
import tracemalloc

import numpy as np
import pytest
import pytrec_eval

import pipeline
from pipeline import PipelineError
from pipeline.data.sources.beir.bm25 import bm25_scores
from pipeline.data.sources.beir.files import read_judgements
from pipeline.tasks.relevance import Ranking, best_first, score_rankings
from tests.graphs import graph, ints, normal
from tests.small import Small

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ask", "tell"]
WORDS = [*SPECIAL, *(f"w{number}" for number in range(150))]
TABLE = normal(len(WORDS), 48)
PROMPTS = {"query": "ask ", "document": "tell "}
MEASURES = {"ndcg10": "ndcg_cut_10", "recall10": "recall_10", "recall100": "recall_100"}
INPUTS = "int64[n, t] input_ids, int64[n, t] attention_mask"
SUM = "rows = Gather(table, input_ids)  sum = ReduceSum<keepdims=0>(rows, one)"
SWAP = """
import onnx
Registry.register_pass("swap")(lambda model, file: onnx.load(file))
"""


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in rows))


class Collection(Small):
    """Each query is some words of a document, which is relevant, as is the next one."""

    def __init__(self, folder, documents=130, queries=60):
        self.folder, self.images = folder, folder / "beir"
        random = np.random.default_rng(0)
        texts = [random.choice(WORDS[len(SPECIAL) :], 8).tolist() for _ in range(documents)]
        self.documents = {f"d{n}": " ".join(words) for n, words in enumerate(texts)}
        self.queries = {
            str(n): " ".join(texts[n % documents][n // documents :][:4]) for n in range(queries)
        }
        grades = {
            str(n): {f"d{n % documents}": 2, f"d{(n + 1) % documents}": 1} for n in range(queries)
        }
        self.qrels, self.training = dict([*grades.items()][20:]), dict([*grades.items()][:20])
        self.model = self.saved("embedder", "y = Identity(sum)")
        self.write()

    def write(self):
        titled = ((name, *text.split(" ", 1)) for name, text in self.documents.items())
        corpus = ({"_id": name, "title": title, "text": text} for name, title, text in titled)
        write_lines(self.images / "corpus.jsonl", corpus)
        queries = ({"_id": name, "text": text} for name, text in self.queries.items())
        write_lines(self.images / "queries.jsonl", queries)
        for split, qrels in (("test", self.qrels), ("train", self.training)):
            rows = (f"{q}\t{d}\t{grade}" for q in qrels for d, grade in qrels[q].items())
            write_lines(self.images / f"qrels/{split}.tsv", ["query-id\tcorpus-id\tscore", *rows])

    def saved(self, name, body, width=48, inputs=INPUTS, table=TABLE, **constants):
        from transformers import BertTokenizer

        text = f"g ({inputs}) => (float[n, {width}] y) {{ {SUM}  {body} }}"
        folder = self._saved(name, graph(text, table=table, one=ints(1), **constants))
        BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
        return folder

    def reranker(self, width=1):
        """Scores a pair by the product of its two texts' vectors."""
        body = """kind = Cast<to=1>(token_type_ids)  second = Unsqueeze(kind, last)
            own = Mul(rows, second)  document = ReduceSum<keepdims=0>(own, one)
            query = Sub(sum, document)  both = Mul(query, document)  y = MatMul(both, head)"""
        head = np.tile(np.float32([0, -1, 1][-width:]), (48, 1))
        inputs = f"{INPUTS}, int64[n, t] token_type_ids"
        return str(self.saved("reranker", body, width, inputs, last=ints(-1), head=head))

    def swapped(self, *arguments, **constants):
        file = self.saved("other", *arguments, **constants) / "model.onnx"
        return {"script": SWAP, "passes": [{"swap": {"file": str(file)}}]}

    def expected(self, prompts=PROMPTS, query_table=TABLE, document_table=TABLE, is_cosine=True):
        queries = {q: vector(prompts["query"] + self.queries[q], query_table) for q in self.qrels}
        documents = {
            name: vector(prompts["document"] + text, document_table)
            for name, text in self.documents.items()
        }
        lengths = {name: np.linalg.norm(x) if is_cosine else 1 for name, x in documents.items()}
        found = {
            q: {name: float(asked @ x / lengths[name]) for name, x in documents.items()}
            for q, asked in queries.items()
        }
        return trec(self.qrels, found)


def vector(text, table=TABLE):
    return table[[WORDS.index(word) for word in f"[CLS] {text} [SEP]".split()]].sum(axis=0)


def trec(qrels, found):
    each = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.10,100"}).evaluate(found)
    return {ours: np.mean([x[name] for x in each.values()]) for ours, name in MEASURES.items()}


def metrics(report, stage=0):
    return {name: x.value for name, x in report.stages[stage].metrics.items() if name in MEASURES}


@pytest.fixture
def beir(tmp_path):
    return Collection(tmp_path)


def test_metrics_equal_pytrec_evals_with_ties_grades_and_absent_documents():
    random, names = np.random.default_rng(0), np.array([str(n) for n in range(300)])
    qrels = {
        str(q): {str(d): int(random.integers(-1, 4)) for d in random.integers(0, 330, q + 1)}
        for q in range(60)
    }
    scores = {q: random.integers(0, 8, 300) + 3.0 * np.isin(names, [*qrels[q]]) for q in qrels}
    rankings = [Ranking((0,), qrels[q], best_first(scores[q], names), 0) for q in qrels]
    ours = {k: x.table.mean() for k, x in score_rankings(rankings, [10, 100]).statistics.items()}
    found = {q: dict(zip(names.tolist(), row.tolist(), strict=True)) for q, row in scores.items()}
    assert ours == pytest.approx(trec(qrels, found), abs=1e-9)


def test_retrieval_searches_the_whole_corpus_and_calibrates_on_no_evaluation_query(beir):
    beir.queries["0"] = beir.queries["30"].upper()
    beir.documents["copy"] = beir.documents["d25"]
    beir.qrels["40"]["gone"] = 3
    beir.write()
    data = {"prompts": PROMPTS}
    report = beir.run(data, passes=["quantize"])
    assert (report.task, report.main_metric.name) == ("retrieval", "ndcg10")
    assert metrics(report) == pytest.approx(beir.expected(), abs=2e-3)
    assert (report.data.evaluation.n, report.data.calibration.n) == (40, 19)
    assert report.goals[0].measured.n == 40
    assert [x for x in report.warnings if "'gone'" in x and "lacks" in x]
    assert not [x for x in report.warnings if "left out" in x]
    store = beir.inputs(data, passes=["quantize"]).calibration.data.store
    assert [WORDS[x.arrays["input_ids"][0, 1]] for x in store] == ["ask", "tell"] * 19
    assert {label.get("query") for label in store.labels}.isdisjoint(beir.qrels)

    model = pipeline.load(beir.folder / "out")
    for prompt, word in (("query", "ask"), ("document", "tell"), (None, "tell")):
        (result,) = model.predict(["w1 w2"], prompt=prompt)
        np.testing.assert_allclose(result, vector(f"{word} w1 w2"), atol=0.1)
    with pytest.raises(PipelineError, match="Did you mean 'query'"):
        model.predict(["w1"], prompt="querry")


def test_new_queries_are_also_judged_in_the_old_index_and_shown_in_the_gallery(beir):
    table = TABLE + normal(*TABLE.shape, seed=2)
    swap = beir.swapped("y = Identity(sum)", table=table)
    report = beir.run({"prompts": PROMPTS}, **swap)
    final = report.stages[-1].metrics
    assert metrics(report, -1) == pytest.approx(beir.expected(PROMPTS, table, table))
    mixed = beir.expected(PROMPTS, table, TABLE)["ndcg10"]
    assert final["ndcg10_fp32_index"].value == pytest.approx(mixed) != final["ndcg10"].value
    flip, page = report.differences.flips[0], (beir.folder / "out/report.html").read_text()
    assert (flip.change, "relevant at" in flip.before) == ("lost", True)
    assert f">{beir.queries[flip.label.split(',')[0][1:]]}<" in page
    shutil.copytree(beir.folder / "out", beir.folder / "old")
    compared = pipeline.compare(beir.folder / "old", beir.run({"prompts": PROMPTS}))
    assert compared.goals[0].measured.value == pytest.approx(-report.goals[0].measured.value, 1e-4)


@pytest.mark.parametrize("prompt", ["ask", "tell", None])
def test_damage_to_queries_alone_or_to_documents_alone_does_not_pass(tmp_path, prompt):
    beir = Collection(tmp_path, documents=120, queries=470)
    body = """second = Gather<axis=1>(input_ids, one)  is_hit = Equal(second, prompt)
        damaged = Mul(sum, half)  y = Where(is_hit, damaged, sum)"""
    hit, half = ints(WORDS.index(prompt or "[PAD]")), np.float32(np.arange(48) % 2)
    data = {"prompts": PROMPTS, "batch_size": 64}
    report = beir.run(data, **beir.swapped(body, prompt=hit, half=half))
    assert report.verdict == ("fail" if prompt else "pass")


def test_prompts_and_similarity_come_from_the_model_unless_the_recipe_has_them(beir):
    first = {"path": "", "type": "sentence_transformers.models.Transformer"}
    (beir.model / "modules.json").write_text(json.dumps([first]))
    settings = {"prompts": {"query": "ask ", "passage": "tell "}, "similarity_fn_name": "dot"}
    (beir.model / "config_sentence_transformers.json").write_text(json.dumps(settings))
    for given, used in (
        ({}, PROMPTS),
        ({"document": ""}, {"query": "ask ", "document": ""}),
        ({"input": "w1 "}, {"query": "w1 ", "document": "w1 "}),
    ):
        expected = beir.expected(used, is_cosine=False)
        assert metrics(beir.run({"prompts": given})) == pytest.approx(expected)


@pytest.mark.parametrize("width", [1, 2])
def test_reranking_orders_the_same_candidates_in_every_stage(beir, width):
    data, model = {"candidates": 12, "evaluation": {"size": 30}}, beir.reranker(width)
    report = beir.run(data, model=model, passes=["quantize"])
    assert (report.task, report.data.evaluation.n, report.data.calibration.n) == (
        "reranking",
        30,
        20,
    )
    found, separator = {}, TABLE[WORDS.index("[SEP]")]
    for label in beir.inputs(data, model=model).evaluation.data.store.labels:
        query, name = label["query"], label["document"]
        document = vector(beir.documents[name]) - vector("") + separator
        found.setdefault(query, {})[name] = float(vector(beir.queries[query]) @ document)
    assert {len(x) for x in found.values()} == {12}
    assert all(found[query].keys() >= beir.qrels[query].keys() for query in found)
    expected = trec(beir.qrels, found)
    assert metrics(report) == pytest.approx({k: expected[k] for k in ("ndcg10", "recall10")})
    (score,) = pipeline.load(beir.folder / "out").predict(
        [(beir.queries[query], beir.documents[name])]
    )
    assert score == pytest.approx(width * found[query][name], abs=5)


def test_bm25_by_hand():
    (scores,) = bm25_scores(["Red 猫"], ["red red fish", "blue", "一只猫"])
    rarity, long = np.log(1 + 2.5 / 1.5), 1.2 * (0.25 + 0.75 * 3 / (7 / 3))
    np.testing.assert_allclose(scores, [rarity * 2 / (2 + long), 0, rarity / (1 + long)])


@pytest.mark.parametrize(
    "text",
    [
        "query-id\tcorpus-id\tscore\n1\td1\t2\n1\t7\t0\n",
        "1\td1\t2\r\r1\t7\t0",
        "\ufeffQuery ID;Corpus ID;Score;\r\n1.0;d1;2,0;\r\n;;;\r\n1;7.0;0;\r\n",
        ',score,doc_id,qid\n0,2,"d1",1\n1,0,7,1\n',
        "1 Q0 d1  2\n1 0 7 0\n",
        '{"query-id": 1, "corpus-id": "d1", "score": 2}\n{"qid": "1", "docid": 7, "rel": 0}\n',
    ],
)
def test_qrels_as_people_save_them(tmp_path, text):
    (tmp_path / "test.tsv").write_bytes(text.encode())
    assert read_judgements(tmp_path / "test.tsv", {"1"}, lambda: {"d1", "7"}) == {
        "1": {"d1": 2, "7": 0}
    }


def test_a_corpus_may_be_packed_and_lack_titles_and_ids_may_be_numbers(beir):
    expected = beir.samples()
    rows = (
        json.dumps({"id": name, "title": None, "text": x}) for name, x in beir.documents.items()
    )
    (beir.images / "corpus.jsonl").unlink()
    (beir.images / "Corpus.jsonl.gz").write_bytes(gzip.compress("\n\n".join(rows).encode()))
    queries = ({"_id": int(name), "text": text} for name, text in beir.queries.items())
    write_lines(beir.images / "queries.jsonl", queries)
    assert beir.samples() == expected


def test_ids_are_whatever_the_other_files_call_them(tmp_path):
    queries, documents = {"#12", "{a}", "1.0", "1", "q"}, {"#d", "2.0", "2"}
    lines = ["query-id\tcorpus-id\tscore", "# made by hand", "#12\t#d\t1", "{a}\t2.0\t1"]
    (tmp_path / "a.tsv").write_text("\n".join([*lines, "1.0\t2\t1", "1\t3.0\t1"]))
    expected = {"#12": {"#d": 1}, "{a}": {"2.0": 1}, "1.0": {"2": 1}, "1": {"3": 1}}
    assert read_judgements(tmp_path / "a.tsv", queries, lambda: documents) == expected
    (tmp_path / "b.tsv").write_text("corpus-id\tquery-id\tscore\n#d\t#12\t1\n")
    assert read_judgements(tmp_path / "b.tsv", queries, lambda: documents) == {"#12": {"#d": 1}}


def test_splits(beir):
    def chosen(**data):
        summary = beir.inputs(data, passes=["quantize"]).summary()
        return [(part.split, part.n) for part in (summary.calibration, summary.evaluation)]

    qrels = beir.images / "qrels"
    (qrels / "train.tsv").rename(qrels / "dev.tsv")
    assert chosen() == [("dev", 20), ("test", 40)]
    (qrels / "dev.tsv").unlink()
    assert chosen() == [("unjudged", 20), ("test", 40)]
    assert chosen(calibration={"split": "test", "size": 8}) == [("test", 8), ("test", 32)]
    shutil.rmtree(qrels)
    report = beir.run(passes=["quantize"])
    assert ("agreement" in report.stages[-1].metrics, metrics(report)) == (True, {})


def test_a_repeated_query_counts_again_only_with_other_judgements(beir):
    beir.queries |= {"copy": beir.queries["20"], "other": beir.queries["20"]}
    beir.qrels |= {"copy": beir.qrels["20"], "other": {"d5": 1}}
    beir.write()
    summary = beir.inputs().summary()
    assert (summary.evaluation.n, summary.repeats) == (41, 1)


def test_a_query_does_not_find_itself(beir):
    beir.documents["20"] = beir.queries["20"]
    beir.qrels = {"20": beir.qrels["20"]}
    beir.write()
    report = beir.run()
    assert report.samples.reference.predictions[0].startswith("d20 first")


def test_a_large_corpus_is_cut_down_without_being_held(beir):
    beir.samples({"corpus_size": 1})
    beir.documents = {f"x{n}": "w1 " * 1000 for n in range(5000)} | beir.documents
    beir.write()
    tracemalloc.start()
    inputs = beir.inputs({"corpus_size": 50, "max_length": 16})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    names = {label.get("document") for label in inputs.evaluation.data.store.labels} - {None}
    assert len(names) == 50 and all(names >= grades.keys() for grades in beir.qrels.values())
    assert "50 of the 5,130 documents were searched" in " ".join(inputs.warnings())
    assert peak < (beir.images / "corpus.jsonl").stat().st_size / 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "corpus.jsonl",
            b'{"_id": "d20", "text": "a"}\n{"_id"',
            "corpus.jsonl, line 2: expected a JSON",
        ),
        ("corpus.jsonl", b'{"_id": "z", "text": "a"}', "holds no document that the qrels name"),
        ("corpus.jsonl", b"\xff\xfe", "corpus.jsonl as UTF-8"),
        ("queries.jsonl", b'{"text": "a"}', "queries.jsonl, line 1: expected an _id and a text"),
        ("qrels/test.tsv", b"20\td1\t1\n21\td2\thigh", "test.tsv, line 2: expected query-id"),
        ("qrels/test.tsv", b"q9\td1\t1", "judges queries that queries.jsonl lacks: 'q9'"),
        ("qrels/test.tsv", b"", "test.tsv is empty"),
    ],
)
def test_a_bad_file_is_named(beir, name, content, message):
    (beir.images / name).write_bytes(content)
    with pytest.raises(PipelineError, match=message):
        beir.inputs()


def test_other_models_are_refused_and_the_files_can_still_be_read_as_tables(beir):
    with pytest.raises(PipelineError, match="is a BEIR folder, which is for a text embedder"):
        beir.inputs(model=beir.reranker(3))
    inputs = beir.inputs({"evaluation": {"split": "queries"}}, task="embeddings")
    assert (inputs.signature.task, inputs.evaluation.data.sample_count) == ("embeddings", 60)


def test_init_names_the_task(beir, cli):
    assert cli("init", beir.model, "--data", beir.images, "--output", "r.yaml")[0] == 0
    text = (beir.folder / "r.yaml").read_text()
    assert "task: retrieval" in text and "data.prompts" in text


@pytest.mark.slow
def test_fp32_scores_what_sentence_transformers_does_in_pytorch(beir):
    import sentence_transformers as st
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.3, **sizes)
    transformers.BertModel(config).save_pretrained(folder := beir.folder / "bert")
    transformers.AutoTokenizer.from_pretrained(beir.model).save_pretrained(folder)
    model = st.SentenceTransformer(str(folder), prompts=PROMPTS, local_files_only=True)
    model.save(str(folder := beir.folder / "sentence"), create_model_card=False)
    queries = model.encode_query([beir.queries[name] for name in beir.qrels])
    scores = model.similarity(queries, model.encode_document([*beir.documents.values()])).tolist()
    found = (dict(zip(beir.documents, row, strict=True)) for row in scores)
    expected = trec(beir.qrels, dict(zip(beir.qrels, found, strict=True)))
    assert metrics(beir.run(model=str(folder))) == pytest.approx(expected)
    (ours,) = pipeline.load(beir.folder / "out").predict([beir.queries["20"]], prompt="query")
    np.testing.assert_allclose(ours, queries[0], atol=1e-4)
