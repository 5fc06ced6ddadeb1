"""Random shapes, dtypes, values and layouts, against float64."""

import pytest

from tests.properties.examples import draw_from, random_examples
from tests.properties.placement import PlacedCall
from tests.support.records import each_record

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Casting complex")


@each_record()
@random_examples
def test_a_valid_call_gives_the_float64_result(target, record, data):
    draw = draw_from(data, target.device)
    call = PlacedCall(draw, target.device, record)
    if draw.flag():
        call.work_in_place()
    call.run()
    call.verify()
