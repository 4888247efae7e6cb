"""KTO. The engine scores the answers, TRL makes a loss of them, and its slopes go back to the engine."""

from collections.abc import Sequence
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

from .trainer import EngineTrainer, Reference, TrainingInputs, as_trl_wrote_it  # isort: skip (Unsloth comes before TRL)

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray
from torch import Tensor

from ...data.tokens.origins import Origins
from ...data.tokens.token_file import TokenFile
from ...tasks.kto import describe_balance, is_unbalanced, side_weights
from ..engine.interface import TokenRow, summed_losses
from ..reporting import inform, warn
from .separation import separation

KTOConfig: Any = as_trl_wrote_it("kto_config").KTOConfig
KTOTrainer: Any = as_trl_wrote_it("kto_trainer").KTOTrainer

# The places of the rows that give a prompt and an answer. For a row as it is, they are the same.
RowPair = tuple[int, int]


class _BatchLoss(NamedTuple):
    loss: Tensor
    # Each answer's log-probability, which the loss was made from, and its gain on the reference's.
    scores: Tensor
    gains: NDArray[Any]
    kl: float


class KtoTrainer(EngineTrainer, KTOTrainer):  # type: ignore[misc]
    def __init__(
        self,
        inputs: TrainingInputs,
        reference: Reference | None,
        model: Any,
        tokenizer: Any,
        common: dict[str, Any],
    ) -> None:
        files = {"train": inputs.train, "held_out": inputs.held_out}
        self._is_good = {
            tokens: Origins(inputs.folder.data / use).table["good"] for use, tokens in files.items()
        }
        up, down = _announced_weights(inputs, self._is_good[inputs.train])
        arguments = KTOConfig(
            # TRL refuses batches of one. Its loader is not used: a step's rows are fetched by its number.
            **common | {"per_device_train_batch_size": 2},
            beta=inputs.recipe.beta_for("kto"),
            desirable_weight=up,
            undesirable_weight=down,
            router_aux_loss_coef=0.0,
        )
        super().__init__(
            inputs,
            reference,
            model,
            # Without one, TRL would load a second model. It is given the reference's scores instead.
            ref_model=torch.nn.Identity(),
            processing_class=tokenizer,
            args=arguments,
            train_dataset=Dataset.from_dict({"prompt": [""]}),
        )
        self.precompute_ref_logps = True
        self._longest = max(int(tokens.lengths.max(initial=0)) for tokens in files.values())
        self._reference_scores: dict[tuple[TokenFile, RowPair], float] = {}

    def take_step(self, step: int) -> Tensor:
        tokens, places = self.inputs.train, self.inputs.steps.rows(step)
        batch = self._loss_of(tokens, places)
        self.figures = {"kl": batch.kl, **self._rewards(batch.gains, self._is_good[tokens][places])}
        self.accumulate_through(batch.loss, batch.scores, step)
        return batch.loss.detach()

    def held_out_figures(self) -> dict[str, float]:
        tokens = self.inputs.held_out
        if not len(tokens):
            return {}
        # In a file's order, neighbours often share a prompt, and swapping their answers would change nothing.
        order = np.random.default_rng(self.inputs.recipe.seed).permutation(len(tokens))
        found = [self._loss_of(tokens, order[batch].tolist()) for batch in self.inputs.held_out_batches()]
        loss = fmean([one.loss.item() for one in found], [len(one.gains) for one in found])
        gains = np.concatenate([one.gains for one in found])
        return {"loss": loss, **self._rewards(gains, self._is_good[tokens][order])}

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        """The rows come from the token file."""
        return dataset

    def _loss_of(self, tokens: TokenFile, places: Sequence[int]) -> _BatchLoss:
        # As TRL does, each prompt is also given the answer of the row before it.
        matched = list(zip(places, places, strict=True))
        mismatched = list(zip(places, [places[-1], *places[:-1]], strict=True))
        pairings, device = matched + mismatched, self.args.device
        before, others_before = torch.tensor(self._reference(tokens, pairings), device=device).chunk(2)
        scores, others = torch.tensor(self._score(tokens, pairings), device=device).chunk(2)
        scores = scores.clone().requires_grad_()

        # To TRL, each answer is one token with the whole answer's log-probability.
        ones, unused = torch.ones(len(places), 2, dtype=torch.long), torch.zeros_like(scores[:, None])
        output = SimpleNamespace(log_probs=scores[:, None], entropy=unused, mean_logits=unused)
        batch = {"input_ids": ones, "attention_mask": ones, "completion_mask": ones, "ref_logps": before}
        batch |= {"KL_logps": others, "ref_KL_logps": others_before}
        batch["label"] = torch.tensor(self._is_good[tokens][list(places)])
        loss = self._compute_loss(lambda **_: output, batch, return_outputs=False)
        measured = self._metrics["train" if self.model.training else "eval"]
        kl = measured["kl"][-1]
        measured.clear()
        return _BatchLoss(loss, scores, (scores.detach() - before).cpu().numpy(), kl)

    def _compute_kl_logps(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        return batch["KL_logps"]

    def _rewards(self, gains: NDArray[Any], is_good: NDArray[Any]) -> dict[str, float]:
        """A side that has no rows has no figure."""
        good, bad = gains[is_good], gains[~is_good]
        sides = {"desirable_reward": good, "undesirable_reward": bad}
        figures = {name: self.beta * float(side.mean()) for name, side in sides.items() if len(side)}
        if len(figures) == 2:
            figures["reward_margin"] = figures["desirable_reward"] - figures["undesirable_reward"]
            figures["reward_accuracy"] = separation(good, bad)
        return figures

    def _reference(self, tokens: TokenFile, pairings: Sequence[RowPair]) -> list[float]:
        known = self._reference_scores
        found = {pairing: known[tokens, pairing] for pairing in pairings if (tokens, pairing) in known}
        if new := [pairing for pairing in pairings if pairing not in found]:
            assert self.reference
            with self.reference.in_place():
                found.update(zip(new, self._score(tokens, new), strict=True))
            # Training rows have other neighbours in every epoch.
            recurring = [pair for pair in new if pair[0] == pair[1] or tokens is self.inputs.held_out]
            known.update({(tokens, pairing): found[pairing] for pairing in recurring})
        return [found[pairing] for pairing in pairings]

    def _score(self, tokens: TokenFile, pairings: Sequence[RowPair]) -> list[float]:
        """In two calls for a step's rows and their mismatches: engines are built for a step's worth."""
        rows, most = [self._joined(tokens, *pairing) for pairing in pairings], self.inputs.steps.most_rows
        calls = (rows[start : start + most] for start in range(0, len(rows), most))
        return [-loss for call in calls for loss in summed_losses(self.engine, call)]

    def _joined(self, tokens: TokenFile, asking: int, answering: int) -> TokenRow:
        """One row's prompt with another's answer, cut at the longest row that the engine has room for."""
        prompt, answer = TokenRow(*tokens[asking]), TokenRow(*tokens[answering])
        end, start = int(prompt.mask.argmax()), int(answer.mask.argmax())
        ids, mask = (np.concatenate([prompt[part][:end], answer[part][start:]]) for part in (0, 1))
        return TokenRow(ids[: self._longest], mask[: self._longest])


def _announced_weights(inputs: TrainingInputs, is_good: NDArray[Any]) -> tuple[float, float]:
    good, bad = int(is_good.sum()), int((~is_good).sum())
    up, down = side_weights(inputs.recipe, good, bad)
    if not (good and bad):
        warn(inputs.folder, describe_balance(good, bad))
    elif up != 1 or down != 1 or is_unbalanced(good, bad):
        text = f"Training has {good:,} thumbs up, each weighing {up:.3g}, and {bad:,} down, each {down:.3g}."
        if is_lopsided := is_unbalanced(good * up, bad * down):
            side = "up" if good * up > bad * down else "down"
            text += f" The thumbs {side} still outweigh the others. Add rows, or change the weights."
        (warn if is_lopsided else inform)(inputs.folder, text)
    return up, down
