"""What each task trains on, its defaults and its metrics. Other code asks a task, and never tests its name.

The server imports this package, and so does the Recipe: it needs neither torch, numpy nor `recipe`.
"""

from typing import Literal

from .base import Task
from .dpo import Dpo
from .grpo import Grpo
from .kto import Kto
from .supervised import PlainText, Sft

TaskName = Literal["sft", "text", "dpo", "grpo", "kto"]
TASKS: dict[TaskName, Task] = {task.name: task for task in (Sft(), PlainText(), Dpo(), Grpo(), Kto())}
# What a recipe means if it lists rewards and names no task.
REWARDED_TASK = Grpo.name
# What is offered for a table that marks answers as good or bad.
FEEDBACK_TASK = Kto.name


def task_named(name: str | None) -> Task:
    """A task that is still left to the data, or is mistyped in a form, passes for the usual one."""
    return next((task for task in TASKS.values() if task.name == name), TASKS[Sft.name])
