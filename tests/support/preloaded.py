"""What every training job imports, for the process that jobs are forked from."""

import gc
from importlib import import_module

MODULES = [
    # Unsloth is first.
    "tuneloft.worker.jobs.train",
    "peft.tuners.lora.bnb",
    "tuneloft.worker.jobs.prepare",
    "tuneloft.worker.train.sft",
    "tuneloft.worker.verdict.in_training",
    "peft.utils.transformers_weight_conversion",
    "transformers.models.llama.modeling_llama",
]

gc.disable()
for module in MODULES:
    import_module(module)
# The first call compiles 700 regular expressions.
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
# Or each job would search all of that for garbage, and copy its pages in doing so.
gc.freeze()
gc.enable()
