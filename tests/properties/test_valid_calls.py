"""Random shapes, dtypes, values and layouts, against float64."""

import pytest

from infini.ops import _declarations
from tests.properties.calls import CALLS
from tests.properties.draw import Draw, random_examples
from tests.properties.placement import PlacedCall

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Casting complex")


def test_every_native_operator_has_random_calls():
    assert CALLS.keys() == _declarations.native().keys()


@pytest.mark.parametrize("name", CALLS)
@random_examples
def test_a_valid_call_gives_the_float64_result(target, name, data):
    draw = Draw(data)
    arguments, check = CALLS[name](draw)
    call = PlacedCall(draw, target.device, name, arguments)
    if draw.flag():
        call.work_in_place()
    call.run()
    check(call.results())
