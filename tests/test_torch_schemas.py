"""The operators that are aligned with PyTorch have the parameters of its `.out` schemas."""

import pytest
import torch

from infini.ops import _declarations


def describe(schema):
    return [
        ("input" if a.name == "self" else a.name, str(a.type), a.default_value, a.is_write)
        for a in schema.arguments
    ]


@pytest.mark.smoke
@pytest.mark.parametrize("name", ["add", "cat", "embedding", "linear", "matmul"])
def test_the_first_schema_is_torchs(name):
    text = _declarations.native()[name].schemas[0].text
    # PyTorch lets `out` follow a default only as a keyword.
    ours = describe(torch._C.parse_schema(text.replace("Tensor(a!) out", "*, Tensor(a!) out")))
    theirs = describe(getattr(torch.ops.aten, name).out._schema)
    assert ours == theirs
