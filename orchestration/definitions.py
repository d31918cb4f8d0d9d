"""Everything that Dagster loads. This only wires, and never imports torch."""

import dagster as dg

from assets.adapter import adapter
from assets.arena import leaderboard, preference_dataset, votes
from assets.base_model import base_model
from assets.dataset import dataset
from assets.endpoint import endpoint
from assets.evaluation import evaluation
from assets.profile import profile
from assets.quantized_checkpoint import quantized_checkpoint
from assets.reward_model import reward_model
from assets.safety_score import safety_score
from orchestration.jobs import actions, chores, pipeline
from orchestration.schedules import SCHEDULES
from orchestration.sensors import chores as chore_sensors
from orchestration.sensors import history, requests
from resources.pipeline import PipelineResource
from resources.yard import YardResource

_home = YardResource()

definitions = dg.Definitions(
    assets=[
        *(base_model, dataset, adapter, reward_model, quantized_checkpoint, endpoint),
        *(safety_score, profile, evaluation),
        *(votes, preference_dataset, leaderboard),
    ],
    jobs=[*pipeline.JOBS, *actions.JOBS, *chores.JOBS],
    sensors=[*requests.SENSORS, *chore_sensors.SENSORS, *history.SENSORS],
    schedules=SCHEDULES,
    resources={"home": _home, "pipeline": PipelineResource(home=_home)},
    # Heavy work is in workers already, and a process per step would add seconds to each.
    executor=dg.in_process_executor,
)
