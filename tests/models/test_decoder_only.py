import jax
import numpy as np

from compjax.models import Transformer
from compjax.models.decoder_only import DecoderOnly
from tests.toys import random_variables


def test_the_decoder_reads_source_and_answer_as_one_unpadded_text():
    body = Transformer(9, 9, 7, width=4, depth=1, heads=1, readout="all")
    model = DecoderOnly(9, 7, width=4, depth=1, heads=1)
    pair = {
        "source": np.array([[3, 2, 0, 0], [4, 5, 6, 2]]),
        "target": np.array([[7, 8, 2], [8, 2, 0]]),
    }
    variables = random_variables(model, pair)
    logits = jax.jit(model.apply)(variables, pair)
    plain = jax.jit(body.apply)(
        {"params": variables["params"]["body"]}, np.array([[3, 2, 7, 8, 0], [4, 5, 6, 2, 8]])
    )
    np.testing.assert_allclose(logits[0], plain[0, 1:4], atol=1e-5)
    np.testing.assert_allclose(logits[1, :2], plain[1, 3:], atol=1e-5)
