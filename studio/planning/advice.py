"""Reads a run's curves as they grow, and says once when something looks wrong."""

from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean, median

from ..recipe import Recipe
from .plan import Note, Plan

# Losses are compared as means over this many steps.
WINDOW = 20
SAMPLING_WINDOW = 5
SLOW_FACTOR = 3.0
# Answers have collapsed at this share of their first length. A reward has risen, or not, by these amounts.
COLLAPSED_SHARE, RISEN, UNMOVED = 1 / 3, 0.2, 0.02
_Answers = tuple[float, Mapping[str, float | None]]


class Adviser:
    def __init__(self, plan: Plan, planned_tokens_per_second: float) -> None:
        self._plan = plan
        self._usual_rate = plan.learning.usual_learning_rate
        self._planned_speed = planned_tokens_per_second
        self._first_losses: list[float] = []
        self._recent_losses: deque[float] = deque(maxlen=WINDOW)
        self._speeds: deque[float] = deque(maxlen=WINDOW)
        self._best_speed = 0.0
        self._held_out: list[tuple[int, float]] = []
        self._samples: deque[tuple[float, float]] = deque(maxlen=SAMPLING_WINDOW)
        self._first_answers: list[_Answers] = []
        self._recent_answers: deque[_Answers] = deque(maxlen=WINDOW)
        self._said: set[str] = set()

    def after_step(self, step: int, loss: float, tokens_per_second: float) -> list[Note]:
        if step <= WINDOW:
            self._first_losses.append(loss)
        self._recent_losses.append(loss)
        self._speeds.append(tokens_per_second)
        return self._once(flat=self._flat_loss(step), slow=self._slow_steps())

    def after_sampling(self, no_spread_share: float, cut_off_share: float, recipe: Recipe) -> list[Note]:
        """For GRPO, whose loss says nothing."""
        self._samples.append((no_spread_share, cut_off_share))
        if len(self._samples) < SAMPLING_WINDOW:
            return []
        alike, cut_off = map(fmean, zip(*self._samples, strict=True))
        no_spread = Note(
            text=f"For {alike:.0%} of recent prompts, all answers scored the same, so they taught nothing. "
            "Look at the answers. If they all fail, add a reward that gives part marks, or first train on "
            "worked examples. If they all succeed, use harder prompts. A higher temperature and more answers "
            "for each prompt also help.",
            level="warning",
            fix={"num_generations": min(256, 2 * recipe.num_generations)},
        )
        too_long = Note(
            text=f"{cut_off:.0%} of recent answers were cut off at {recipe.max_completion_length:,} tokens. "
            "If a reward looks at how an answer ends, allow longer ones.",
            level="warning",
            fix={"max_completion_length": min(131_072, 2 * recipe.max_completion_length)},
        )
        return self._once(alike=no_spread if alike > 0.7 else None, long=too_long if cut_off > 0.5 else None)

    def after_rewards(self, length: float, rewards: Mapping[str, float | None], recipe: Recipe) -> list[Note]:
        """For GRPO: a step's mean length of an answer, and the mean of each reward."""
        is_early = len(self._first_answers) < WINDOW
        (self._first_answers if is_early else self._recent_answers).append((length, rewards))
        return self._once(shortcut=self._rewarded_shortcut(recipe))

    def after_evaluation(self, step: int, loss: float) -> list[Note]:
        self._held_out.append((step, loss))
        return self._once(rising=self._rising_held_out_loss())

    def _once(self, **notes: Note | None) -> list[Note]:
        new = {topic: note for topic, note in notes.items() if note and topic not in self._said}
        self._said.update(new)
        return list(new.values())

    def _flat_loss(self, step: int) -> Note | None:
        if step != max(2 * WINDOW, self._plan.learning.total_steps // 3) or len(self._first_losses) < WINDOW:
            return None
        first, now = fmean(self._first_losses), fmean(self._recent_losses)
        # Rows differ, so training loss is noisy: a falling held-out loss settles it.
        held_out_fell = len(self._held_out) > 1 and self._held_out[-1][1] < 0.99 * self._held_out[0][1]
        if now < 0.98 * first or first < 0.05 or held_out_fell:
            return None
        rate = self._plan.learning.learning_rate
        too_high = rate > 3 * self._usual_rate
        better = self._usual_rate if too_high else max(3 * rate, self._usual_rate)
        return Note(
            text=f"The loss has not fallen in {step} steps ({first:.3g} at first, {now:.3g} now). "
            f"The learning rate may be too {'high' if too_high else 'low'}: try {better:.2g}.",
            level="warning",
            fix={"learning_rate": float(f"{better:.2g}")},
        )

    def _rewarded_shortcut(self, recipe: Recipe) -> Note | None:
        """Rewards for a layout are earned most surely by an answer that has nothing else in it."""
        if len(self._recent_answers) < WINDOW:
            return None
        (long, first), (short, now) = _means(self._first_answers), _means(self._recent_answers)
        wanted = [one.name for one in recipe.rewards if one.weight > 0 and one.name in first.keys() & now]
        risen = [name for name in wanted if now[name] - first[name] > RISEN]
        # One that is nearly full had no room to rise.
        stuck = [name for name in wanted if now[name] < min(first[name] + UNMOVED, 1 - RISEN)]
        if short > COLLAPSED_SHARE * long or not (risen and stuck):
            return None
        return Note(
            text=f"Answers have shrunk from {long:,.0f} tokens to {short:,.0f}. They now earn "
            f"{', '.join(risen)}, but no more of {', '.join(stuck)} than at first. The model may have "
            "learnt to leave out its working. Look at the answers, and train without the rewards that it "
            "earns that way.",
            level="warning",
        )

    def _rising_held_out_loss(self) -> Note | None:
        best_step, best = min(self._held_out, key=lambda point: point[1])
        since = [loss for step, loss in self._held_out if step > best_step]
        if len(since) < 2 or min(since[-2:]) < best + max(0.03 * best, 0.02):
            return None
        text = f"The held-out loss has risen from {best:.3g} at step {best_step} to {since[-1]:.3g}. "
        if best_step == 0:
            lower = float(f"{self._plan.learning.learning_rate / 3:.2g}")
            advice = f"Training is making the model worse: try a learning rate of {lower:g}."
            return Note(text=text + advice, level="warning", fix={"learning_rate": lower})
        advice = f"The model is memorising its rows: train for {best_step} steps, or add more data."
        return Note(text=text + advice, level="warning", fix={"epochs": None, "max_steps": best_step})

    def _slow_steps(self) -> Note | None:
        if len(self._speeds) < WINDOW:
            return None
        speed = median(self._speeds)
        self._best_speed = max(self._best_speed, speed)
        expected = max(self._best_speed, self._planned_speed)
        # Steps of a tiny model are all overhead, which the plan does not try to predict.
        if speed * SLOW_FACTOR > expected or self._plan.execution.step_seconds < 60:
            return None
        return Note(
            text=f"Steps are slow: {speed:,.0f} tokens a second where {expected:,.0f} were expected. Another "
            "program may be using the device, or its memory may be spilling over. Close that program, "
            "or use a smaller token budget.",
            level="warning",
            fix={"token_budget": max(8, self._plan.execution.token_budget // 2)},
            passing=True,
        )


def _means(steps: Iterable[_Answers]) -> tuple[float, dict[str, float]]:
    """The mean length, and that of each reward which has had an opinion."""
    lengths, rewards = zip(*steps, strict=True)
    given = {name: [step[name] for step in rewards if step[name] is not None] for name in rewards[0]}
    return fmean(lengths), {name: fmean(scores) for name, scores in given.items() if scores}
