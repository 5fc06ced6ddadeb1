"""How ranks divide a model."""

import numpy as np
import pytest

from infini.ops.runner.checkpoint import Checkpoint
from infini.ops.runner.devices import NumpyArrays, Ranks
from infini.ops.runner.errors import RunnerError
from infini.ops.runner.models import load_weights
from tests.support.tiny_models import save, tiny_model


class CountingArrays(NumpyArrays):
    matrix_elements = 0

    def write(self, out, values):
        self.matrix_elements += values.size * (values.ndim >= 2)
        super().write(out, values)


def test_each_rank_reads_only_its_share(tmp_path):
    model = tiny_model("llama3", intermediate_size=384)
    checkpoint = Checkpoint(str(save(model, tmp_path)))
    total = sum(p.numel() for p in model.parameters() if p.ndim == 2)
    heads = []
    for rank in range(3):
        arrays = CountingArrays()
        heads.append(
            load_weights(checkpoint, arrays, Ranks("cpu", rank, 3)).vocabulary.head.weight.array
        )
        assert arrays.matrix_elements == total // 3
    np.testing.assert_array_equal(np.hstack(heads), model.lm_head.weight.detach())

    with pytest.raises(RunnerError, match="4 ranks cannot share 3 KV heads"):
        load_weights(checkpoint, NumpyArrays(), Ranks("cpu", 0, 4))
