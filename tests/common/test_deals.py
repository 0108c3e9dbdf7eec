"""Which ranks take which rows."""

from hypothesis import given
from hypothesis import strategies as st

from headway.common.steps.cost import context, loads_in, measure, stretches
from headway.common.steps.deals import COPIES, Sizes, Terms, make_deals
from headway.v1.exchange_pb2 import StepHeader

KV = 2048
SIZES = Sizes(16, 4096, [(KV, 0)] * 4)
TEN_GBITS, ONE_GBIT = Terms(50e-6, 0.8e-9), Terms(50e-6, 8e-9)


def prompt(tokens, start=0, seconds=1.0, layers=None, streams=0):
    header = StepHeader(tokens=streams, context=streams)
    own = header if layers is None else header.slice
    own.tokens += tokens
    own.context += context(start, tokens)
    header.offer.MergeFrom(type(header.offer)(start=start, tokens=tokens, seconds=seconds))
    if layers is not None:
        header.offer.sliced = True
        header.slice.first_layer, header.slice.end_layer = layers.start, layers.stop
    return header


def members(headers, terms=TEN_GBITS, sizes=SIZES):
    return [deal.members for deal in make_deals(dict(enumerate(headers)), terms, sizes)]


def test_a_lone_prompt_is_dealt_evenly_in_rows_and_in_positions():
    headers = dict(enumerate([StepHeader(), prompt(1024, 512), StepHeader(), StepHeader()]))
    deals = make_deals(headers, TEN_GBITS, SIZES)
    rows, contexts = loads_in(headers, 0, deals)
    assert [*rows.values()] == [256] * 4
    assert [*contexts.values()] == [context(512, 1024) // 4] * 4
    work = measure(headers, 4, 1, deals)
    assert (work.most_tokens, work.handing_seconds) == (256, deals[0].seconds)


def test_only_ranks_with_an_empty_batch_help_and_the_dearer_prompt_gets_more_of_them():
    cheap, dear, idle = prompt(512), prompt(512, seconds=2), StepHeader()
    headers = [cheap, idle, StepHeader(tokens=1), dear, idle, idle]
    assert members(headers) == [(3, 1, 4), (0, 5)]


def test_a_slow_link_stops_the_sharing_once_the_context_is_long():
    short, long = ([prompt(256, start), StepHeader()] for start in (0, 10_000))
    assert members(short, ONE_GBIT) == members(long, TEN_GBITS) == [(0, 1)]
    assert members(long, ONE_GBIT) == []
    assert members(long, ONE_GBIT, SIZES._replace(layers=[(KV, 128)] * 4)) == [(0, 1)]


def test_sharing_pays_on_a_slow_link_if_it_spreads_the_experts_results():
    headers = [prompt(256, seconds=0.01), StepHeader()]
    assert members(headers, ONE_GBIT) == []
    assert members(headers, ONE_GBIT, SIZES._replace(result_bytes=8 * 4096)) == [(0, 1)]


def test_no_helper_gets_more_than_it_has_room_for():
    headers, needed = [prompt(256, 744), StepHeader()], COPIES * 1000 * KV
    assert members(headers, TEN_GBITS._replace(positions=1000, room=needed))
    assert not members(headers, TEN_GBITS._replace(positions=999))
    assert not members(headers, TEN_GBITS._replace(room=needed - 1))


LAYERS = st.lists(st.sampled_from([(KV, 0), (KV, 40), (0, 0)]), min_size=6, max_size=6)
SLICES = st.none() | st.builds(
    lambda a, n: range(a, min(a + n, 6)), *map(st.integers, (0, 1), (5, 6))
)
PROMPTS = st.builds(
    prompt, st.integers(1, 400), st.integers(0, 300), st.floats(0, 9), SLICES, st.integers(0, 3)
)
HEADERS = st.lists(
    PROMPTS | st.builds(StepHeader, tokens=st.integers(0, 1)), min_size=1, max_size=9
)


@given(HEADERS, LAYERS, st.integers(1, 32), st.booleans())
def test_every_row_has_one_rank_and_runs_are_whole_blocks(listed, layers, block, always):
    headers = dict(enumerate(listed))
    deals = make_deals(headers, ONE_GBIT, Sizes(block, 4096, layers), always=always)
    taking_part = [rank for deal in deals for rank in deal.members]
    assert len(taking_part) == len({*taking_part})
    for deal in deals:
        offer = headers[deal.owner].offer
        runs = [run for rank in deal.members for run in deal.runs_of(rank)]
        positions = sorted(position for run in runs for position in run)
        assert all(runs) and positions == [*range(offer.start, offer.start + offer.tokens)]
        assert not any(edge % block for edge in deal.edges[1:-1])
        assert deal.runs_of(deal.owner)[1].stop == offer.start + offer.tokens
        assert all(layers[layer][0] for layer in deal.layers)
        assert always or deal.seconds < offer.seconds
    for stretch in stretches(listed, 6, deals):
        shared, alone = loads_in(headers, stretch.start, deals), loads_in(headers, stretch.start)
        assert all(loads_in(headers, layer, deals) == shared for layer in stretch)
        assert [sum(one.values()) for one in shared] == [sum(one.values()) for one in alone]
        assert min(min(one.values()) for one in shared) >= 0
