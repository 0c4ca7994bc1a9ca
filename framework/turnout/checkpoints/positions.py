"""More learned positions for a trained model, whose branch has a longer context."""

from collections.abc import Callable, Sequence

import torch

from turnout.contracts.weight import Weight

_POSITIONS = "positions.weight"


def load_repeating_positions(load: Callable[[Sequence[Weight]], None], rows: int, shards: Sequence[Weight]) -> None:
    """Fill shards from a model that has this many learned positions. Any later ones repeat those from the first.

    Neighbouring positions then still look like neighbours. The optimizer's state is repeated with them.
    """
    plain = []
    for shard in shards:
        if shard.name.partition(":")[0] != _POSITIONS or len(shard.shape) != 2 or shard.shape[0] == rows:
            plain.append(shard)
            continue
        (row, column), (height, width) = shard.offset, shard.values.shape
        stored = torch.empty(rows, width)
        load([Weight(shard.name, (rows, shard.shape[1]), stored, (0, column))])
        shard.values.detach().copy_(stored[torch.arange(row, row + height) % rows])
    load(plain)
