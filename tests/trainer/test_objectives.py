"""Each formula against figures worked out by hand."""

import pytest
import torch

from safelight.configs.recipe import Train
from safelight.trainer import objectives
from safelight.trainer.schedule import rate_factor

T = torch.tensor


def test_noising_and_velocity():
    assert objectives.noised(T(1.0), T(2.0), T(0.6)).item() == pytest.approx(0.6 + 1.6)
    assert objectives.velocity(T(1.0), T(2.0), T(0.6)).item() == pytest.approx(1.2 - 0.8)


def test_min_snr():
    signal = T([0.5, 0.9]).sqrt()  # SNR 1 and 9
    assert objectives.min_snr_weight(signal, 5, predicts_v=False).tolist() == pytest.approx(
        [1, 5 / 9], rel=1e-5
    )
    assert objectives.min_snr_weight(signal, 5, predicts_v=True).tolist() == pytest.approx(
        [0.5, 0.5], rel=1e-5
    )


def test_zero_terminal_snr():
    assert objectives.zero_terminal_snr(T([0.9, 0.5, 0.1])).tolist() == pytest.approx([0.9, 0.45, 0])


def test_offset_noise_shifts_whole_channels():
    assert objectives.offset_noise(torch.zeros(2, 1, 2), T([1.0, -2.0]), 0.5).tolist() == [
        [[0.5, 0.5]],
        [[-1, -1]],
    ]


def test_a_mask_is_not_renormalised():
    assert objectives.squared_error(T([[2.0, 4.0]]), T([[0.0, 0.0]]), T([[1.0, 0.0]])).tolist() == [2]


def test_timestep_range_and_bias():
    assert objectives.timestep_quantile(0.25, (0, 1000), 2) == 0.5
    assert objectives.timestep_quantile(0.5, (200, 800), 1) == 0.5
    assert int(T(objectives.timestep_quantile(1 - 1e-12, (200, 800), 1)) * 1000) == 799


def test_embedding_decay():
    assert objectives.decayed_norms(T([[3.0, 4.0]]), 1, 0.5)[0].tolist() == pytest.approx([1.8, 2.4])
    assert objectives.decayed_norms(T([[3.0, 4.0]]), 1, 7)[0].tolist() == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"warmup": 2}, [0.5, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "linear", "hold": 0.5}, [1, 1, 1, 0.5]),
        ({"schedule": "cosine", "warmup": 1}, [1, 1, 0.75, 0.25]),
    ],
)
def test_schedules(settings, expected):
    assert [rate_factor(Train(**settings), step, 4) for step in range(4)] == pytest.approx(expected)
