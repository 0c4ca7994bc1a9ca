"""Text from fixed prompts, to read how a model comes along."""

import json
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt

from turnout.api import OneOrMore, PeriodicCallback, Run, RunOutline, UserError, replacing


class Samples(PeriodicCallback):
    """Continues each prompt, shows the text, and keeps it in the run's folder as `samples/step-000500.json`."""

    prompts: OneOrMore[str] = ("",)
    """The texts to continue. An empty one starts a document."""
    max_tokens: PositiveInt = 100
    """The most tokens in a sample."""
    temperature: NonNegativeFloat = 0.8
    """0 takes the likeliest token."""
    top_k: PositiveInt | None = None
    """Keep this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Keep the fewest likeliest tokens that have this much of the probability."""
    seed: int = 0
    """Each step draws the same random numbers, so that only the model changes the text."""

    def check(self, outline: RunOutline) -> None:
        if outline.tokenizer is None:
            raise UserError("it needs a tokenizer. Name the one that made the data: data.tokenizer=NAME.")

    def on_step(self, run: Run) -> None:
        options, samples = self.model_dump(exclude={"every", "prompts"}), []
        for prompt in self.prompts:
            samples.append({"prompt": prompt, "text": (text := run.model.generate(prompt, **options))})
            run.note(f"Sample at step {run.step}: {prompt + text!r}")
            run.keep_alive()
        run.folder.mkdir(exist_ok=True)
        with replacing(run.folder / f"step-{run.step:06d}.json") as draft:
            draft.write_text(json.dumps(samples, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
