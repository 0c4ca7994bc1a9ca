"""Running a call's micro-batches through this rank's stages: in turn, or on one of PyTorch's pipeline schedules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from turnout.api import Layout
from turnout_plugins.mesh.stage import Pass, Stage
from turnout_plugins.mesh.tokens import equal_batches


class _Shape(NamedTuple):
    """What a schedule fixes when it allocates its buffers."""

    micro_batches: int
    samples: int
    rows: int


class Pipeline:
    """Stage `n` is on rank `n % size`. One stage on each rank gives 1F1B, and more give interleaved 1F1B."""

    def __init__(self, stages: Sequence[Stage], group: dist.ProcessGroup, device: torch.device, layout: Layout) -> None:
        self._stages, self._group, self._device, self._layout = stages, group, device, layout
        self._schedules: dict[bool, tuple[_Shape, Schedule1F1B | ScheduleInterleaved1F1B]] = {}
        """The latest for training, and the latest for evaluation."""
        # NCCL wants every rank of a group in its first operation, and a schedule's first is between two.
        dist.all_reduce(torch.zeros(1, device=device), group=group)

    def __call__(self, work: Pass) -> None:
        training = work.objective is not None
        batches = equal_batches(work.batches, self._layout.passes(len(work.batches)))
        samples, length = batches[0].tokens.shape
        shape = _Shape(len(batches), samples, length // self._layout.feature_shards)
        if training not in self._schedules or self._schedules[training][0] != shape:
            self._schedules[training] = shape, self._schedule(shape)
        schedule, index = self._schedules[training][1], torch.arange(len(batches))
        # The schedule cuts tensors into micro-batches, and hands anything else to each stage whole.
        run = schedule.step if training else schedule.eval
        try:
            run(index=index, work=replace(work, batches=batches), target=index, return_outputs=False)
        except RuntimeError as error:
            # A stage wraps what its module raises in an error that lists the arguments and leaves out the cause.
            raise error.__cause__ or error from None

    def _schedule(self, shape: _Shape) -> Schedule1F1B | ScheduleInterleaved1F1B:
        model, size = self._stages[0].layers.features.model, self._group.size()
        # With examples of what passes between stages, the schedule makes no trial pass to find out.
        with torch.device("meta"):
            sizes = (shape.samples, shape.rows, model.shape.d_model * (2 if model.reads_embedding else 1))
            stream = torch.empty(sizes, dtype=model.precision.residual, requires_grad=True)
            loss = torch.empty((), requires_grad=True)
        stages = [
            PipelineStage(
                stage,
                self._group.rank() + size * turn,
                size * len(self._stages),
                self._device,
                input_args=() if stage.layers.first else (stream,),
                output_args=(loss if stage.layers.last else stream,),
                group=self._group,
            )
            for turn, stage in enumerate(self._stages)
        ]
        if len(stages) == 1:
            return Schedule1F1B(stages[0], shape.micro_batches, _already_scored, scale_grads=False)
        return ScheduleInterleaved1F1B(list(stages), shape.micro_batches, _already_scored, scale_grads=False)


def _already_scored(objective: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return objective


def run_in_turn(stage: Stage, work: Pass) -> None:
    """The schedule of a model that is one stage."""
    for index in torch.arange(len(work.batches)):
        out = stage(index=index, work=work)
        if work.objective is not None:
            out.backward()
