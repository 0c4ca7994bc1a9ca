"""A loaded model as an ordinary PyTorch module."""

import torch
from torch import Tensor, nn

from turnout.contracts.batch import Mask
from turnout.model.generation.decoding import Network


class CausalLM(nn.Module):
    """Holds the model's own submodules, `tokens`, `blocks`, `norm` and the others, so hooks and edits reach it."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self._network = network
        for name, child in network.gpt.named_children():
            self.add_module(name, child)
        self.eval()

    def forward(self, tokens: Tensor) -> Tensor:
        """(batch, length) ids to (batch, length, vocab_size) logits in fp32."""
        positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
        hidden = self._network.hidden(tokens.contiguous(), positions, Mask())
        return self._network.logits(hidden).view(*tokens.shape, -1)
