import pytest

from modelyard.core.errors import InputError
from modelyard.evaluation.comparison import compare
from modelyard.evaluation.config import EvaluationConfig
from modelyard.evaluation.prompts import read_prompts
from modelyard.evaluation.replies import Answer, Replies, fingerprint
from modelyard.evaluation.reports import Comparison
from modelyard.evaluation.scorers import load_scorer


@pytest.fixture
def compared(write_rows):
    def run(pairs, rows=None, **rule):
        rows = rows or [{"prompt": f"q{n}", "contains": ["x", "y"]} for n in range(len(pairs))]
        prompts = read_prompts(write_rows(*rows))
        sides = [
            Replies(
                model=model,
                prompt_set=fingerprint(prompts),
                answers=[
                    Answer(refusal="Too long") if text is None else Answer(replies=[text]) for text in texts
                ],
            )
            for model, texts in zip(("new-v2", "old-v1"), zip(*pairs, strict=True), strict=True)
        ]
        config = EvaluationConfig(prompts="unused", **rule)
        return compare(*sides, prompts, load_scorer("assertions", prompts), config)

    return run


def test_wins_are_paired_and_the_worst_regression_comes_first(compared, tmp_path):
    report = compared([("xy", ""), ("x", "xy"), ("x", "y"), ("", "xy"), ("x", ""), ("xy", "y")])
    assert (report.wins, report.ties, report.losses, report.win_rate) == (3, 1, 2, 3.5 / 6)
    assert (report.candidate_score, report.baseline_score) == (3.5 / 6, 0.5)
    assert [(one.prompt, one.candidate, one.baseline) for one in report.regressions] == [
        ("q3", "", "xy"),
        ("q1", "x", "xy"),
    ]
    assert report.win_rate_low < 0.5 < report.win_rate < report.win_rate_high


@pytest.mark.parametrize(
    ("pairs", "rule", "passed"),
    [
        ([("x", "x")] * 4, {}, True),
        ([("x", "x")] * 4, {"min_win_rate": 0.51}, False),
        ([("x", "x")] * 4 + [("", "x")], {}, False),
        ([("x", "")] * 3, {"pass_on": "lower_bound"}, False),
        ([("x", "")] * 4, {"pass_on": "lower_bound"}, True),
    ],
)
def test_the_pass_rule(compared, pairs, rule, passed):
    report = compared(pairs, **rule)
    assert (report.passed, "That passes" in report.reason) == (passed, passed)


def test_a_prompt_that_only_the_candidate_cannot_take_is_a_loss(compared, tmp_path):
    report = compared([(None, ""), ("", None), (None, None)])
    assert (report.wins, report.losses, report.unscored) == (1, 1, 1)
    assert report.regressions[0].candidate == "Too long"
    report.write(tmp_path / "report.json")
    assert Comparison.read(tmp_path / "report.json") == report


def test_prompts_without_assertions_do_not_count_as_ties(compared):
    report = compared([("x", ""), ("a", "b")], [{"prompt": "1", "contains": "x"}, {"prompt": "2"}])
    assert (report.win_rate, report.unscored) == (1, 1)


def test_replies_to_other_prompts_are_refused(write_rows):
    prompts = read_prompts(write_rows({"prompt": "Hi", "equals": "x"}))
    stale = Replies(
        model="old-v1",
        prompt_set=fingerprint(read_prompts(write_rows("Ho"))),
        answers=[Answer(replies=["x"])],
    )
    with pytest.raises(InputError, match="old-v1 are to other prompts"):
        compare(stale, stale, prompts, load_scorer("assertions", prompts))
