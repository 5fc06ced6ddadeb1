"""What holds of the kernels that each build registers. `make test-registries` makes them all."""

import collections

import pytest

from scripts import platform_table

Kernel = collections.namedtuple("Kernel", "operator name platform slot level priority")


def marks_for(*columns):
    """`make test` has only the installed libraries."""
    libraries = [platform_table.COLUMNS[column][0] for column in columns]
    if all(library.parent == platform_table.INSTALLED for library in libraries):
        return []
    is_missing = not all(library.exists() for library in libraries)
    return [pytest.mark.slow, pytest.mark.skipif(is_missing, reason="run `make test-registries`")]


@pytest.fixture(params=[pytest.param(c, marks=marks_for(c)) for c in platform_table.COLUMNS])
def kernels(request):
    return [Kernel(*kernel) for kernel in platform_table.registry(request.param)["kernels"]]


def groups_that_share(key, kernels):
    groups = collections.defaultdict(list)
    for kernel in kernels:
        groups[key(kernel)].append(kernel)
    return [group for group in groups.values() if len(group) > 1]


def ties(kernels):
    return groups_that_share(lambda kernel: kernel._replace(name=None), kernels)


def test_no_two_kernels_of_one_level_share_a_priority(kernels):
    """They would be tried in the order in which they happened to be linked."""
    assert ties(kernels) == []
    assert ties([*kernels, kernels[0]._replace(name="Twin")])


def test_native_kernels_of_one_level_have_names_of_their_own(kernels):
    """Traces and `--every-kernel` know a kernel by its level and its name."""
    native = [kernel for kernel in kernels if kernel.slot == 0]
    assert groups_that_share(lambda k: (k.platform, k.level, k.name), native) == []


@pytest.mark.parametrize(
    "page", [pytest.param(platform_table.PAGE, marks=marks_for(*platform_table.COLUMNS))]
)
def test_the_platform_table_is_current(page):
    written = platform_table.TABLE.search(page.read_text())[0]
    assert written.splitlines() == platform_table.table().splitlines(), "run `make platform-table`"
