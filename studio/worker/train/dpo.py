"""DPO. The engine scores the answers, TRL makes a loss of them, and its slopes go back to the engine."""

from collections.abc import Sequence
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from .trainer import EngineTrainer, Reference, TrainingInputs, as_trl_wrote_it  # isort: skip (Unsloth comes before TRL)

import torch
from datasets import Dataset
from torch import Tensor

from ...data.tokens.token_file import TokenFile
from ..engine.interface import TokenRow, summed_losses

DPOConfig: Any = as_trl_wrote_it("dpo_config").DPOConfig
DPOTrainer: Any = as_trl_wrote_it("dpo_trainer").DPOTrainer


class DpoTrainer(EngineTrainer, DPOTrainer):  # type: ignore[misc]
    def __init__(
        self,
        inputs: TrainingInputs,
        reference: Reference | None,
        model: Any,
        tokenizer: Any,
        common: dict[str, Any],
    ) -> None:
        super().__init__(
            inputs,
            reference,
            model,
            # Without one, TRL would load a second model. It is given the reference's scores instead.
            ref_model=torch.nn.Identity(),
            processing_class=tokenizer,
            args=DPOConfig(**common, beta=inputs.recipe.beta_for("dpo"), router_aux_loss_coef=0.0),
            train_dataset=Dataset.from_dict({"prompt": [""]}),
        )
        self.precompute_ref_logps = True
        self._reference_scores: dict[tuple[TokenFile, int], float] = {}

    def take_step(self, step: int) -> Tensor:
        loss, scores, self.figures = self._compare(self.inputs.train, self.inputs.steps.rows(step))
        self.accumulate_through(loss, scores, step)
        return loss.detach()

    def held_out_figures(self) -> dict[str, float]:
        if not (batches := self.inputs.held_out_batches()):
            return {}
        found = [self._compare(self.inputs.held_out, places) for places in batches]
        sizes = [len(places) for places in batches]
        return {
            "loss": fmean([loss.item() for loss, _, _ in found], sizes),
            "reward_accuracy": fmean([figures["reward_accuracy"] for _, _, figures in found], sizes),
        }

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        """The rows come from the token file."""
        return dataset

    def _compare(self, tokens: TokenFile, places: Sequence[int]) -> tuple[Tensor, Tensor, dict[str, float]]:
        """The loss of these pairs, the scores that it was made from, and what else it measures."""
        device, known = self.args.device, self._reference_scores
        if new := [place for place in places if (tokens, place) not in known]:
            assert self.reference
            with self.reference.in_place():
                known.update(zip([(tokens, place) for place in new], self._score(tokens, new), strict=True))
        before = torch.tensor([known[tokens, place] for place in places], device=device)
        scores = torch.tensor(self._score(tokens, places), device=device, requires_grad=True)

        # To TRL, each answer is one token with the whole answer's log-probability; chosen ones come first.
        stacked = torch.cat([scores[0::2], scores[1::2]])[:, None]
        ones, unused = torch.ones(len(places), 2, dtype=torch.long, device=device), torch.zeros_like(stacked)
        output = SimpleNamespace(log_probs=stacked, entropy=unused, mean_logits=unused, is_top1=unused.bool())
        batch = {"input_ids": ones, "attention_mask": ones, "completion_mask": ones}
        batch |= {"ref_chosen_logps": before[0::2], "ref_rejected_logps": before[1::2]}
        loss = self._compute_loss(lambda **_: output, batch, return_outputs=False)
        measured = self._metrics["train" if self.model.training else "eval"]
        margin, accuracy = measured["rewards/margins"][-1], measured["rewards/accuracies"][-1]
        measured.clear()
        # TRL counts a tie as wrong, which would show an untrained model at 0% where it is at chance.
        gains = scores - before
        ties = (gains[0::2] == gains[1::2]).float().mean().item()
        return loss, scores, {"reward_margin": margin, "reward_accuracy": accuracy + ties / 2}

    def _score(self, tokens: TokenFile, places: Sequence[int]) -> list[float]:
        return [-loss for loss in summed_losses(self.engine, [TokenRow(*tokens[place]) for place in places])]
