import numpy as np
import pytest

import ingle
from tests.models.record_minilm import RECORDING, SENTENCES


@pytest.mark.parametrize(("kind", "least"), [(":F16", 0.9995), ("", 0.999)])
def test_embeddings_match_the_reference_output(kind, least):
    with ingle.load(f"sentence-transformers/all-MiniLM-L6-v2{kind}", backend="native", threads=1) as model:
        cosines = (model.embed(SENTENCES) * np.load(RECORDING)).sum(1)
    assert cosines.min() >= least
