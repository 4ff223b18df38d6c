"""The choice of attention kernels for decoding."""

from contextlib import AbstractContextManager

from torch.nn.attention import SDPBackend, sdpa_kernel


def without_cudnn_attention() -> AbstractContextManager:
    """cuDNN makes a plan for each new length, which takes far longer than a step of decoding."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
