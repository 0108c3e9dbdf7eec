"""What a workspace keeps of the tensors that it has given."""

import weakref

from headway.ops.workspace import FIXED_ROWS, VIEWS_KEPT, Workspace


def test_sizes_that_take_turns_are_only_looked_up():
    space = Workspace()
    space.get("hidden", 1003, 8), space.get("hidden", 3, 8)
    first = [space.get("hidden", rows, 8) for rows in (3, 1003)]
    assert all(space.get("hidden", len(one), 8) is one for one in first)


def test_it_lets_go_of_memory_that_it_has_outgrown():
    space = Workspace()
    small = weakref.ref(space.get("hidden", FIXED_ROWS + 1, 8))
    space.get("hidden", 8 * FIXED_ROWS, 8)
    assert small() is None


def test_it_keeps_only_so_many_shapes():
    space = Workspace()
    views = [weakref.ref(space.get("hidden", rows, 8)) for rows in range(1024, 300, -1)]
    assert 0 < sum(view() is not None for view in views) <= VIEWS_KEPT
