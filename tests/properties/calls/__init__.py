"""For each native operator, a function that draws a valid call.

It gives the arguments by name, as CPU tensors, and a function that checks the tensors which the
call has written.
"""

from tests.properties.calls import attention, caches, elementwise, experts, products, rows

CALLS = {
    name: call
    for module in (attention, caches, elementwise, experts, products, rows)
    for name, call in module.CALLS.items()
}
