"""A gated MLP in bfloat16 on NumPy arrays, with no PyTorch."""

import ml_dtypes
import numpy as np

from infini.ops import functional as F

generator = np.random.default_rng(0)
x = generator.normal(size=(8, 512)).astype(ml_dtypes.bfloat16)
norm = np.ones(512, ml_dtypes.bfloat16)
gate_up = generator.normal(0, 0.05, (2 * 1408, 512)).astype(ml_dtypes.bfloat16)
down = generator.normal(0, 0.05, (512, 1408)).astype(ml_dtypes.bfloat16)

hidden = F.silu_and_mul(F.linear(F.rms_norm(x, norm), gate_up))
out = F.add(x, F.linear(hidden, down))
print(out.dtype, out.shape)
