"""Checks of a partitioner."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from turnout.base.errors import UserError
from turnout.base.hardware import World
from turnout.contracts.partitioner import Partitioner, PartitionerBuilder, Sampling
from turnout.testing.fixtures import expect
from turnout.testing.lab import Lab

_SAMPLINGS = [Sampling(samples, 24, 7, shuffle) for samples, shuffle in product((101, 480), (False, True))]
_WORLDS = (World(1, 3), World(2, 1), World(2, 2), World(3, 2), World(4, 1))
_EPOCHS = 3


def has_each_sample_once_an_epoch(builder: PartitionerBuilder, lab: Lab) -> None:
    """Each epoch has every sample exactly once."""
    for sampling in _SAMPLINGS:
        order = builder.build(sampling, World(), {}).order(np.arange(_EPOCHS * sampling.samples))
        for epoch, ids in enumerate(np.split(order, _EPOCHS), start=1):
            lost = np.setdiff1d(np.arange(sampling.samples), ids)
            expect(
                not len(lost),
                f"It repeats or loses samples: with {sampling}, epoch {epoch} never has {len(lost)} of them, "
                f"such as {lost[:3].tolist()}. Each epoch's order must be a permutation of the ids.",
            )


def depends_only_on_the_position(builder: PartitionerBuilder, lab: Lab) -> None:
    """A position has one sample, whatever was read before, and reading changes no state."""
    for sampling in _SAMPLINGS:
        positions = np.arange(_EPOCHS * sampling.samples)
        used, fresh = (builder.build(sampling, World(), {}) for _ in range(2))
        saved, order = json.dumps(used.state_dict()), used.order(positions.copy())
        expect(
            np.array_equal(fresh.order(positions[::-7].copy()), order[::-7]),
            "Another partitioner, asked in another order, gives other samples, so a resume would repeat some. Compute "
            "each from sampling.seed and its position, with no generator that is kept between calls or is global.",
        )
        expect(
            np.array_equal(used.deal(5, 0), [fresh.deal(step, 0) for step in range(1, 6)][-1]),
            "deal depends on how often it was called, so a resume would start again. Compute it from `step`.",
        )
        expect(
            json.dumps(used.state_dict()) == saved,
            "state_dict changes as samples are read. Loading runs ahead of training, so keep no position in it.",
        )


def reads_the_same_on_every_topology(builder: PartitionerBuilder, lab: Lab) -> None:
    """On each topology that it accepts, the ranks share out exactly each step's samples, in equal parts."""
    for sampling in _SAMPLINGS:
        alone = builder.build(sampling, World(), {})
        for (world, ranks), step in product(_topologies(builder, sampling, {}), range(1, 12)):
            positions = (step - 1) * sampling.global_batch + np.arange(sampling.global_batch)
            dealt = [partitioner.deal(step, rank) for rank, partitioner in enumerate(ranks)]
            where = f"at step {step} on {world.nodes} node(s) of {world.ranks_per_node} rank(s)"
            expect(len({len(part) for part in dealt}) == 1, f"The ranks get unequal parts {where}.")
            expect(
                _same(np.concatenate(dealt), positions) and _same(_ids(ranks, step), alone.order(positions)),
                f"It repeats or loses samples {where}: the ranks together must get the step's "
                f"{sampling.global_batch} consecutive positions of the order that one process has, each once.",
            )


def resumes_on_any_topology_that_it_accepts(builder: PartitionerBuilder, lab: Lab) -> None:
    """Given its saved state, it goes on with the same samples."""
    for sampling in _SAMPLINGS:
        for _, before in _topologies(builder, sampling, {}):
            expected = [_ids(before, step) for step in range(1, 8)][-1]
            state = json.loads(json.dumps(before[0].state_dict()))
            for world, after in _topologies(builder, sampling, state):
                expect(_same(_ids(after, 7), expected), f"Resumed on {world} from {state}, step 7 has other samples.")


def _topologies(
    builder: PartitionerBuilder, sampling: Sampling, state: dict[str, object]
) -> Iterator[tuple[World, list[Partitioner]]]:
    """Each world that the builder accepts, with the partitioner that each of its ranks would build."""
    for world in (World(), *_WORLDS):
        try:
            ranks = [builder.build(sampling, replace(world, rank=rank), dict(state)) for rank in range(world.size)]
        except UserError:
            continue
        yield world, ranks


def _ids(ranks: list[Partitioner], step: int) -> NDArray[np.int64]:
    return np.concatenate([partitioner.ids(step, rank) for rank, partitioner in enumerate(ranks)])


def _same(these: NDArray[np.int64], those: NDArray[np.int64]) -> bool:
    return np.array_equal(np.sort(these), np.sort(those))


CHECKS = (
    has_each_sample_once_an_epoch,
    depends_only_on_the_position,
    reads_the_same_on_every_topology,
    resumes_on_any_topology_that_it_accepts,
)
