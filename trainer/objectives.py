"""The maths of the training objective, as pure functions."""

from __future__ import annotations

import math
from statistics import NormalDist

import torch
from torch import Tensor


def zero_terminal_snr(sqrt_alpha_bar: Tensor) -> Tensor:
    """Shift and stretch √ᾱ so that it ends at 0 and starts where it did (Lin et al. 2023, algorithm 1)."""
    return (
        (sqrt_alpha_bar - sqrt_alpha_bar[-1]) * sqrt_alpha_bar[0] / (sqrt_alpha_bar[0] - sqrt_alpha_bar[-1])
    )


def noised(latents: Tensor, noise: Tensor, sqrt_alpha_bar: Tensor) -> Tensor:
    """x_t = a·z + b·ε, where a = √ᾱ and b = √(1 − ᾱ) (Ho et al. 2020, equation 4)."""
    return sqrt_alpha_bar * latents + (1 - sqrt_alpha_bar**2).sqrt() * noise


def velocity(latents: Tensor, noise: Tensor, sqrt_alpha_bar: Tensor) -> Tensor:
    """v = a·ε − b·z (Salimans and Ho 2022)."""
    return sqrt_alpha_bar * noise - (1 - sqrt_alpha_bar**2).sqrt() * latents


def min_snr_weight(sqrt_alpha_bar: Tensor, gamma: float, predicts_v: bool) -> Tensor:
    """min(SNR, γ) over SNR for ε, and over SNR + 1 for v (Hang et al. 2023)."""
    snr = sqrt_alpha_bar**2 / (1 - sqrt_alpha_bar**2)
    return snr.clamp(max=gamma) / (snr + 1 if predicts_v else snr)


def offset_noise(noise: Tensor, offsets: Tensor, strength: float) -> Tensor:
    """One more draw for each channel, which lets a model shift an image's overall brightness."""
    return noise + strength * offsets[..., None, None]


def timestep_quantile(uniform: float, limits: tuple[int, int], bias: float) -> float:
    """A timestep quantile in [0, 1) within `limits`, which count in thousandths. A bias of 2 draws √u."""
    low, high = limits
    return min(low + (high - low) * uniform ** (1 / bias), high - 1e-3) / 1000


def squared_error(predicted: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean for each sample. A mask weighs its places and is not renormalised."""
    error = (predicted.float() - target).square()
    return (error if mask is None else error * mask).flatten(1).mean(1)


def decayed_norms(vectors: Tensor, target: float, share: float) -> Tensor:
    """Each vector with its norm moved `share` of the way to `target`."""
    norms = vectors.norm(dim=-1, keepdim=True)
    return torch.nn.functional.normalize(vectors, dim=-1) * (norms + min(share, 1) * (target - norms))


def flow_shift(tokens: int, counts: tuple[int, int], exponents: tuple[float, float]) -> float:
    """e^μ, with μ linear in the image's tokens through two given points."""
    slope = (exponents[1] - exponents[0]) / (counts[1] - counts[0])
    return math.exp(exponents[0] + slope * (tokens - counts[0]))


def _flow_quantile(sigma: float, shift: float, distribution: str) -> float:
    """The share of the shifted distribution that lies below σ."""
    if distribution == "uniform":
        return sigma / (shift - (shift - 1) * sigma)
    return NormalDist(math.log(shift)).cdf(math.log(sigma / (1 - sigma))) if 0 < sigma < 1 else sigma


def flow_sigma(
    quantile: Tensor, shift: float, limits: tuple[int, int] = (0, 1000), distribution: str = "logit_normal"
) -> Tensor:
    """A logit-normal or uniform σ from a quantile, shifted to sσ / (1 + (s − 1)σ) (Esser et al. 2024).

    The quantile lies within `limits`, which count in thousandths, and the distribution is cut off at them.
    """
    if limits != (0, 1000):
        low, high = (limit / 1000 for limit in limits)
        first, last = (_flow_quantile(sigma, shift, distribution) for sigma in (low, high))
        within = first + (quantile - low) / (high - low) * (last - first)
        return flow_sigma(within, shift, distribution=distribution).clamp(low, high)
    if distribution == "uniform":
        return shift * quantile / (1 + (shift - 1) * quantile)
    normal = math.sqrt(2) * torch.erfinv((2 * quantile - 1).clamp(-0.99999, 0.99999))
    return torch.sigmoid(normal + math.log(shift))
