"""A BEIR folder. The rows that are drawn are queries, and these bring documents with them."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from pipeline.data.options import DataOptions
from pipeline.data.sampling import PREFERRED_SPLITS, Subset
from pipeline.data.sources.beir.bm25 import bm25_scores
from pipeline.data.sources.beir.files import qrels_files, read_judgements, read_texts, texts_file
from pipeline.data.sources.source import Source, Splits
from pipeline.data.sources.splits import SequenceSplit, Split
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.signature import Signature

Row = dict[str, Any]

_UNJUDGED = "unjudged"
# BEIR's published figures are for the test split.
_SPLITS: dict[Subset, tuple[str, ...]] = {
    "calibration": (*PREFERRED_SPLITS["calibration"], "dev", "validation", _UNJUDGED),
    "evaluation": ("test", *PREFERRED_SPLITS["evaluation"]),
}
_FEWEST_UNJUDGED = 16


@dataclass(frozen=True)
class _Query:
    id: str
    text: str
    grades: Mapping[str, float]

    @property
    def relevant(self) -> list[str]:
        """Return the ids of the relevant documents, the best first."""
        return sorted((d for d in self.grades if self.grades[d] > 0), key=lambda d: -self.grades[d])

    def label(self, documents: Mapping[str, str]) -> Row:
        # As in ArguAna and Quora, whose queries are documents too.
        is_own = self.text and documents.get(self.id, "").endswith(self.text)
        own = {"own": self.id} if is_own and self.id not in self.relevant else {}
        kept = self.relevant or list(self.grades)[:1]
        return {"query": self.id, "grades": {name: self.grades[name] for name in kept}, **own}


def beir_source(folder: Path, options: DataOptions, fingerprint: Any) -> Source | None:
    corpus, queries = texts_file(folder, "corpus"), texts_file(folder, "queries")
    if not (corpus and queries):
        return None

    def open_splits(scratch: Path) -> Splits:
        found = dict(_queries_by_split(queries, corpus))
        # A training query may have been asked again, under another id.
        order = (str(options.evaluation.split).lower(), *_SPLITS["evaluation"])
        held_out = next((name for name in order if name in found), None)
        texts = {_spelling(query) for query in found[held_out][0]} if held_out else set()
        return {
            name: _Queries(
                [q for q in own if name == held_out or _spelling(q) not in texts] or own,
                corpus,
                options,
                notes,
            )
            for name, (own, notes) in found.items()
        }

    return Source(str(folder), ["BEIR", fingerprint], open_splits, usual_splits=_SPLITS)


def _spelling(query: _Query) -> str:
    return "".join(query.text.casefold().split())


def _queries_by_split(
    file: Path, corpus: Path
) -> Iterator[tuple[str, tuple[list[_Query], list[str]]]]:
    texts, files = dict(read_texts(file)), qrels_files(file.parent)
    unjudged, documents = dict(texts), cache(lambda: {name for name, _ in read_texts(corpus)})
    for split, qrels in files.items():
        judged = read_judgements(qrels, texts, documents)
        queries = [_Query(name, texts[name], judged[name]) for name in judged if name in texts]
        unjudged = {name: text for name, text in unjudged.items() if name not in judged}
        unknown = [name for name in judged if name not in texts]
        note = f"{qrels} judges queries that {file.name} lacks: {listing(unknown, limit=3)}."
        if queries:
            yield split, (queries, [f"{note} They were left out."] * bool(unknown))
        elif split in _SPLITS["evaluation"]:
            raise PipelineError(f"data: {note if unknown else f'{qrels} is empty'}")
    if len(unjudged) >= _FEWEST_UNJUDGED or not files:
        yield _UNJUDGED, ([_Query(name, text, {}) for name, text in unjudged.items()], [])


class _Queries(SequenceSplit):
    def __init__(
        self, queries: list[_Query], corpus: Path, options: DataOptions, notes: list[str]
    ) -> None:
        super().__init__(queries)
        self._corpus, self._options, self.notes = corpus, options, notes

    def with_context(
        self, rows: list[int], role: Subset, model: Signature
    ) -> tuple[Split, list[int]]:
        queries: list[_Query] = [self._rows[number] for number in rows]
        documents = self._documents(queries)
        if model.gives_one_score:
            found = list(_pairs(queries, documents, self._options.candidates, role))
        else:
            found = list(_texts(queries, documents, role))
        split = SequenceSplit(found)
        split.notes = self.notes
        return split, list(range(len(found)))

    def _documents(self, queries: list[_Query]) -> dict[str, str]:
        """Read the relevant documents, and others up to the corpus size, in a seeded order."""
        needed, count = {name for query in queries for name in query.relevant}, 0

        def shuffled(document: tuple[str, str]) -> int:
            return xxh3_64_intdigest(document[0].encode(errors="replace"), self._options.seed)

        def priority(document: tuple[str, str]) -> tuple[bool, int]:
            nonlocal count
            count += 1
            return document[0] not in needed, shuffled(document)

        size = max(self._options.corpus_size, len(needed))
        chosen = heapq.nsmallest(size, read_texts(self._corpus), key=priority)
        documents, notes = dict(sorted(chosen, key=shuffled)), list(self.notes)
        missing = sorted(needed - documents.keys())
        if not documents or (needed and len(missing) == len(needed)):
            wanted = f" that the qrels name, such as {listing(missing, limit=3)}" * bool(missing)
            raise PipelineError(f"data: {self._corpus} holds no document{wanted}")
        if missing:
            notes.append(
                f"{self._corpus.name} lacks relevant documents, which count as not found: "
                f"{listing(missing, limit=3)}."
            )
        if repeats := len(chosen) - len(documents):
            notes.append(
                f"{self._corpus.name} repeats {repeats} ids. The last text of each counts."
            )
        if count > size:
            notes.append(
                f"{size:,} of the {count:,} documents were searched, the relevant ones among them. "
                "That is easier than searching all. To change it, set data.corpus_size."
            )
        self.notes = notes
        return documents


def _texts(queries: list[_Query], documents: Mapping[str, str], role: Subset) -> Iterator[Row]:
    """Yield the queries and the documents as the rows that an embedder takes."""

    def document(name: str) -> Row:
        return {"text": documents[name], "label": {"document": name}}

    asked = [{"text": query.text, "label": query.label(documents)} for query in queries]
    if role == "evaluation":
        # Documents first, so that their outputs stay cached when other queries are drawn.
        yield from (*map(document, documents), *asked)
        return
    answers = [name for query in queries for name in query.relevant[:1] if name in documents]
    names = list(dict.fromkeys([*answers, *documents]))
    for index, query in enumerate(asked):
        yield from (query, *map(document, names[index : index + 1]))


def _pairs(
    queries: list[_Query], documents: Mapping[str, str], count: int, role: Subset
) -> Iterator[Row]:
    """Pair each query with relevant documents and those that BM25 ranks best, for a reranker."""
    names = list(documents)
    scores = bm25_scores([query.text for query in queries], documents.values())
    for index, (query, row) in enumerate(zip(queries, scores, strict=True)):
        label = query.label(documents)
        relevant = [name for name in query.relevant if name in documents][: count // 2]
        best = (names[at] for at in np.argsort(-row, kind="stable")[: count + 1])
        chosen = [x for x in dict.fromkeys([*relevant, *best]) if x != label.get("own")][:count]
        if role == "calibration":
            chosen = chosen[-1:] if index % 2 else chosen[:1]
        for name in chosen:
            yield {
                "query": query.text,
                "passage": documents[name],
                "label": label | {"document": name},
            }
