"""GRPO. TRL turns rewards into advantages and a loss, whose slope for each token goes back to the engine.

Every rank holds the whole step and does TRL's light arithmetic on it. The heavy work is shared.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from statistics import fmean
from typing import Any

from .trainer import EngineTrainer, Reference, TrainingInputs, as_trl_wrote_it  # isort: skip (Unsloth comes before TRL)

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...data.records import Records
from ...grading.scorer import Scorer, weighted_sum
from ...protocol.rewards import Completion, Group, StepCompletions, completions_file
from ..distributed import ranks
from ..engine.interface import TokenRow
from ..generate.generator import stop_ids_of, text_of
from ..generate.rollouts import StoredPrompt, score_answers
from ..generate.sampler import Sampler, builtin_sampler, vllm_arguments, vllm_sampler

GRPOConfig: Any = as_trl_wrote_it("grpo_config").GRPOConfig
GRPOTrainer: Any = as_trl_wrote_it("grpo_trainer").GRPOTrainer


class GrpoTrainer(EngineTrainer, GRPOTrainer):  # type: ignore[misc]
    def __init__(
        self,
        inputs: TrainingInputs,
        reference: Reference | None,
        model: Any,
        tokenizer: Any,
        common: dict[str, Any],
    ) -> None:
        recipe, self._processes = inputs.recipe, ExitStack()
        self._requests = Records(inputs.folder.data / "train" / "requests")
        self._stop_ids = stop_ids_of(model, inputs.prepared.audit.stop_token_ids)
        self._scorer = self._processes.enter_context(Scorer(recipe.rewards))
        os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
        try:
            arguments = GRPOConfig(
                **{**common, "per_device_train_batch_size": inputs.steps.batch_size // ranks.count()},
                **vllm_arguments(inputs, self._stop_ids, self._processes),
                num_generations=recipe.num_generations,
                max_completion_length=recipe.max_completion_length,
                temperature=recipe.temperature,
                num_iterations=recipe.num_iterations,
                epsilon=recipe.clip_range,
                reward_weights=[reward.weight for reward in recipe.rewards],
                router_aux_loss_coef=0.0,
                # Set below: here it would make TRL load a reference model of its own.
                beta=0.0,
            )
            super().__init__(
                inputs,
                reference,
                model,
                processing_class=tokenizer,
                args=arguments,
                train_dataset=Dataset.from_dict({"prompt": [""]}),
                reward_funcs=[_reader_of(reward.name) for reward in recipe.rewards],
                rollout_func=lambda *_: self._roll_out(),
            )
        except BaseException:
            self.close()
            raise
        self.beta, self.ref_model = recipe.beta_for("grpo"), reference
        self.eos_token_ids = sorted(self._stop_ids)
        self._sample: Sampler = (
            vllm_sampler(self.vllm_generation, inputs, model)
            if self.use_vllm
            else builtin_sampler(inputs, model, self._stop_ids, self._processes)
        )
        self._batch: dict[str, Any] = {}

    def close(self) -> None:
        self._processes.close()

    def can_save_after(self, step: int) -> bool:
        """A checkpoint does not hold the sample, so it waits until that is used up."""
        return step % self.inputs.recipe.num_iterations == 0

    def take_step(self, step: int) -> Tensor:
        if step % self.num_iterations == 0:
            self._batch = self._generate_and_score_completions(
                [{"prompt": ""} for _ in self.inputs.steps.rows(step)]
            )
            self._measured = self._measure_sample()
        self._write_completions(step + 1)

        loss: Tensor = self._compute_loss(self.model, self._batch)
        (slopes,) = torch.autograd.grad(loss, self._policy_scores)
        weighted = [
            row._replace(weights=-row_slopes[: row.trained])
            for row, row_slopes in zip(self._rows, slopes.cpu().numpy(), strict=True)
            # A group whose answers all scored alike has no gradient, so it needs no pass.
            if row_slopes.any()
        ]
        self.engine.accumulate(weighted, step, 1)
        self.figures = {**self._measured, "kl": self._metrics["train"]["kl"][-1] if self.beta else None}
        return loss.detach()

    def _roll_out(self) -> dict[str, Any]:
        step, tokenizer = self.state.global_step, self.processing_class
        places = self.inputs.steps.rows(step)
        prompts = [self.inputs.train[place][0].tolist() for place in places]
        self._asked = [StoredPrompt.read(self._requests, place) for place in places]
        share = len(places) // ranks.count()
        own = slice(ranks.own() * share, (ranks.own() + 1) * share)

        seed = int(np.random.default_rng([self.args.seed, step, ranks.own()]).integers(2**31))
        answers, sampled_scores = self._sample(prompts[own], seed)
        texts = [text_of(tokenizer, ids, self._stop_ids) for ids in answers]
        scores = score_answers(self._scorer, self._asked[own], texts, answers, seed)
        shares = ranks.gather((answers, texts, scores, sampled_scores))
        answers, self._texts, self._scores, self._sampled_scores = (
            [item for part in parts for item in part] for parts in zip(*shares, strict=True)
        )
        self._rows = [
            TokenRow(np.array(prompt + answer), np.arange(len(prompt) + len(answer)) >= len(prompt))
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        return {
            "prompt_ids": prompts,
            "completion_ids": answers,
            # With these TRL corrects for another copy of the model, which the built-in sampler is not.
            "logprobs": self._sampled_scores if self.use_vllm else None,
            "scores": self._scores,
        }

    def _get_per_token_logps_and_entropies(
        self, model: Any, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor, None]:
        """Of the rolled-out answers, under the model or its reference."""
        if self.beta or self.num_iterations > 1 or self.use_vllm:
            with model.in_place() if isinstance(model, Reference) else nullcontext():
                scores = self.engine.log_probabilities(self._rows)
        else:
            # The loss would only compare them with themselves, so a pass is saved.
            scores = [torch.zeros(row.trained) for row in self._rows]
        padded = pad_sequence(scores, batch_first=True).to(self.args.device)
        self._policy_scores = padded.requires_grad_(torch.is_grad_enabled())
        return padded, torch.zeros_like(padded), None

    def _measure_sample(self) -> dict[str, Any]:
        by_trl, rewards = self._metrics["train"], self.inputs.recipe.rewards
        opinions = {r.name: [x for s in self._scores if (x := s[r.name]) is not None] for r in rewards}
        return {
            "tokens": sum(len(row.ids) for row in self._rows),
            "reward": fmean(weighted_sum(rewards, scores) for scores in self._scores),
            "rewards": {name: fmean(given) if given else None for name, given in opinions.items()},
            "completion_length": by_trl["completions/mean_length"][-1],
            "cut_off_share": fmean(row.ids[-1] not in self._stop_ids for row in self._rows),
            "no_spread_share": fmean(
                not group.any() for group in self._batch["advantages"].view(-1, self.num_generations).cpu()
            ),
            "sampler_gap": self._sampler_gap(),
        }

    def _sampler_gap(self) -> float:
        """One answer to each prompt is enough to show a sampler that is not the model in training."""
        each = slice(None, None, self.num_generations)
        trained = torch.cat(self.engine.log_probabilities(self._rows[each]))
        sampled = torch.tensor([score for answer in self._sampled_scores[each] for score in answer])
        return (trained - sampled).abs().mean().item()

    def _write_completions(self, step: int) -> None:
        if not ranks.is_first():
            return
        completions = [
            Completion(
                text=text,
                tokens=row.trained,
                stopped=row.ids[-1] in self._stop_ids,
                rewards=scores,
                reward=weighted_sum(self.inputs.recipe.rewards, scores),
                advantage=advantage,
            )
            for row, text, scores, advantage in zip(
                self._rows, self._texts, self._scores, self._batch["advantages"].tolist(), strict=True
            )
        ]
        size = self.num_generations
        groups = [
            Group(**dict(asked), completions=completions[number * size : (number + 1) * size])
            for number, asked in enumerate(self._asked[::size])
        ]
        path = completions_file(self.inputs.folder.path, step)
        path.parent.mkdir(exist_ok=True)
        path.write_text(StepCompletions(step=step, groups=groups).model_dump_json(), encoding="utf-8")


def _reader_of(name: str) -> Callable[..., list[float | None]]:
    """A reward function for TRL, which hands it the scores that the roll-out has already made."""

    def read(scores: list[dict[str, float | None]], **_: Any) -> list[float | None]:
        return [score[name] for score in scores]

    read.__name__ = name
    return read
