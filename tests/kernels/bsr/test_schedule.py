import pytest
import torch
from bsr_weights import PATTERNS, patterned_weight, whole_numbers

from qplug_kernels.bsr.schedule import MASK_BITS, MAX_BLOCK_COLUMNS, make_schedule
from qplug_kernels.bsr.weight import BsrWeight


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("group_size", [1, 3, 4, 16])
def test_following_the_schedule_rebuilds_the_layer(pattern, group_size):
    weight, dense = patterned_weight(pattern, (300, 100), 16)
    bias = whole_numbers(300)
    tables = make_schedule(weight, group_size).upload(bias, 16, torch.device("cpu"))
    rebuilt, rebuilt_bias = torch.zeros(20, 16, 7, 16), torch.zeros(20, 16)
    for group, rows in enumerate(tables["rows"].tolist()):
        next_blocks = tables["first_blocks"][group].tolist()
        first, end = tables["step_offsets"][group : group + 2]
        for step in tables["steps"][first:end].tolist():
            places = [place for place in range(MASK_BITS) if step >> place & 1]
            assert places
            for place in places:
                rebuilt[rows[place], :, step >> MASK_BITS] += weight.values[next_blocks[place]]
                next_blocks[place] += 1
        rebuilt_bias[rows] += tables["bias"][group]
    assert torch.equal(rebuilt.view(320, 112)[:300, :100], dense)
    assert torch.equal(rebuilt_bias.flatten()[:300], bias)
    assert [row for row in sorted(tables["rows"].flatten().tolist()) if row != 19] == list(range(19))


def test_uneven_rows_are_dealt_into_even_groups():
    weight, _ = patterned_weight("uneven", (256, 512), 16)
    counts = make_schedule(weight, 4).block_counts
    assert counts.max() - counts.min() <= 1


def test_rows_that_share_columns_stay_together():
    weight = BsrWeight.from_dense(torch.block_diag(*[torch.ones(64, 64)] * 4), 16)
    schedule = make_schedule(weight, 4)
    assert schedule.rows.flatten().tolist() == list(range(16))
    assert len(schedule.steps) == len(weight.values) / 4


def test_the_widest_weight_fits_a_step_and_a_wider_one_is_refused():
    def last_block_of(columns):
        crow, column = torch.tensor([0, 1]).int(), torch.tensor([columns - 1]).int()
        return BsrWeight(crow, column, torch.ones(1, 16, 16), (16, 16 * columns))

    assert make_schedule(last_block_of(MAX_BLOCK_COLUMNS), 1).steps.item() % 2**32 == 0xFFFF0001
    with pytest.raises(ValueError, match="larger block"):
        make_schedule(last_block_of(MAX_BLOCK_COLUMNS + 1), 1)
