import random
import sys

from hypothesis import given
from hypothesis import strategies as st

from paceline.worker.speculation.drafters.copiers import NgramDrafter, SuffixAutomaton
from paceline.worker.speculation.drafters.drafter import DraftOrder, Proposal


def longest_repeated_suffix(tokens):
    return max(
        length
        for end in range(len(tokens))
        for length in range(end + 1)
        if tokens[end - length : end] == tokens[len(tokens) - length :]
    )


@given(st.lists(st.integers(0, 2), max_size=40))
def test_the_automaton_finds_what_a_full_search_finds(tokens):
    automaton = SuffixAutomaton()
    for size, token in enumerate(tokens, 1):
        automaton.append(token)
        length, end = automaton.longest_match()
        assert length == longest_repeated_suffix(tokens[:size])
        assert end < size
        assert tokens[end - length : end] == tokens[size - length : size]


def test_drafts_follow_the_match_and_repeat_a_loop():
    drafter = NgramDrafter()
    orders = [
        DraftOrder(0, [2, 9, 1, 2, 3, 4, 5, 1, 2], 3),
        DraftOrder(1, [7, 8, 7, 8], 5),
        DraftOrder(2, [1, 2, 3], 5),
    ]
    assert drafter.propose(orders) == [
        Proposal([3, 4, 5], 2),
        Proposal([7, 8, 7, 8, 7], 2),
        Proposal(),
    ]
    drafter.release(0)
    assert drafter.propose([DraftOrder(0, [5, 6, 5], 1)]) == [Proposal([6], 1)]


def test_a_look_up_runs_no_more_code_after_32k_tokens_than_after_1k():
    def lines_run(history):
        rng, drafter, lines = random.Random(0), NgramDrafter(), []
        tokens = rng.choices(range(50), k=history)
        while not drafter.propose([DraftOrder(0, tokens, 15)])[0].tokens:
            pass  # it is still indexing

        def count(*_):
            lines.append(None)
            return count

        sys.settrace(count)
        try:
            for _ in range(300):
                tokens.append(rng.randrange(50))
                drafter.propose([DraftOrder(0, tokens, 15)])
        finally:
            sys.settrace(None)
        return len(lines)

    assert lines_run(32_000) < 1.1 * lines_run(1000)


def test_a_long_prompt_is_indexed_over_several_steps_and_holds_up_no_other():
    drafter, long = NgramDrafter(), [*range(5000), 7]
    orders = [DraftOrder(0, long, 2), DraftOrder(1, [1, 2, 3, 1], 2)]
    steps = [[list(each.tokens) for each in drafter.propose(orders)] for _ in range(3)]
    assert steps == [[[], [2, 3]], [[], [2, 3]], [[8, 9], [2, 3]]]
