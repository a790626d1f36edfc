"""On a CPU, a pretrained model's linear layers are computed by oneDNN, which comes with torch.

torch gives float32 matrix products to Intel's MKL, which leaves half of the width of AMD's newer cores unused. oneDNN
chooses its kernels by the instructions that a processor has. The results differ only by rounding.
"""

import torch
from torch import Tensor, nn

_FEWEST_MULTIPLICATIONS = 8_000_000  # a smaller product is done before the call to oneDNN has paid off


class OneDnnLinear(nn.Linear):
    """A `OneDnnLinear` is a linear layer whose large float32 products go to oneDNN."""

    def forward(self, input: Tensor) -> Tensor:  # noqa: A002 (torch's own name, which a model may use)
        """Return what `nn.Linear` would for (..., in_features) inputs."""
        multiplications = input.numel() * self.out_features
        if input.is_cpu and input.dtype == torch.float32 and multiplications >= _FEWEST_MULTIPLICATIONS:
            return super().forward(input.to_mkldnn()).to_dense()
        return super().forward(input)


def use_onednn(model: nn.Module) -> None:
    """Make each plain linear layer of a model a `OneDnnLinear`, if this build of torch would use MKL for it."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = OneDnnLinear  # which keeps its weights, and their ties to other layers
