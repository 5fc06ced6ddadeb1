from infini.ops._records import assert_close, assert_same_bits
from tests.support.cases import FLOATS, LAYOUTS, case_id, cases, smoke
from tests.support.target import Target

__all__ = [
    "FLOATS",
    "LAYOUTS",
    "Target",
    "assert_close",
    "assert_same_bits",
    "case_id",
    "cases",
    "smoke",
]
