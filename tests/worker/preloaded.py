"""What every training job imports, for the process that jobs are forked from."""

import gc

import tuneloft.worker.training  # isort: skip (Unsloth is first)

import peft.tuners.lora.bnb  # noqa: F401

import tuneloft.worker.judging.in_training
import tuneloft.worker.preparing
import tuneloft.worker.trainers.supervised  # noqa: F401

# Or each job would search all of that for garbage, and copy its pages in doing so.
gc.freeze()
