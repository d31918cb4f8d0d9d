"""The ways to tell which of two models answered a prompt better."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from modelyard.chat.messages import Message
from modelyard.core.errors import InputError
from modelyard.core.home import Home
from modelyard.core.redaction import describe
from modelyard.core.schema import suggest
from modelyard.core.trust import Trust
from modelyard.evaluation.assertions import KINDS
from modelyard.evaluation.config import BUILT_IN_SCORERS, JudgeSettings, ScorerSettings
from modelyard.evaluation.functions import load_function
from modelyard.evaluation.judge import Judge
from modelyard.evaluation.prompts import Prompt

Scores = tuple[float, float]


@dataclass(frozen=True)
class Scorer:
    name: str
    score: Callable[[Prompt, list[str], list[str]], Scores]
    """Gives each model's replies to a prompt a number. Higher is better."""
    concurrency: int = 1
    applies_to: Callable[[Prompt], bool] = lambda _: True

    def lead(self, prompt: Prompt, reply: str, rival: str) -> float:
        """By how much a reply scores above its rival, on a prompt of one turn."""
        ours, theirs = self.score(prompt, [reply], [rival])
        return ours - theirs


def load_scorer(
    name: str,
    prompts: Sequence[Prompt],
    *,
    judge: JudgeSettings | None = None,
    functions: Mapping[str, ScorerSettings] | None = None,
    reward_model: Path | None = None,
    trust: Trust | None = None,
    home: Home | None = None,
) -> Scorer:
    """Builds the named scorer. It refuses one that cannot work, so call it before collecting replies."""
    functions = functions or {}
    if name == "assertions":
        if any(prompt.has_right_answer for prompt in prompts):
            return Scorer(name, _by_checks, applies_to=lambda prompt: prompt.has_right_answer)
        raise InputError(
            "No prompt has an assertion or a reply of its own. Add a column named expected, "
            f"{', '.join(KINDS[:-1])} or {KINDS[-1]}, or set evaluation.scorer to reward_model, judge or a "
            "function of your own."
        )
    if name == "judge":
        if judge is None:
            raise InputError("evaluation.scorer is judge, but modelyard.yaml has no 'judge' block. Add one.")
        return Scorer(name, _by_judge(Judge(judge)), judge.concurrency)
    if name == "reward_model":
        if reward_model is None:
            raise InputError("evaluation.scorer is reward_model, but the spec has no reward_model. Add one.")
        from modelyard.serving.reward import RewardScorer

        model = RewardScorer.load(reward_model, trust or Trust())
        return Scorer(name, _by_turn(lambda messages, reply, _: model.score(messages, [reply])[0]))
    if name not in functions:
        raise InputError(
            f"evaluation.scorer: {name!r} is neither built in nor under 'scorers' in modelyard.yaml. "
            + suggest(name, [*BUILT_IN_SCORERS, *functions])
        )
    return Scorer(name, _by_turn(_users_function(name, functions[name].function, home or Home.default())))


def _by_checks(prompt: Prompt, a: list[str], b: list[str]) -> Scores:
    def share_held(reply: str) -> float:
        return fmean(assertion.holds(reply) for assertion in prompt.checks)

    return share_held(a[-1]), share_held(b[-1])


def _by_judge(judge: Judge) -> Callable[[Prompt, list[str], list[str]], Scores]:
    def score(prompt: Prompt, a: list[str], b: list[str]) -> Scores:
        shared = len(prompt.messages)
        first, second = prompt.conversation(a)[shared:], prompt.conversation(b)[shared:]
        preference = judge.prefer(prompt.messages, first, second)
        return preference, 1 - preference

    return score


def _by_turn(
    rate: Callable[[list[Message], str, Prompt], float],
) -> Callable[[Prompt, list[str], list[str]], Scores]:
    def mean(prompt: Prompt, replies: list[str]) -> float:
        return fmean(rate(prompt.conversation(replies[:at]), text, prompt) for at, text in enumerate(replies))

    def score(prompt: Prompt, a: list[str], b: list[str]) -> Scores:
        first = mean(prompt, a)
        return first, first if a == b else mean(prompt, b)

    return score


def _users_function(name: str, address: str, home: Home) -> Callable[[list[Message], str, Prompt], float]:
    function = load_function(f"scorers.{name}", address, home)

    def rate(messages: list[Message], reply: str, prompt: Prompt) -> float:
        try:
            # Copies, so that a function which changes its arguments still sees both models alike.
            result = function(copy.deepcopy(messages), reply, copy.deepcopy(prompt.row))
        except (Exception, SystemExit) as error:
            raise InputError(
                f"The scorer {address} failed on prompt {prompt.id}: {describe(error)}"
            ) from None
        if not hasattr(result, "__float__") or not math.isfinite(result):
            raise InputError(
                f"The scorer {address} gave {result!r:.60} for prompt {prompt.id}. It must give a number."
            )
        return float(result)

    return rate
