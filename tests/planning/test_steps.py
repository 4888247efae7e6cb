import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tuneloft.planning.steps import Steps, split_packed, split_padded

row_lengths = st.lists(st.integers(1, 500), min_size=1, max_size=60)


@given(row_lengths, st.integers(1, 20), st.integers(0, 99))
def test_each_epoch_holds_every_row_once_and_tokens_add_up(lengths, batch_size, seed):
    steps = Steps(np.array(lengths), batch_size, seed)

    for first in (0, steps.per_epoch):
        rows = [row for step in range(first, first + steps.per_epoch) for row in steps.rows(step)]
        assert sorted(rows) == list(range(len(lengths)))
    count = steps.per_epoch + 2
    assert steps.tokens_before(count) == sum(map(sum, steps.sample(count, count)))


def test_the_order_follows_the_seed_and_changes_between_epochs():
    def rows(seed, step):
        return Steps(np.ones(100, int), 10, seed).rows(step)

    assert rows(1, 0) == rows(1, 0)
    assert rows(1, 0) not in (rows(2, 0), rows(1, 10))


@given(row_lengths, st.integers(500, 4000))
def test_a_split_keeps_every_row_and_stays_within_the_budget(lengths, budget):
    for split, cost in ((split_packed, sum), (split_padded, lambda rows: max(rows) * len(rows))):
        groups = split(lengths, budget)

        assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
        assert all(0 < cost([lengths[row] for row in group]) <= budget for group in groups)


def test_a_packed_split_is_even():
    assert [len(group) for group in split_packed([100] * 12, 1000)] == [6, 6]
