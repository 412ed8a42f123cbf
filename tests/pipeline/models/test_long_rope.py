"""With LongRoPE, a row's result does not depend on its neighbours."""

import numpy as np
import pytest
import torch

from pipeline.data.sequences import TokenSequence
from pipeline.models.frozen import FrozenModel
from pipeline.models.spec import ModelSpec
from tests.support.stock import stock_model

ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


@pytest.mark.parametrize("layout", ["packed", "stacked"])
@pytest.mark.parametrize("lengths", [(10, 25, 26, 40), (10, 20)])
@torch.no_grad()
def test_each_row_has_the_logprobs_that_transformers_gives_it_alone(tmp_path, layout, lengths):
    stock = stock_model(tmp_path, "phi3", rope_parameters=ROPE, original_max_position_embeddings=24)
    model = FrozenModel(ModelSpec(tmp_path, "chat")).model
    sequences = [TokenSequence.for_lm(np.arange(5, 5 + length)) for length in lengths]
    expected = []
    for sequence in sequences:
        ids = torch.tensor(sequence.ids)
        expected.append(stock(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0])

    batch = model.pack(sequences) if layout == "packed" else model.stack(sequences, (4, 48))

    torch.testing.assert_close(model(batch, 1.0), torch.cat(expected), atol=1e-4, rtol=0)
