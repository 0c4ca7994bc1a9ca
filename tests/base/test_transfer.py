"""The meta device stands in for a GPU: its tensors have no values, so any wait for them is an error."""

import gc
import weakref

import pytest
import torch

from turnout.api import Batch, Mask, on_host, to_device
from turnout.model.attention.cutting import cut
from turnout_plugins.mesh.tokens import equal_batches, own_tokens

META = torch.device("meta")
VIEWS = [lambda x: x, lambda x: x[1:], lambda x: x[:, 1::2], lambda x: x.T, lambda x: x.tensor_split(2)[1][:, 1]]


@pytest.mark.parametrize("source", VIEWS[:4])
@pytest.mark.parametrize("view", VIEWS)
def test_any_view_of_a_copy_is_read_back_without_the_device(source, view):
    original = source(torch.arange(30).view(5, 6))
    assert torch.equal(on_host(view(to_device(original, META))), view(original))


def test_what_the_device_computed_is_read_from_it():
    with pytest.raises(NotImplementedError, match="meta"):
        on_host(to_device(torch.arange(3), META) + 1)


def test_the_original_is_freed_with_the_last_view_of_its_copy():
    original = torch.arange(6)
    view, alive = to_device(original, META)[2:], weakref.ref(original)
    del original
    gc.collect()
    assert on_host(view).tolist() == [2, 3, 4, 5]
    del view
    gc.collect()
    assert alive() is None


def test_document_masks_are_cut_without_the_device_on_every_mesh():
    starts = torch.tensor([[0, 0, 0, 3, 3, 5, 5, 5], [0] * 8, [0, 1, 1, 1, 1, 1, 6, 6]])
    batch = Batch.from_windows(torch.arange(27).view(3, 9), starts)

    def lengths(batch):
        batches = [own_tokens(part, cp=1, cp_rank=0, tp=3) for part in equal_batches(batch.split(2), 2)]
        pieces = [cut(Mask(starts=part.starts), part.tokens, 9) for part in batches]
        return [piece.queries.lengths for some in pieces for piece in some]

    assert lengths(batch.map(lambda tensor: to_device(tensor, META))) == [[3, 2, 4, 9], [1, 5, 3, 1, 5, 3]]
