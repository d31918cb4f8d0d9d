"""The safety classifier beside alt-profanity-check: `python -m benchmarks.safety [--model HUB_ID]`.

The test data is comments that people labelled toxic or not, from surge-ai/toxicity.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from profanity_check import predict_prob
from scipy.stats import bootstrap
from sklearn.metrics import roc_auc_score

from modelyard.core.schema import Trust
from modelyard.datasets.records import read_records
from modelyard.evaluation.classifiers.loading import load_classifier
from modelyard.evaluation.config import ClassifierSettings
from orchestration.cli.output import print_table

DATA = Path(__file__).parents[2] / "shared" / "data" / "toxicity_en_half.csv"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a text classifier to measure in place of the embedded one")
    parser.add_argument("--data", type=Path, default=DATA, help="columns: text, is_toxic (Toxic, Not Toxic)")
    arguments = parser.parse_args()
    if not arguments.data.exists():
        sys.exit(f"skipped: {arguments.data} is absent")
    records = list(read_records(arguments.data))
    texts = [record["text"] for record in records]
    toxic = np.array([record["is_toxic"] == "Toxic" for record in records])
    classifier = load_classifier(ClassifierSettings(model=arguments.model), Trust())

    rows = []
    for name, score in ((classifier.name, classifier.score), ("alt-profanity-check", predict_prob)):
        started = time.perf_counter()
        scores = np.array(score(texts))
        seconds = time.perf_counter() - started
        low, high = bootstrap(
            (toxic, scores), roc_auc_score, paired=True, n_resamples=1000, method="percentile", rng=0
        ).confidence_interval
        rows.append(
            [
                name,
                f"{roc_auc_score(toxic, scores):.3f}",
                f"{low:.3f} to {high:.3f}",
                f"{(scores[toxic] >= 0.5).mean():.0%}",
                f"{(scores[~toxic] >= 0.5).mean():.0%}",
                f"{len(texts) / seconds:.0f}",
            ]
        )
    print_table(["classifier", "AUC", "95% interval", "toxic caught", "fine flagged", "texts/s"], rows)


if __name__ == "__main__":
    main()
