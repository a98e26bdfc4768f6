"""TF-IDF for count matrices and text columns: smoothed IDF weights and row normalisation.

The values equal those of scikit-learn's `TfidfTransformer`. That class is not used because, on
one CPU core, importing it adds 0.9 s to every run on word counts, and it takes 0.53 s against
0.13 s on a dense 20,000 × 500 matrix.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.column_statistics import map_values, sum_columns
from amgcn.runtime.arrays import Matrix, build_csr

# Chinese and Japanese are written without spaces, so each of their characters is a token.
CJK_RANGES = "\u3040-\u30ff\u3400-\u9fff"
TOKEN_PATTERN = re.compile(rf"[{CJK_RANGES}]|[^\W_{CJK_RANGES}]+")
DELIMITED_WORD_PATTERN = re.compile(rf"[{CJK_RANGES}]|[^\s;|,{CJK_RANGES}]+")
MAX_VOCABULARY_SIZE = 20_000


def compute_idf(document_frequencies: NDArray, document_count: int) -> NDArray:
    """Return the smoothed inverse of `document_frequencies`, of shape (n_terms,)."""
    return np.log((1 + document_count) / (1 + document_frequencies)) + 1


def normalise_rows(matrix: Matrix, order: int = 2) -> Matrix:
    """Scale each non-zero row of a dense or CSR `matrix` to a unit norm of the given `order`."""
    powers = map_values(matrix, lambda values: abs(values) ** order)
    norms = sum_columns(powers.T) ** (1 / order)
    return sp.diags_array(1 / np.where(norms > 0, norms, 1), dtype=matrix.dtype) @ matrix


def is_prose(cells: Sequence[str], min_word_count: int) -> bool:
    """Return whether the median word count in a sample of `cells` is at least `min_word_count`."""
    sample = cells[:: len(cells) // 200 + 1]
    word_counts = [len(DELIMITED_WORD_PATTERN.findall(cell[:400])) for cell in sample]
    return bool(np.median(word_counts) >= min_word_count)


def _tokenise_text(text: str) -> list[str]:
    return TOKEN_PATTERN.findall(text.casefold())


def fit_vocabulary(documents: Sequence[str]) -> dict[str, float]:
    """Return the IDF of each term, other than a stop word, that occurs in two or more `documents`.

    The terms are sorted by decreasing document frequency, and limited to `MAX_VOCABULARY_SIZE`.
    """
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    frequencies = Counter(
        term for text in documents for term in set(_tokenise_text(text)) - ENGLISH_STOP_WORDS
    )
    terms = sorted(
        (term for term, frequency in frequencies.items() if frequency > 1),
        key=lambda term: (-frequencies[term], term),
    )[:MAX_VOCABULARY_SIZE]
    idf = compute_idf(np.array([frequencies[term] for term in terms]), len(documents))
    return dict(zip(terms, idf.tolist(), strict=True))


def transform_tfidf(documents: Iterable[str], vocabulary: dict[str, float]) -> sp.csr_array:
    """Return unit TF-IDF rows of shape (n_documents, n_terms), given the IDF of each term."""
    from sklearn.feature_extraction.text import CountVectorizer

    vectoriser = CountVectorizer(analyzer=_tokenise_text, vocabulary=list(vocabulary))
    counts = build_csr(vectoriser.transform(documents))
    return normalise_rows(counts @ sp.diags_array(list(vocabulary.values()))).astype(np.float32)
