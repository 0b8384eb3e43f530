"""What holds for every plan, over seeded shapes and loads."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from paceline.worker.balancing.arrangement import FREE, Arrangement
from paceline.worker.balancing.planner import plan

ROWS = 10**7


@st.composite
def cases(draw):
    ranks = draw(st.integers(2, 12))
    experts = draw(st.integers(ranks, 48))
    places = min(-(-experts // ranks) + draw(st.integers(0, 2)), experts)
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    shares = random.dirichlet(np.full(experts, draw(st.sampled_from([0.05, 0.5, 5]))))
    nodes = np.arange(ranks) // draw(st.integers(1, ranks))
    return Arrangement.at_start(experts, ranks, places), random.multinomial(ROWS, shares), nodes


def planned(start, rows, nodes=None):
    return [start, *plan(start, rows, np.zeros(len(start.held)) if nodes is None else nodes)]


def imbalance(arrangement, rows):
    """Follows the table, so that it checks the planner's own idea of the loads."""
    table, (ranks, places) = arrangement.table(), arrangement.held.shape
    by_rank = np.bincount(table.ravel() // places, rows.repeat(table.shape[1]), ranks)
    return by_rank.max() / by_rank.mean()


@given(cases())
def test_every_move_keeps_every_expert_and_brings_a_rank_at_most_one(case):
    steps = planned(*case)
    for before, after in zip([steps[0], *steps], steps, strict=False):
        assert (after.held.ravel()[after.table()] == np.arange(after.experts)[:, None]).all()
        assert set(after.table().ravel()) == set(np.flatnonzero(after.held != FREE))
        assert all(len(set(own[own != FREE])) == (own != FREE).sum() for own in after.held)
        assert after.arrivals(before).sum(1).max() <= 1


@given(cases())
def test_a_plan_is_the_same_each_time_and_its_end_is_left_alone(case):
    _, rows, nodes = case
    end = planned(*case)[-1]
    assert (planned(*case)[-1].held == end.held).all()
    assert planned(end, rows, nodes) == [end]


@given(cases())
def test_no_move_makes_the_busiest_rank_busier(case):
    figures = [imbalance(each, case[1]) for each in planned(*case)]
    # The table's turns do not divide evenly among every number of copies.
    assert (np.diff(figures) < 0.03 * np.array(figures[1:])).all()


def test_a_steady_load_soon_stops_all_moves():
    random = np.random.default_rng(0)
    shares, current, moves = random.dirichlet(np.ones(64)), Arrangement.at_start(64, 8, 9), []
    for _ in range(30):
        *earlier, current = planned(current, random.multinomial(100_000, shares))
        moves.append(len(earlier))
    assert 8 < moves[0] < 30
    assert sum(moves[5:]) == 0
    assert imbalance(current, shares) < 1.05


def test_an_expert_that_outweighs_a_rank_is_copied_and_then_gives_way_to_another():
    current = Arrangement.at_start(16, 8, 3)
    for hot in (3, 12):
        rows = np.full(16, ROWS)
        rows[hot] *= 15
        assert imbalance(current, rows) > 3
        current = planned(current, rows)[-1]
        assert imbalance(current, rows) < 1.15


def test_few_rows_move_nothing():
    start = Arrangement.at_start(8, 2, 4)
    uneven = np.array([3, 2, 2, 1, 1, 1, 1, 1])
    assert planned(start, 0 * uneven) == planned(start, uneven) == [start]
    assert len(planned(start, 1000 * uneven)) > 1


def test_an_equal_move_stays_within_the_node():
    start, rows = Arrangement.at_start(8, 4, 2), np.array([1, 1, 1, 1, 1, 1, 3, 3]) * ROWS
    for nodes, partner in ([0, 0, 1, 1], 2), ([0, 1, 0, 1], 1):
        first = planned(start, rows, np.array(nodes))[1]
        assert np.flatnonzero(first.arrivals(start).any(1)).tolist() == [partner, 3]
