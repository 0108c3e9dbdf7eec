"""The worker's memory for grammars has a limit, and only large ones wait for it."""

from hypothesis import given
from hypothesis import strategies as st

from headway.scheduler.policy.grammars import LARGE_GRAMMARS_BYTES, SMALL_BYTES, Grammars
from headway.v1.scheduler_pb2 import Submission
from tests.support.fake_worker import request

SIZES = st.sampled_from([0, SMALL_BYTES, 100 << 20, 300 << 20, 2 * LARGE_GRAMMARS_BYTES])


@given(st.lists(SIZES | st.none(), max_size=40), st.randoms())
def test_large_grammars_take_turns_and_small_ones_never_wait(events, random):
    """An event is a new request's size, or None for the end of some request."""
    sizes, on_worker = {}, set()

    def command(message):
        if message.HasField("compile_grammar"):
            on_worker.add(message.compile_grammar.id)
        else:
            on_worker.remove(message.drop_grammar)

    grammars = Grammars(command)
    for id, size in enumerate(events):
        if size is not None:
            sizes[id] = size
            grammars.compile(request(id, [1]), Submission(grammar="g", grammar_bytes=size))
        elif sizes:
            ended = random.choice(list(sizes))
            del sizes[ended]
            grammars.drop(ended)
        large = [id for id in sizes if sizes[id] > SMALL_BYTES]
        served = [id for id in large if id in on_worker]
        assert on_worker == sizes.keys() - set(large) | set(served)
        assert served == large[: len(served)] and bool(served) == bool(large)
        assert len(served) == 1 or sum(sizes[id] for id in served) <= LARGE_GRAMMARS_BYTES
