"""A first stage for rerankers that depends on no model: BM25, with Lucene's usual constants.

score(q, d) = Σ idf(w) · n(w, d) / (n(w, d) + k₁ (1 − b + b |d| / mean |d|))  over w in q
idf(w) = log(1 + (N − N(w) + ½) / (N(w) + ½))
"""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

_K1, _B = 1.2, 0.75
# Chinese and Japanese have no spaces, so each character is a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")


def bm25_scores(queries: Sequence[str], documents: Iterable[str]) -> Iterator[np.ndarray]:
    """Yield every document's score for each query. Only the queries' words are indexed."""
    asked = [_WORD.findall(query.casefold()) for query in queries]
    postings = {word: array("i") for words in asked for word in words}
    lengths = []
    for number, document in enumerate(documents):
        counts = Counter(_WORD.findall(document.casefold()))
        lengths.append(counts.total())
        for word in counts.keys() & postings.keys():
            postings[word].extend((number, counts[word]))
    damping = _K1 * (1 - _B + _B * np.array(lengths) / (np.mean(lengths) or 1))
    for words in asked:
        scores = np.zeros(len(lengths))
        for word in words:
            holders, times = np.array(postings[word], int).reshape(-1, 2).T
            rarity = np.log1p((len(lengths) - len(holders) + 0.5) / (len(holders) + 0.5))
            scores[holders] += rarity * times / (times + damping[holders])
        yield scores
