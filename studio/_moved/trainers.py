"""What took a `course` now takes `inputs`."""

from ..worker.generate import sampler
from ..worker.train import dpo, grpo, sft, trainer
from .arguments import with_old_arguments

TRAINERS = {"sft": "supervised", "text": "supervised", "dpo": "preferences", "grpo": "reinforcement"}
EngineTrainer = with_old_arguments(trainer.EngineTrainer, course="inputs")
SftTrainer = with_old_arguments(sft.SftTrainer, course="inputs")
DpoTrainer = with_old_arguments(dpo.DpoTrainer, course="inputs")
GrpoTrainer = with_old_arguments(grpo.GrpoTrainer, course="inputs")
common_arguments = with_old_arguments(trainer.common_arguments, course="inputs")
builtin_sampler = with_old_arguments(sampler.builtin_sampler, course="inputs")
vllm_arguments = with_old_arguments(sampler.vllm_arguments, course="inputs")
vllm_sampler = with_old_arguments(sampler.vllm_sampler, course="inputs")
