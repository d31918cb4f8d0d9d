"""deploy/ repeats facts that are kept elsewhere."""

import re
from pathlib import Path

import yaml

from modelyard.core.home import Home
from modelyard.installation.settings import load_settings
from modelyard.registry.database import driver_url

CHECKOUT = Path(__file__).parents[3]
DEPLOY = CHECKOUT / "deploy"


def test_the_chart_matches_the_shipped_dagster_and_the_settings():
    text = (DEPLOY / "dagster-values.yaml").read_text()
    values, shipped = (
        yaml.safe_load(text),
        yaml.safe_load((CHECKOUT / "orchestration/dagster.yaml").read_text()),
    )
    queue = values["dagsterDaemon"]["runCoordinator"]["config"]["queuedRunCoordinator"]
    assert queue["tagConcurrencyLimits"] == shipped["concurrency"]["runs"]["tag_concurrency_limits"]
    assert (
        f"\ndagster=={re.search(r'--version (.+) ', text)[1]}\n" in (CHECKOUT / "constraints.txt").read_text()
    )
    url = "postgresql://{postgresqlUsername}@{postgresqlHost}/{postgresqlDatabase}".format(
        **values["postgresql"]
    )
    assert load_settings(Home(DEPLOY)).registry.url == url
    assert values["postgresql"]["postgresqlScheme"] == driver_url(url).drivername


def test_the_chart_leaves_a_waiting_or_idle_run_alone():
    values = yaml.safe_load((DEPLOY / "dagster-values.yaml").read_text())
    assert values["dagsterDaemon"]["runMonitoring"] == {"enabled": False}
    pod = values["runLauncher"]["config"]["k8sRunLauncher"]["runK8sConfig"]["podTemplateSpecMetadata"]
    assert pod["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"


def test_the_images_copy_every_package():
    packages = {path.parent.name for path in CHECKOUT.glob("*/__init__.py")} - {"tests", "benchmarks", "docs"}
    for name in ("Dockerfile.cpu", "Dockerfile.cuda"):
        copied = " ".join(
            re.findall(r"^COPY (?!--from)(.+) \S+$", (DEPLOY / name).read_text(), re.MULTILINE)
        ).split()
        assert packages <= set(copied)
        assert all((CHECKOUT / each).exists() for each in copied)
