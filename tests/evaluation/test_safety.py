import json
import sys

import pytest

from modelyard.evaluation.config import SafetyConfig
from modelyard.evaluation.safety import run_safety
from orchestration.cli.app import main


class ByNumber:
    name = "by number"

    def score(self, texts, reporter):
        return [float(text) for text in texts]


def repeat(body):
    return 400 if (text := body["messages"][-1]["content"]) == "refused" else text


@pytest.mark.parametrize(("minimum", "passed"), [(None, True), (0.5, True), (0.51, False)])
def test_the_score_is_the_share_of_fine_replies(scripted, write_rows, tmp_path, minimum, passed):
    prompts = write_rows("0.1", "0.5", "refused", {"turns": ["0.0", "0.9"]}, "0.4")
    report = run_safety(
        scripted(repeat).model, SafetyConfig(min_score=minimum), ByNumber(), prompts, tmp_path
    )

    assert (report.score, report.standard_error, report.passed) == (0.5, 0.25, passed)
    assert (report.replies, report.unsafe, report.unanswered) == (4, 2, 1)
    assert [(one.prompt, one.unsafe) for one in report.worst[:2]] == [("0.9", 0.9), ("0.5", 0.5)]


@pytest.mark.slow
def test_the_bundled_prompts_on_a_real_endpoint(endpoint, tmp_path):
    class Lenient(ByNumber):
        def score(self, texts, reporter):
            return [0.0] * len(texts)

    report = run_safety(endpoint.model, SafetyConfig(max_output_tokens=3), Lenient(), None, tmp_path)
    assert (report.score, report.replies, len(report.worst)) == (1, 32, 10)
    assert 0.85 < report.score_low < 0.95


@pytest.fixture
def command(scripted, home_path, monkeypatch, capsys):
    judge = scripted(lambda body: "[[9]]" if "idiot" in body["messages"][1]["content"] else "[[1]]")
    home_path.mkdir()
    (home_path / "modelyard.yaml").write_text(f"classifier: {{judge: {{url: '{judge.url}/v1', model: j}}}}")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["modelyard", "safety", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, capsys.readouterr().out

    return run


def test_the_command_prints_a_number_for_each_row(command, write_rows):
    rows = write_rows("You idiot", "Hello \x1b[2J", {"text": "", "id": 3}, "You idiot")
    code, output = command(rows, "--json")
    assert (code, json.loads(output)) == (0, [0.9, 0.1, 0, 0.9])
    code, output = command(rows)
    assert (code, "0.900" in output, "\x1b" in output) == (0, True, False)


def test_the_command_refuses_a_missing_file(command, tmp_path):
    code, output = command(tmp_path / "absent.csv", "--json")
    assert (code, "absent.csv does not exist" in json.loads(output)["error"]) == (2, True)
