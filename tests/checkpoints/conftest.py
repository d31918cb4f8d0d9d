import shutil
import tempfile
from pathlib import Path

import pytest

from modelyard.checkpoints.config import CHECKPOINT_FILE, Checkpoint
from modelyard.checkpoints.task import ConvertSummary, ConvertTask, run
from modelyard.core.worker_protocol import Job

QUICK = {"tokens": 96}


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def submit(output, tmp_path):
    def submit(base_model, *, adapter=None, dataset=None, gate=QUICK, **fields):
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        inputs = {"base_model": base_model, "adapter": adapter, "dataset": dataset}
        job = Job(
            {name: path for name, path in inputs.items() if path},
            output,
            Path(tempfile.mkdtemp(dir=tmp_path)),
        )
        summary = run(ConvertTask(gate=gate, **fields), job)
        assert ConvertSummary.model_validate_json(summary.model_dump_json()) == summary
        assert Checkpoint.read(output / CHECKPOINT_FILE) == summary.checkpoint
        assert all(path.is_file() for path in output.iterdir())
        return summary

    return submit
